package promises_test

import (
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// A relay forwards loopback connections, and can keep back what the open ones send.
type relay struct {
	address, target string

	mu   sync.Mutex
	open []*atomic.Pointer[hold]
}

type hold struct {
	released       chan struct{}
	data, answered atomic.Bool
}

func (h *hold) release()        { close(h.released) }
func (h *hold) hasData() bool   { return h.data.Load() }
func (h *hold) hasAnswer() bool { return h.answered.Load() }

func newRelay(t *testing.T, target string) *relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	r := &relay{address: listener.Addr().String(), target: target}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go r.serve(client)
		}
	}()
	return r
}

func (r *relay) rewrite(url string) string { return strings.Replace(url, r.target, r.address, 1) }

func (r *relay) holdOpenConnections() *hold {
	r.mu.Lock()
	defer r.mu.Unlock()
	h := &hold{released: make(chan struct{})}
	for _, connection := range r.open {
		connection.Store(h)
	}
	return h
}

func (r *relay) serve(client net.Conn) {
	defer client.Close()
	server, err := net.Dial("tcp", r.target)
	if err != nil {
		return
	}
	held := new(atomic.Pointer[hold])
	r.mu.Lock()
	r.open = append(r.open, held)
	r.mu.Unlock()
	go pump(client, server, held, func(h *hold) {
		h.data.Store(true)
		<-h.released
	})
	pump(server, client, held, func(h *hold) { h.answered.Store(h.hasData()) })
}

func pump(from, to net.Conn, held *atomic.Pointer[hold], whenHeld func(*hold)) {
	defer to.Close()
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		if h := held.Load(); h != nil {
			whenHeld(h)
		}
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}
