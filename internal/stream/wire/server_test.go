package wire

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// An answer is what a test's server does with each query. It can send encoded messages.
type answer func(*spannerpb.ExecuteSqlRequest, grpc.ServerStream) error

type server struct {
	spannerpb.UnimplementedSpannerServer
	answer   answer
	sessions atomic.Int32
}

func (s *server) CreateSession(_ context.Context, request *spannerpb.CreateSessionRequest) (*spannerpb.Session, error) {
	return &spannerpb.Session{Name: fmt.Sprint(request.GetDatabase(), "/sessions/", s.sessions.Add(1))}, nil
}

func (s *server) ExecuteStreamingSql(
	request *spannerpb.ExecuteSqlRequest, call spannerpb.Spanner_ExecuteStreamingSqlServer,
) error {
	return s.answer(request, call)
}

type encodedCodec struct{ encoding.CodecV2 }

func (c encodedCodec) Marshal(v any) (mem.BufferSlice, error) {
	if message, ok := v.([]byte); ok {
		return mem.BufferSlice{mem.SliceBuffer(message)}, nil
	}
	return c.CodecV2.Marshal(v)
}

func serve(t testing.TB, form stream.Form, answer answer) *Client {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	rpc := grpc.NewServer(grpc.ForceServerCodecV2(encodedCodec{encoding.GetCodecV2(grpcproto.Name)}),
		grpc.WriteBufferSize(256<<10))
	spannerpb.RegisterSpannerServer(rpc, &server{answer: answer})
	go func() { _ = rpc.Serve(listener) }()
	t.Cleanup(rpc.Stop)
	t.Setenv("SPANNER_EMULATOR_HOST", listener.Addr().String())
	client := NewClient(tideline.Source{Database: "projects/p/instances/i/databases/d", Stream: "s"}, form)
	t.Cleanup(func() { client.Close() })
	return client
}

// read runs a query to its end, which is always an error.
func read(ctx context.Context, c *Client, q stream.Query, visit func(stream.Record)) (end time.Time, err error) {
	cursor, err := c.Open(ctx, q)
	if err != nil {
		return end, err
	}
	defer cursor.Close()
	for err == nil {
		var records []stream.Record
		_, err = cursor.Receive()
		if err == nil {
			records, err = cursor.Decode()
		}
		for _, record := range records {
			visit(record)
		}
	}
	return cursor.End(), err
}

var anyForm = forms(rand.New(rand.NewPCG(1, 1)))["struct"]

func heartbeatAt(t time.Time) []byte {
	return anyForm.message(anyForm.row(object{"heartbeat_record": object{"timestamp": t.Format(time.RFC3339Nano)}}))
}
