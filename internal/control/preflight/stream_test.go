package preflight

import (
	"context"
	"net"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

func TestOnlyLostRetentionIsCalledThat(t *testing.T) {
	server, err := simulator.Start(simulator.Options{Upstream: emulator.Addr})
	require.NoError(t, err)
	t.Cleanup(server.Stop)
	t.Setenv("SPANNER_EMULATOR_HOST", server.Addr)
	stream, err := server.CreateDatabase(t.Context(),
		emulator.Instance+"/databases/range", simulator.New(simulator.Config{}, "A"))
	require.NoError(t, err)
	in := inspect(t, stream.Database, "stream: "+stream.Name, webhook)

	for text, lost := range map[string]bool{
		simulator.StartTooOld:      true,
		simulator.StartTooNew:      false,
		simulator.OutsidePartition: false,
	} {
		stream.Inject(simulator.Fault{
			Kind:      simulator.Cut,
			Partition: simulator.Root,
			Code:      codes.OutOfRange,
			Message:   text,
		})
		var fault *InvalidError
		require.ErrorAs(t, in.Probe(t.Context(), "the stored position", in.Now.Add(-time.Minute)), &fault)
		require.ErrorContains(t, fault, text)
		require.Equal(t, []bool{lost, lost}, []bool{fault.expired, strings.Contains(fault.Error(), "retention")}, text)
	}
}

// placements is a database whose stream has an option that the emulator lacks.
type placements struct {
	spannerpb.UnimplementedSpannerServer
}

func (placements) CreateSession(_ context.Context, r *spannerpb.CreateSessionRequest) (*spannerpb.Session, error) {
	return &spannerpb.Session{Name: r.GetDatabase() + "/sessions/s", Multiplexed: true}, nil
}

func (placements) ExecuteStreamingSql(
	r *spannerpb.ExecuteSqlRequest, call spannerpb.Spanner_ExecuteStreamingSqlServer,
) error {
	row := []string{"Everything"}
	switch {
	case strings.Contains(r.GetSql(), "database_dialect"):
		row = []string{"GOOGLE_STANDARD_SQL"}
	case strings.HasPrefix(r.GetSql(), "SELECT option_name, option_value"):
		row = []string{"per_placement_tvf", "TRUE"}
	}
	result := &spannerpb.PartialResultSet{Metadata: &spannerpb.ResultSetMetadata{
		RowType: new(spannerpb.StructType), Transaction: &spannerpb.Transaction{ReadTimestamp: timestamppb.Now()},
	}}
	for _, cell := range row {
		result.Metadata.RowType.Fields = append(result.Metadata.RowType.Fields,
			&spannerpb.StructType_Field{Type: &spannerpb.Type{Code: spannerpb.TypeCode_STRING}})
		result.Values = append(result.Values, structpb.NewStringValue(cell))
	}
	return call.Send(result)
}

func TestAStreamWithAFunctionForEachPlacementIsRefusedByName(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer()
	spannerpb.RegisterSpannerServer(server, placements{})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	t.Setenv("SPANNER_EMULATOR_HOST", listener.Addr().String())

	_, err = Inspect(t.Context(), tideline.Pipeline{
		Source: tideline.Source{Database: "projects/p/instances/i/databases/d", Stream: "everything"},
	})
	require.ErrorAs(t, err, new(*InvalidError))
	require.ErrorContains(t, err, "Everything sets per_placement_tvf")
}
