package wire

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	api "cloud.google.com/go/spanner/apiv1"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/keepalive"

	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

const (
	// Google's front ends allow 100 streams on a connection, and make further
	// ones wait. A partition's query never ends, so they would wait for ever.
	streamsPerConnection = 90
	// A fixed window bounds what a paused query buffers; gRPC would otherwise grow
	// it to 16 MiB. A few queries need large ones to be fast. Where there are
	// thousands, all but those of the first connection get gRPC's least.
	firstStreamWindow = 512 << 10
	laterStreamWindow = 64 << 10
	connectionWindow  = 16 << 20
	// Without pings, a connection that the network dropped in silence is used
	// until the kernel gives up on it. This is the interval of Google's client.
	pingAfter = 2 * time.Minute
)

// connections spreads queries over as many connections as they need.
type connections struct {
	// options are the caller's own.
	options []option.ClientOption

	mu  sync.Mutex
	all []*connection
}

type connection struct {
	streams int // under the lock of connections

	// dialed is closed once api or err is set.
	dialed chan struct{}
	api    *api.Client
	err    error
}

// acquire takes a place on a connection, which the caller must release.
func (c *connections) acquire(ctx context.Context) (*connection, error) {
	conn := c.reserve(ctx)
	select {
	case <-conn.dialed:
		if conn.err != nil {
			return nil, fmt.Errorf("connect to Spanner: %w", conn.err)
		}
		return conn, nil
	case <-ctx.Done():
		c.release(conn)
		return nil, context.Cause(ctx)
	}
}

func (c *connections) reserve(ctx context.Context) *connection {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.all {
		if conn.streams < streamsPerConnection {
			conn.streams++
			return conn
		}
	}
	window := int32(laterStreamWindow)
	if len(c.all) == 0 {
		window = firstStreamWindow
	}
	conn := &connection{streams: 1, dialed: make(chan struct{})}
	c.all = append(c.all, conn)
	// Finding credentials can take seconds, and must hold up only those who need this connection.
	go c.dial(context.WithoutCancel(ctx), conn, window)
	return conn
}

func (c *connections) dial(ctx context.Context, conn *connection, window int32) {
	defer close(conn.dialed)
	conn.api, conn.err = c.newAPIClient(ctx, window)
	if conn.err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.all = slices.DeleteFunc(c.all, func(other *connection) bool { return other == conn })
	}
}

func (c *connections) newAPIClient(ctx context.Context, window int32) (*api.Client, error) {
	options, err := spannerdb.ClientOptions()
	if err != nil {
		return nil, err
	}
	return api.NewClient(ctx, append(slices.Concat(options, c.options),
		// A span for each query says nothing, and its hook runs for every message.
		option.WithTelemetryDisabled(),
		option.WithGRPCDialOption(experimental.WithBufferPool(buffers)),
		option.WithGRPCDialOption(grpc.WithStaticStreamWindowSize(window)),
		option.WithGRPCDialOption(grpc.WithReadBufferSize(int(window/2))),
		option.WithGRPCDialOption(grpc.WithStaticConnWindowSize(connectionWindow)),
		option.WithGRPCDialOption(grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingAfter})),
	)...)
}

func (c *connections) release(conn *connection) {
	c.mu.Lock()
	defer c.mu.Unlock()
	conn.streams--
}

func (c *connections) close() (err error) {
	c.mu.Lock()
	all := c.all
	c.all = nil
	c.mu.Unlock()
	for _, conn := range all {
		<-conn.dialed
		if conn.err == nil {
			err = errors.Join(err, conn.api.Close())
		}
	}
	return err
}
