package pubsub

import (
	"context"
	"net"
	"regexp"
	"testing"
	"time"

	official "cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// A recorder shows what Google's emulator does not: a call's headers.
type recorder struct {
	pubsubpb.UnimplementedPublisherServer
	calls chan recorded
}

type recorded struct {
	headers metadata.MD
	request *pubsubpb.PublishRequest
}

func (r *recorder) Publish(ctx context.Context, request *pubsubpb.PublishRequest) (*pubsubpb.PublishResponse, error) {
	headers, _ := metadata.FromIncomingContext(ctx)
	r.calls <- recorded{headers, request}
	return &pubsubpb.PublishResponse{MessageIds: make([]string, len(request.GetMessages()))}, nil
}

func TestAPublishDiffersFromThatOfGooglesPublisherOnlyAsListed(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server, r := grpc.NewServer(), &recorder{calls: make(chan recorded, 2)}
	pubsubpb.RegisterPublisherServer(server, r)
	go func() { _ = server.Serve(listener) }() // until Stop
	defer server.Stop()
	t.Setenv("PUBSUB_EMULATOR_HOST", listener.Addr().String())

	const topic = "projects/local/topics/changes"
	s, err := Open(t.Context(), sink.Env{Pipeline: "orders"}, tideline.SinkConfig{Topic: topic})
	require.NoError(t, err)
	defer s.Close()
	require.NoError(t,
		s.Write(t.Context(), []tideline.Change{{ID: "1", Table: "Users", Op: tideline.Delete, CommitTime: time.Now()}}))
	ours := <-r.calls

	client, err := official.NewClient(t.Context(), "local", cloud.Emulator("PUBSUB_EMULATOR_HOST")...)
	require.NoError(t, err)
	defer client.Close()
	publisher, sent := client.Publisher(topic), ours.request.GetMessages()[0]
	defer publisher.Stop()
	publisher.EnableMessageOrdering = true
	message := &official.Message{
		Data:        sent.GetData(),
		Attributes:  sent.GetAttributes(),
		OrderingKey: sent.GetOrderingKey(),
	}
	_, err = publisher.Publish(t.Context(), message).Get(t.Context())
	require.NoError(t, err)
	theirs := <-r.calls

	// These two are for Google's statistics: the library's name, and the Publisher's timings.
	const library, timings = "x-goog-api-client", "x-goog-pubsub-client-telemetry"
	require.Len(t, theirs.headers[library], 1)
	theirs.headers[library] = []string{regexp.MustCompile(` gccl/\S+`).ReplaceAllString(theirs.headers[library][0], "")}
	delete(theirs.headers, timings)

	require.Equal(t, theirs.headers, ours.headers)
	require.Equal(t, []string{"topic=projects%2Flocal%2Ftopics%2Fchanges"}, ours.headers["x-goog-request-params"])
	require.True(t, proto.Equal(theirs.request, ours.request), "theirs: %v\nours: %v", theirs.request, ours.request)
}
