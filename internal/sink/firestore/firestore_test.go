package firestore

import (
	"context"
	"encoding/json"
	"net"
	"strconv"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/firestore/apiv1/firestorepb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// service is an empty Firestore, for what the emulator cannot show.
type service struct {
	firestorepb.UnimplementedFirestoreServer
	mu       sync.Mutex
	commit   func(context.Context, []*firestorepb.Write) error
	queryErr error
}

func (*service) BatchGetDocuments(
	*firestorepb.BatchGetDocumentsRequest, firestorepb.Firestore_BatchGetDocumentsServer,
) error {
	return nil
}

func (s *service) RunQuery(*firestorepb.RunQueryRequest, firestorepb.Firestore_RunQueryServer) error {
	return s.queryErr
}

func (s *service) Commit(ctx context.Context, request *firestorepb.CommitRequest) (*firestorepb.CommitResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return new(firestorepb.CommitResponse), s.commit(ctx, request.Writes)
}

type noTables struct{ sink.Source }

func (noTables) Tables(context.Context) ([]schema.Table, error) { return nil, nil }

func serve(t *testing.T, fake *service) *Sink {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer()
	firestorepb.RegisterFirestoreServer(server, fake)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	t.Setenv("FIRESTORE_EMULATOR_HOST", listener.Addr().String())
	s, err := Open(t.Context(), sink.Env{Source: noTables{}},
		tideline.SinkConfig{Database: "projects/p/databases/shop"})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

func inserts(count int) []tideline.Change {
	changes := make([]tideline.Change, count)
	for i := range changes {
		id := strconv.Itoa(i)
		key := tideline.Key{{Column: tideline.Column{Name: "Id", Type: tideline.TypeInt64}, Value: json.RawMessage(id)}}
		changes[i] = tideline.Change{ID: id, Table: "T", Op: tideline.Insert, Key: key, CommitTime: time.Unix(1, 0)}
	}
	return changes
}

func TestRequestsAreRoutedToANamedDatabase(t *testing.T) {
	var params []string
	s := serve(t, &service{commit: func(ctx context.Context, _ []*firestorepb.Write) error {
		params = metadata.ValueFromIncomingContext(ctx, "x-goog-request-params")
		return nil
	}})
	require.NoError(t, s.Write(t.Context(), inserts(1)))
	require.Contains(t, params, "project_id=p&database_id=shop")
}

func TestAMissingIndexForTheSweepIsReported(t *testing.T) {
	s := serve(t, &service{
		commit: func(context.Context, []*firestorepb.Write) error { return nil },
		queryErr: status.Error(codes.FailedPrecondition,
			"The query requires a COLLECTION_ASC index for collection tideline_versions and field expires."),
	})
	require.ErrorContains(t, s.sweep(t.Context()), "index exemption")
	err := s.Check(t.Context())
	require.ErrorAs(t, err, new(sink.Warning))
	require.Equal(t, tideline.Transient, sink.Classify(err).Class, "a warning does not refuse the start")
}

func TestAHotSpotIsGivenTimeToCool(t *testing.T) {
	var tries []time.Time
	s := serve(t, &service{commit: func(context.Context, []*firestorepb.Write) error {
		tries = append(tries, time.Now())
		if len(tries) <= 8 {
			return status.Error(codes.Aborted, "Too much contention on these documents.")
		}
		return nil
	}})
	require.NoError(t, s.Write(t.Context(), inserts(1)))
	require.Greater(t, tries[8].Sub(tries[7]), 200*time.Millisecond)
}

func TestACommitThatItsIndexEntriesMakeTooBigIsSplit(t *testing.T) {
	written, most := 0, 6
	s := serve(t, &service{commit: func(_ context.Context, writes []*firestorepb.Write) error {
		if len(writes) > most {
			return status.Error(codes.InvalidArgument, "Transaction too big. Decrease transaction size.")
		}
		written += len(writes)
		return nil
	}})
	require.NoError(t, s.Write(t.Context(), inserts(20)))
	require.Equal(t, 40, written)
	most = 0
	require.Equal(t, "0", sink.Classify(s.Write(t.Context(), inserts(2))).ChangeID)
}
