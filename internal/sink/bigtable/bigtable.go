// Package bigtable keeps a replica of every source table in one Bigtable table.
package bigtable

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"cloud.google.com/go/bigtable"
	admin "cloud.google.com/go/bigtable/admin/apiv2"
	"google.golang.org/api/option"
	transport "google.golang.org/api/transport/grpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// A row's version is in exactly one of two families, so that garbage
// collection expires only those of deleted rows.
const (
	dataFamily    = "row"
	liveFamily    = "version"
	deletedFamily = "deleted"
	versionColumn = "version"
)

const (
	dataEndpoint = "bigtable.googleapis.com:443"
	// maxCalls is how many streams Google's front ends allow on a connection.
	maxCalls = 100
)

// A Sink writes to one table.
type Sink struct {
	rename            replica.Rename
	rules             replica.Rules
	fixed, softDelete bool
	resource          cloud.Resource

	client *bigtable.Client
	admin  *admin.BigtableTableAdminClient
	table  *bigtable.Table
	calls  chan struct{}

	prepared  atomic.Bool
	preparing chan struct{}
}

// Open returns a sink that connects when it is first used.
func Open(ctx context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	ids, err := cloud.ParseName("table", config.Table, "projects/P/instances/I/tables/T")
	if err != nil {
		return nil, err
	}
	s := &Sink{
		rename:     config.Rename,
		rules:      replica.NewRules(env, config),
		fixed:      config.FixedSchema,
		softDelete: config.SoftDelete,
		resource:   cloud.Resource{Kind: "Bigtable table", Name: config.Table, Role: "roles/bigtable.user"},
		calls:      make(chan struct{}, maxCalls), preparing: make(chan struct{}, 1),
	}
	ctx = context.WithoutCancel(ctx)
	emulator := cloud.Emulator("BIGTABLE_EMULATOR_HOST")
	// Left to dial for itself, the client warms up a pool before it returns.
	conn, err := transport.Dial(ctx, slices.Concat([]option.ClientOption{
		option.WithEndpoint(dataEndpoint), option.WithScopes(bigtable.Scope), cloud.KeepAlive(),
		option.WithGRPCDialOption(grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxRowBytes))),
	}, cloud.WatchQuota(), emulator)...)
	if err != nil {
		return nil, s.resource.NoClient(err)
	}
	s.client, err = bigtable.NewClientWithConfig(ctx, ids[0], ids[1], bigtable.ClientConfig{
		AppProfile: config.AppProfile, MetricsProvider: bigtable.NoopMetricsProvider{}, DisableDirectAccess: true,
	}, option.WithGRPCConn(conn))
	if err != nil {
		return nil, s.resource.NoClient(errors.Join(err, conn.Close()))
	}
	s.admin, err = admin.NewBigtableTableAdminClient(ctx, append(emulator, cloud.KeepAlive())...)
	if err != nil {
		return nil, s.resource.NoClient(errors.Join(err, s.client.Close()))
	}
	s.table = s.client.Open(ids[2])
	return s, nil
}

// Close implements [io.Closer].
func (s *Sink) Close() error { return errors.Join(s.client.Close(), s.admin.Close()) }

// Prepare implements [sink.Preparer].
func (s *Sink) Prepare(ctx context.Context) error { return s.classify(s.prepare(ctx)) }

// Check implements [sink.Checker].
func (s *Sink) Check(ctx context.Context) error {
	missing, _, err := s.inspect(ctx)
	if err != nil || len(missing) > 0 {
		return s.resource.ClassifyCheck(err)
	}
	// This never matches, so it writes nothing, but needs the same permission
	// and routing as a write.
	never := bigtable.NewMutation()
	never.DeleteCellsInFamily(deletedFamily)
	err = s.table.Apply(ctx, replica.Separator, bigtable.NewCondMutation(bigtable.BlockAllFilter(), never, nil))
	return s.resource.ClassifyCheck(s.classify(err))
}

func (s *Sink) classify(err error) error {
	switch status.Code(err) {
	case codes.NotFound:
		s.prepared.Store(false)
	case codes.FailedPrecondition:
		if cloud.Mentions(err, "profile", "routing", "transaction") {
			return sink.NeedsOperator(err, "Bigtable refuses conditional writes; "+
				"sink.appProfile must route to a single cluster and allow single-row transactions")
		}
	}
	return s.resource.Classify(err)
}
