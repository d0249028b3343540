package simulator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/admin/instance/apiv1/instancepb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
)

// Options configure a Server.
type Options struct {
	Upstream string // host and port of the Spanner emulator
	Port     int    // on 127.0.0.1; default: a free one
	// UnlimitedStreams lifts the service's limit of 100 calls at once on a connection.
	UnlimitedStreams bool
}

// A Server stands in for Spanner. It is safe for concurrent use.
type Server struct {
	// Addr is the value for SPANNER_EMULATOR_HOST.
	Addr string

	grpc     *grpc.Server
	upstream *grpc.ClientConn
	batches  batchPool

	mu      sync.Mutex
	streams map[string]*Stream        // by database
	roles   map[string]string         // by session
	calls   map[string]map[string]int // by database and method
	outages []*Outage
	meddler Meddler
	reader  RowReader
	// These are by database.
	memberships map[string][]Membership
	statements  map[string]map[string]time.Time
}

// writeBufferBytes lets one system call carry a few batches.
const writeBufferBytes = 256 << 10

// Start returns a server that is listening.
func Start(options Options) (*Server, error) {
	if options.Upstream == "" {
		return nil, errors.New("the simulator needs the address of a Spanner emulator as its upstream")
	}
	upstream, err := grpc.NewClient("passthrough:///"+options.Upstream,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	if err != nil {
		return nil, fmt.Errorf("upstream %s: %w", options.Upstream, err)
	}
	listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", options.Port))
	if err != nil {
		return nil, errors.Join(err, upstream.Close())
	}
	s := &Server{
		Addr: listener.Addr().String(), upstream: upstream,
		streams: map[string]*Stream{}, roles: map[string]string{}, calls: map[string]map[string]int{},
		memberships: map[string][]Membership{}, statements: map[string]map[string]time.Time{},
	}
	streams := uint32(maxStreamsAConnection)
	if options.UnlimitedStreams {
		streams = math.MaxUint32
	}
	s.grpc = grpc.NewServer(grpc.MaxConcurrentStreams(streams),
		grpc.UnknownServiceHandler(s.handle), grpc.ForceServerCodecV2(rawCodec{}),
		grpc.MaxRecvMsgSize(math.MaxInt32), grpc.WriteBufferSize(writeBufferBytes), grpc.WaitForHandlers(true),
		tolerantKeepalive())
	go func() { _ = s.grpc.Serve(listener) }() // a failed listener shows in every client
	return s, nil
}

// tolerantKeepalive replaces gRPC's default policy, which hangs up on the pings of Google's clients.
func tolerantKeepalive() grpc.ServerOption {
	return grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true})
}

// Stop ends all calls and stops listening.
func (s *Server) Stop() {
	s.grpc.Stop()
	_ = s.upstream.Close() // fails only if already closed
}

// Attach serves a timeline as the stream of a database that exists upstream.
// Attaching another stages a stream that was dropped and created again.
func (s *Server) Attach(database string, timeline *Timeline) *Stream {
	stream := newStream(database, timeline, &s.batches)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.streams[database] = stream
	return stream
}

// CreateDatabase creates a database upstream from the timeline's DDL, and its
// instance if that is missing, and attaches the timeline.
func (s *Server) CreateDatabase(ctx context.Context, database string, timeline *Timeline) (*Stream, error) {
	if database == "" || databasePattern.FindString(database) != database {
		return nil, fmt.Errorf("%q is not of the form projects/P/instances/I/databases/D", database)
	}
	instance, id, _ := strings.Cut(database, "/databases/")
	project, instanceID, _ := strings.Cut(instance, "/instances/")
	operation, err := instancepb.NewInstanceAdminClient(s.upstream).
		CreateInstance(ctx, &instancepb.CreateInstanceRequest{
			Parent:     project,
			InstanceId: instanceID,
			Instance: &instancepb.Instance{
				Config:      project + "/instanceConfigs/emulator-config",
				DisplayName: "Simulator",
				NodeCount:   1,
			},
		})
	if err := s.await(ctx, operation, err); err != nil && status.Code(err) != codes.AlreadyExists {
		return nil, fmt.Errorf("create %s: %w", instance, err)
	}

	admin := databasepb.NewDatabaseAdminClient(s.upstream)
	request := &databasepb.CreateDatabaseRequest{
		Parent:          instance,
		CreateStatement: "CREATE DATABASE " + timeline.config.Dialect.quote(id),
	}
	if timeline.config.Dialect == PostgreSQL {
		request.DatabaseDialect = databasepb.DatabaseDialect_POSTGRESQL
	}
	operation, err = admin.CreateDatabase(ctx, request)
	if err := s.await(ctx, operation, err); err != nil {
		return nil, fmt.Errorf("create %s: %w", database, err)
	}
	operation, err = admin.UpdateDatabaseDdl(
		ctx,
		&databasepb.UpdateDatabaseDdlRequest{Database: database, Statements: timeline.DDL()},
	)
	if err := s.await(ctx, operation, err); err != nil {
		return nil, fmt.Errorf("create the tables of %s: %w", database, err)
	}
	return s.Attach(database, timeline), nil
}

// await returns the outcome of a call that started an operation.
func (s *Server) await(ctx context.Context, operation *longrunningpb.Operation, err error) error {
	const pollInterval = 10 * time.Millisecond
	operations := longrunningpb.NewOperationsClient(s.upstream)
	for err == nil && !operation.GetDone() {
		time.Sleep(pollInterval)
		operation, err = operations.GetOperation(ctx, &longrunningpb.GetOperationRequest{Name: operation.GetName()})
	}
	return cmp.Or(err, status.ErrorProto(operation.GetError()))
}

// Calls counts the calls about a database that the simulator did not answer
// from a timeline, by method: "Commit", "StreamingRead", "ExecuteStreamingSql"
// and so on. Those that an Outage failed are included.
func (s *Server) Calls(database string) map[string]int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.calls[database])
}
