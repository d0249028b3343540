// Package conformance runs one suite on every built-in sink, against its real
// local server.
package conformance

import (
	"cmp"
	"context"
	"io"
	"log"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

// patience bounds every wait, on a machine that may be overloaded.
const patience = 3 * time.Minute

// A server starts when a case first needs it. Sinks reach it through its link.
type server struct {
	link  *link
	start func(context.Context) (*devstack.Server, error)

	once    sync.Once
	running *devstack.Server
	err     error
}

var (
	spannerEmulator *devstack.Spanner

	spannerServer = &server{start: func(ctx context.Context) (_ *devstack.Server, err error) {
		spannerEmulator, err = devstack.StartSpanner(ctx, devstack.SpannerOptions{})
		if err != nil {
			return nil, err
		}
		return spannerEmulator.Server, nil
	}}
	postgresServer = &server{start: func(ctx context.Context) (*devstack.Server, error) {
		started, err := devstack.StartPostgres(ctx)
		if err != nil {
			return nil, err
		}
		return started.Server, nil
	}}
	bigtableServer  = emulator(devstack.StartBigtable)
	firestoreServer = emulator(devstack.StartFirestore)
	pubsubServer    = emulator(devstack.StartPubSub)
)

func emulator(start func(context.Context) (*devstack.Emulator, error)) *server {
	return &server{start: func(ctx context.Context) (*devstack.Server, error) {
		started, err := start(ctx)
		if err != nil {
			return nil, err
		}
		return started.Server, nil
	}}
}

func (s *server) await(t *testing.T) *devstack.Server {
	s.once.Do(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		s.running, s.err = s.start(ctx)
		if s.err == nil {
			go s.link.serve(s.running.Addr)
		}
	})
	require.NoError(t, s.err)
	return s.running
}

// servers get a link before the tests, and are stopped after them.
var servers = []*server{spannerServer, postgresServer, bigtableServer, firestoreServer, pubsubServer}

func TestMain(m *testing.M) {
	for _, s := range servers {
		var err error
		s.link, err = newLink()
		if err != nil {
			log.Fatal(err)
		}
	}
	for variable, value := range map[string]string{
		"SPANNER_EMULATOR_HOST": spannerServer.link.addr(), "SPANNER_DISABLE_BUILTIN_METRICS": "true",
		"BIGTABLE_EMULATOR_HOST": bigtableServer.link.addr(), "FIRESTORE_EMULATOR_HOST": firestoreServer.link.addr(),
		"PUBSUB_EMULATOR_HOST": pubsubServer.link.addr(),
	} {
		if err := os.Setenv(variable, value); err != nil {
			log.Fatal(err)
		}
	}
	m.Run()
	for _, s := range servers {
		if s.running != nil {
			s.running.Stop()
		}
	}
}

// A link forwards loopback connections, and can be cut. Unlike stopping an
// emulator, that keeps its data.
type link struct {
	listener net.Listener
	mu       sync.Mutex
	down     bool
	// detour, if set, takes the place of the server.
	detour string
	open   map[net.Conn]bool
}

func newLink() (*link, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	return &link{listener: listener, open: make(map[net.Conn]bool)}, err
}

func (l *link) addr() string { return l.listener.Addr().String() }

func (l *link) serve(target string) {
	for {
		client, err := l.listener.Accept()
		if err != nil {
			return
		}
		go l.forward(client, target)
	}
}

func (l *link) forward(client net.Conn, target string) {
	defer client.Close()
	l.mu.Lock()
	down, target := l.down, cmp.Or(l.detour, target)
	l.open[client] = true
	l.mu.Unlock()
	if down {
		return
	}
	upstream, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	go func() {
		defer upstream.Close()
		_, _ = io.Copy(upstream, client)
	}()
	_, _ = io.Copy(client, upstream)
}

// cut drops every connection, and new ones until restore is called.
func (l *link) cut() (restore func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.down = true
	for conn := range l.open {
		conn.Close()
	}
	clear(l.open)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.down = false
	}
}

// divert drops every connection, and sends new ones to addr until restore is called.
func (l *link) divert(addr string) (restore func()) {
	turn := func(detour string) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.detour = detour
		for conn := range l.open {
			conn.Close()
		}
		clear(l.open)
	}
	turn(addr)
	return func() { turn("") }
}
