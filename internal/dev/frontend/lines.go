package frontend

import (
	"fmt"
	"math"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// lines spreads forwarded calls over connections, since the simulator too takes only 100 on each.
type lines struct {
	address string

	mu  sync.Mutex
	all []*line
}

type line struct {
	conn  *grpc.ClientConn
	calls int
}

func dial(address string) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient("passthrough:///"+address,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	if err != nil {
		return nil, fmt.Errorf("upstream %s: %w", address, err)
	}
	return conn, nil
}

// take returns a connection that has room for one more call.
func (ls *lines) take() (conn *grpc.ClientConn, release func(), err error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	i := slices.IndexFunc(ls.all, func(l *line) bool { return l.calls < maxStreams })
	if i < 0 {
		conn, err := dial(ls.address)
		if err != nil {
			return nil, nil, err
		}
		i = len(ls.all)
		ls.all = append(ls.all, &line{conn: conn})
	}
	taken := ls.all[i]
	taken.calls++
	return taken.conn, func() {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		taken.calls--
	}, nil
}

func (ls *lines) close() {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	for _, l := range ls.all {
		_ = l.conn.Close() // fails only if already closed
	}
}
