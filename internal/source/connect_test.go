package source_test

import (
	"context"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// A brittleServer sends six rows of 1 MiB with no resume token, and breaks off.
type brittleServer struct {
	spannerpb.UnimplementedSpannerServer
	reads atomic.Int64
}

func (*brittleServer) CreateSession(
	_ context.Context, request *spannerpb.CreateSessionRequest,
) (*spannerpb.Session, error) {
	return &spannerpb.Session{Name: request.GetDatabase() + "/sessions/s", Multiplexed: true}, nil
}

func (s *brittleServer) StreamingRead(_ *spannerpb.ReadRequest, stream spannerpb.Spanner_StreamingReadServer) error {
	if s.reads.Add(1) > 1 {
		return nil
	}
	metadata := &spannerpb.ResultSetMetadata{
		RowType: &spannerpb.StructType{
			Fields: []*spannerpb.StructType_Field{{Name: "k", Type: &spannerpb.Type{Code: spannerpb.TypeCode_STRING}}},
		},
		Transaction: &spannerpb.Transaction{ReadTimestamp: timestamppb.Now()},
	}
	for i := range 6 {
		value := structpb.NewStringValue(strconv.Itoa(i) + strings.Repeat("x", 1<<20))
		if err := stream.Send(&spannerpb.PartialResultSet{
			Metadata: metadata,
			Values:   []*structpb.Value{value},
		}); err != nil {
			return err
		}
		metadata = nil
	}
	return status.Error(codes.Unavailable, "cut")
}

func TestRowsComeWithoutResumeTokensAndACutReadThenFails(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer()
	spannerpb.RegisterSpannerServer(server, new(brittleServer))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	t.Setenv("SPANNER_EMULATOR_HOST", listener.Addr().String())
	db, err := source.Open(t.Context(), tideline.Source{Database: "projects/p/instances/i/databases/d"})
	require.NoError(t, err)
	defer db.Close()

	rows := 0
	table := schema.Table{
		Name:       "t",
		Columns:    []tideline.Column{{Name: "k", Type: tideline.TypeString}},
		PrimaryKey: []string{"k"},
	}
	err = db.Page(t.Context(), table, nil, 100, time.Time{}, func(rowcodec.Change) error {
		rows++
		return nil
	})

	require.Equal(t, codes.Aborted, spanner.ErrCode(err), "%v", err)
	require.Equal(t, 4, rows)
}
