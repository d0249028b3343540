package metadata_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

// slowCreation is a database that, unlike the emulator's, is ready only at the
// third look. It then refuses access, to show that it was reached.
type slowCreation struct {
	databasepb.UnimplementedDatabaseAdminServer
	spannerpb.UnimplementedSpannerServer
	looks atomic.Int64
}

const looksUntilReady = 3

func (s *slowCreation) GetDatabase(context.Context, *databasepb.GetDatabaseRequest) (*databasepb.Database, error) {
	if s.looks.Add(1) < looksUntilReady {
		return &databasepb.Database{State: databasepb.Database_CREATING}, nil
	}
	return &databasepb.Database{State: databasepb.Database_READY}, nil
}

func (s *slowCreation) CreateSession(context.Context, *spannerpb.CreateSessionRequest) (*spannerpb.Session, error) {
	if s.looks.Load() < looksUntilReady {
		return nil, status.Error(codes.FailedPrecondition, "still being created")
	}
	return nil, status.Error(codes.PermissionDenied, "reached once ready")
}

func TestADatabaseThatAnotherWorkerIsCreatingIsWaitedFor(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server, database := grpc.NewServer(), new(slowCreation)
	databasepb.RegisterDatabaseAdminServer(server, database)
	spannerpb.RegisterSpannerServer(server, database)
	go func() { _ = server.Serve(listener) }() // until Stop
	defer server.Stop()
	t.Setenv("SPANNER_EMULATOR_HOST", listener.Addr().String())

	_, err = spannerstore.OpenOrCreate(t.Context(), "projects/p/instances/i/databases/new")

	require.ErrorContains(t, err, "reached once ready")
}
