package frontend

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	// maxStreams is how many calls Google's front ends allow on a connection at once.
	maxStreams = 100
	// goAwayGrace is how long calls may go on after a GOAWAY, before their connection is cut.
	goAwayGrace = time.Second
)

// connections gives each connection an HTTP server of its own, since net/http
// sends GOAWAY only when a whole server shuts down.
type connections struct {
	listener net.Listener

	mu     sync.Mutex
	open   map[*http.Server]bool
	closed bool
}

func accept(listener net.Listener, identity identity, handler http.Handler, age time.Duration) *connections {
	c := &connections{listener: listener, open: map[*http.Server]bool{}}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go c.serve(conn, identity, handler, age)
		}
	}()
	return c
}

func (c *connections) serve(conn net.Conn, identity identity, handler http.Handler, age time.Duration) {
	defer conn.Close()
	ended := make(chan struct{})
	server := &http.Server{
		Handler: handler, TLSConfig: identity.tlsConfig(), ReadHeaderTimeout: time.Minute,
		HTTP2:    &http.HTTP2Config{MaxConcurrentStreams: maxStreams},
		ErrorLog: log.New(io.Discard, "", 0), // killed clients are routine
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				close(ended)
			}
		},
	}
	only := &onlyConnection{conn: conn}
	_ = server.ServeTLS(only, "", "") // returns at once, and the connection is served on
	if !c.add(server) {
		return
	}
	defer c.remove(server)
	select {
	case <-ended:
	case <-time.After(age):
		goAway(server)
	}
}

func (c *connections) add(server *http.Server) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open[server] = true
	return !c.closed
}

func (c *connections) remove(server *http.Server) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.open, server)
}

func (c *connections) close() {
	_ = c.listener.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	for server := range c.open {
		_ = server.Close()
	}
}

func goAway(server *http.Server) {
	ctx, cancel := context.WithTimeout(context.Background(), goAwayGrace)
	defer cancel()
	_ = server.Shutdown(ctx) // a change stream's query outlasts any grace
	_ = server.Close()
}

// GoAway sends GOAWAY on every connection, and cuts those that still have calls a
// second later. It returns when all have ended.
func (s *Server) GoAway() {
	var all sync.WaitGroup
	s.connections.mu.Lock()
	for server := range s.connections.open {
		all.Go(func() { goAway(server) })
	}
	s.connections.mu.Unlock()
	all.Wait()
}

// onlyConnection is a listener that has one connection to give.
type onlyConnection struct {
	conn  net.Conn
	given bool
}

func (l *onlyConnection) Accept() (net.Conn, error) {
	if l.given {
		return nil, net.ErrClosed
	}
	l.given = true
	return l.conn, nil
}

func (l *onlyConnection) Close() error   { return nil }
func (l *onlyConnection) Addr() net.Addr { return l.conn.LocalAddr() }
