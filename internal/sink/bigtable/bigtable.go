// Package bigtable keeps a replica of every source table in one Bigtable table.
package bigtable

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"cloud.google.com/go/bigtable"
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
	forever      = time.Duration(math.MaxInt64)
	// maxCalls is how many streams Google's front ends allow on a connection.
	maxCalls = 100
)

// A Sink writes to one table.
type Sink struct {
	env      sink.Env
	rename   replica.Rename
	fixed    bool
	resource cloud.Resource

	tableID string
	client  *bigtable.Client
	admin   *bigtable.AdminClient
	table   *bigtable.Table
	calls   chan struct{}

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
		env: env, rename: config.Rename, fixed: config.FixedSchema, tableID: ids[2],
		resource: cloud.Resource{Kind: "Bigtable table", Name: config.Table, Role: "roles/bigtable.user"},
		calls:    make(chan struct{}, maxCalls), preparing: make(chan struct{}, 1),
	}
	ctx = context.WithoutCancel(ctx)
	// Left to dial for itself, the client warms up a pool before it returns.
	conn, err := transport.Dial(ctx, append([]option.ClientOption{
		option.WithEndpoint(dataEndpoint), option.WithScopes(bigtable.Scope),
		option.WithGRPCDialOption(grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxRowBytes))),
	}, cloud.Emulator("BIGTABLE_EMULATOR_HOST")...)...)
	if err != nil {
		return nil, s.resource.NoClient(err)
	}
	s.client, err = bigtable.NewClientWithConfig(ctx, ids[0], ids[1], bigtable.ClientConfig{
		AppProfile: config.AppProfile, MetricsProvider: bigtable.NoopMetricsProvider{}, DisableDirectAccess: true,
	}, option.WithGRPCConn(conn))
	if err != nil {
		return nil, s.resource.NoClient(errors.Join(err, conn.Close()))
	}
	if s.admin, err = bigtable.NewAdminClient(ctx, ids[0], ids[1]); err != nil {
		return nil, s.resource.NoClient(errors.Join(err, s.client.Close()))
	}
	s.table = s.client.Open(s.tableID)
	return s, nil
}

// Close implements [io.Closer].
func (s *Sink) Close() error { return errors.Join(s.client.Close(), s.admin.Close()) }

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

// inspect returns the families that the sink has to create, and whether the table exists.
func (s *Sink) inspect(ctx context.Context) (missing map[string]bigtable.Family, exists bool, err error) {
	info, err := s.admin.TableInfo(ctx, s.tableID)
	if exists = err == nil; status.Code(err) == codes.NotFound && !s.fixed {
		// The instance may be what is missing.
		_, err = s.admin.Tables(ctx)
		info = new(bigtable.TableInfo)
	}
	if err != nil {
		return nil, false, err
	}
	missing = make(map[string]bigtable.Family)
	for _, name := range []string{dataFamily, liveFamily, deletedFamily} {
		policy := bigtable.MaxVersionsPolicy(1)
		if name == deletedFamily {
			policy = bigtable.MaxAgePolicy(replica.TombstoneLife)
		}
		switch i := slices.IndexFunc(info.FamilyInfos, func(f bigtable.FamilyInfo) bool { return f.Name == name }); {
		case i < 0 && s.fixed:
			return nil, exists, sink.NeedsOperator(nil, "Bigtable table %q lacks column family %q and sink.fixedSchema is set; create it", s.resource.Name, name)
		case i < 0:
			missing[name] = bigtable.Family{GCPolicy: policy}
		case lifetime(info.FamilyInfos[i].FullGCPolicy) < lifetime(policy):
			return nil, exists, sink.NeedsOperator(nil, "column family %q of Bigtable table %q discards cells too early; set its policy to %s", name, s.resource.Name, policy)
		}
	}
	return missing, exists, nil
}

// lifetime returns how long a policy keeps a column's only cell.
func lifetime(policy bigtable.GCPolicy) time.Duration {
	switch policy := policy.(type) {
	case bigtable.MaxAgeGCPolicy:
		return time.Duration(policy)
	case bigtable.UnionGCPolicy:
		shortest := forever
		for _, child := range policy.Children {
			shortest = min(shortest, lifetime(child))
		}
		return shortest
	case bigtable.IntersectionGCPolicy:
		var longest time.Duration
		for _, child := range policy.Children {
			longest = max(longest, lifetime(child))
		}
		return longest
	default:
		return forever
	}
}

// prepare creates the table and its families. Other workers may be doing the same.
func (s *Sink) prepare(ctx context.Context) error {
	if s.prepared.Load() {
		return nil
	}
	select {
	case s.preparing <- struct{}{}:
		defer func() { <-s.preparing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for !s.prepared.Load() {
		missing, exists, err := s.inspect(ctx)
		if err == nil {
			err = s.create(ctx, missing, exists)
		}
		if code := status.Code(err); code == codes.PermissionDenied && len(missing) > 0 {
			return sink.NeedsOperator(err, "the worker may not create Bigtable table %q or its families; create them, or grant it roles/bigtable.admin", s.resource.Name)
		} else if err != nil && code != codes.AlreadyExists {
			return s.resource.ClassifyCheck(err)
		}
		s.prepared.Store(err == nil)
	}
	return nil
}

func (s *Sink) create(ctx context.Context, families map[string]bigtable.Family, tableExists bool) error {
	if !tableExists {
		return s.admin.CreateTableFromConf(ctx, &bigtable.TableConf{TableID: s.tableID, ColumnFamilies: families})
	}
	for name, family := range families {
		if err := s.admin.CreateColumnFamilyWithConfig(ctx, s.tableID, name, family); err != nil {
			return err
		}
	}
	return nil
}

func (s *Sink) classify(err error) error {
	switch status.Code(err) {
	case codes.NotFound:
		s.prepared.Store(false)
	case codes.FailedPrecondition:
		return sink.NeedsOperator(err, "Bigtable refuses conditional writes; sink.appProfile must route to a single cluster and allow single-row transactions")
	}
	return s.resource.Classify(err)
}
