package wire

import (
	"io"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline/internal/stream"
)

func TestAmongThousandsOfQueriesEachDecodesOnlyItsShareAhead(t *testing.T) {
	const queries = 4000
	// The first message ends in a row that the second completes.
	inserts := loneInserts(anyForm)
	unfinished := must(proto.Marshal(&spannerpb.PartialResultSet{
		Values: []*structpb.Value{structpb.NewListValue(&structpb.ListValue{})}, ChunkedValue: true,
	}))
	rows := slices.Concat(inserts...)
	messages := [][]byte{slices.Concat(anyForm.message(), rows, unfinished), rows}
	client := serve(t, stream.Form{}, func(_ *spannerpb.ExecuteSqlRequest, call grpc.ServerStream) (err error) {
		for i := 0; i < len(messages) && err == nil; i++ {
			err = call.SendMsg(messages[i])
		}
		return err
	})
	readAll := func() (records []stream.Record, most int) {
		cursor := must(client.Open(t.Context(), stream.Query{Heartbeat: time.Minute}))
		defer cursor.Close()
		for {
			size, err := cursor.Receive()
			if err != nil {
				require.ErrorIs(t, err, io.EOF)
				return records, most
			}
			records = append(records, must(cursor.Decode())...)
			most = max(most, size)
		}
	}

	alone, most := readAll()
	require.Len(t, alone, 2*len(inserts))
	require.GreaterOrEqual(t, most, len(messages[0]), "a lone query decodes whole messages")

	client.open.Add(queries)
	among, most := readAll()
	require.Equal(t, alone, among)
	require.Less(t, most*queries, 24<<20)
}

func TestABufferIsLittleLargerThanItsMessage(t *testing.T) {
	var pool bufferPool
	for length := 1; length < 1<<20; length += 1 + length/37 {
		buffer := pool.Get(length)
		require.Len(t, *buffer, length)
		require.LessOrEqual(t, cap(*buffer), length+length/8)
		pool.Put(buffer)
	}
}
