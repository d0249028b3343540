package run_test

import (
	"context"
	"net"
	"net/http"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"go.temporal.io/api/proxy"
	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// A cloud is a front for the real Temporal server that, like Temporal Cloud,
// wants an API key and serves it no health check.
type cloud struct {
	addr string
	// keys are the valid ones. probedWith is that of the latest call about the namespace.
	keys       []string
	probedWith atomic.Value
}

func startCloud(b *testbed.Bed, keys ...string) *cloud {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(b.T, err)
	c := &cloud{addr: listener.Addr().String(), keys: keys}
	front, err := proxy.NewWorkflowServiceProxyServer(proxy.WorkflowServiceProxyOptions{
		Client:                  b.Client.WorkflowService(),
		DisableHeaderForwarding: true,
	})
	require.NoError(b.T, err)
	server := grpc.NewServer(grpc.UnaryInterceptor(c.authorize))
	workflowservice.RegisterWorkflowServiceServer(server, front)
	go func() { _ = server.Serve(listener) }()
	b.T.Cleanup(server.Stop)
	return c
}

func (c *cloud) authorize(
	ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler,
) (any, error) {
	sent := metadata.ValueFromIncomingContext(ctx, "authorization")
	i := slices.IndexFunc(c.keys, func(key string) bool { return slices.Contains(sent, "Bearer "+key) })
	if i < 0 {
		return nil, status.Error(codes.Unauthenticated, "Request unauthorized.")
	}
	if _, ok := request.(*workflowservice.DescribeNamespaceRequest); ok {
		c.probedWith.Store(c.keys[i])
	}
	return handle(ctx, request)
}

// startWorker returns the URL of the worker's readiness, once it is ready.
func (c *cloud) startWorker(b *testbed.Bed, key string) string {
	addr := freeAddr(b.T)
	b.StartWorker("TEMPORAL_ADDRESS="+c.addr, "TEMPORAL_TLS=false", key, "TIDELINE_METRICS_ADDRESS="+addr)
	url := "http://" + addr + "/readyz"
	b.Until("the worker is ready", func() bool {
		status, _ := get(url)
		return status == http.StatusOK
	})
	return url
}

func TestAWorkerWithAnAPIKeyBecomesReady(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	c := startCloud(b, "key-one")
	c.startWorker(b, "TEMPORAL_API_KEY=key-one")
	require.Equal(t, "key-one", c.probedWith.Load())
}

func TestAnAPIKeyInAFileRotatesWithoutARestart(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	c := startCloud(b, "key-one", "key-two")
	file := write(b.T, b.Dir, "api-key", "key-one\n")
	ready := c.startWorker(b, "TIDELINE_TEMPORAL_API_KEY_FILE="+file)
	require.NoError(t, os.Rename(write(b.T, b.Dir, "next", "key-two\n"), file))
	status, body := get(ready)
	require.Equal(t, http.StatusOK, status, body)
	require.Equal(t, "key-two", c.probedWith.Load())
	require.NotRegexp(t, "key-one|key-two", b.WorkerLogs())
}
