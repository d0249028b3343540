package local

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"
)

const (
	// Loopback is the only address that a server listens on.
	Loopback = "127.0.0.1"
	// Ports are taken from below the kernel's ephemeral range, so that no
	// outgoing connection takes a halted server's port.
	firstPort, lastPort = 12000, 32000
	// startAttempts covers another process taking a port before the server does.
	startAttempts = 3
	// readyTimeout allows for a JVM, or a first pull of an image, on a busy host.
	readyTimeout = 5 * time.Minute
	probeTimeout = 5 * time.Second
	pollInterval = 25 * time.Millisecond
)

var errExited = errors.New("it exited")

// A Server is a local server that can be halted and started again on its port.
type Server struct {
	// Addr is host:port.
	Addr string
	// Dir holds the log and any data, and is removed by Stop.
	Dir string

	name    string
	command Command
	ready   func(ctx context.Context, addr string) error

	mu      sync.Mutex
	process *Process
}

// NewServer returns a server that is yet to Listen. It has started once ready
// returns nil.
func NewServer(name string, ready func(ctx context.Context, addr string) error) (*Server, error) {
	dir, err := os.MkdirTemp("", "tideline-"+name+"-")
	return &Server{name: name, Dir: dir, ready: ready}, err
}

// Listen starts the command on a free port. On failure the server is stopped.
func (s *Server) Listen(ctx context.Context, command func(port string) Command) error {
	err := errExited
	for attempt := 0; attempt < startAttempts && errors.Is(err, errExited); attempt++ {
		var port string
		port, err = freePort()
		if err != nil {
			break
		}
		s.Addr = net.JoinHostPort(Loopback, port)
		s.command = command(port)
		s.command.LogFile = filepath.Join(s.Dir, "server.log")
		err = s.Restart(ctx)
	}
	if err != nil {
		s.Stop()
	}
	return err
}

// Restart halts the server if it runs, and starts it on the same port. The
// emulators come back empty; PostgreSQL and a Temporal file keep their data.
func (s *Server) Restart(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.halt()
	process, err := Start(s.command)
	if err != nil {
		return fmt.Errorf("start %s: %w", s.name, err)
	}
	s.process = process
	if err := s.awaitReady(ctx); err != nil {
		s.halt()
		return fmt.Errorf("start %s: %w\n%s", s.name, err, process.LogTail())
	}
	return nil
}

func (s *Server) awaitReady(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readyTimeout)
	defer cancel()
	for {
		err := s.probe(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-s.process.Done():
			return fmt.Errorf("%w (%s)", errExited, s.process.State())
		case <-ctx.Done():
			return errors.Join(ctx.Err(), err)
		case <-time.After(pollInterval):
		}
	}
}

func (s *Server) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	// Clients back off after a refused connection; a bare dial does not.
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", s.Addr)
	if err != nil {
		return err
	}
	_ = conn.Close()
	return s.ready(ctx, s.Addr)
}

// Halt ends the server abruptly, as an outage would. Restart brings it back.
func (s *Server) Halt() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.halt()
}

func (s *Server) halt() {
	if s.process != nil {
		_ = s.process.end(s.command.halt()) // its status only names the signal
	}
}

// Stop ends the server for good, and removes its files.
func (s *Server) Stop() {
	s.Halt()
	_ = os.RemoveAll(s.Dir)
}

// Process returns the server's latest process, to freeze it or read its log.
func (s *Server) Process() *Process {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.process
}

// FreeAddr returns a loopback host:port on which nothing listens.
func FreeAddr() (string, error) {
	port, err := freePort()
	return net.JoinHostPort(Loopback, port), err
}

func freePort() (string, error) {
	const attempts = 100
	var err error
	for range attempts {
		port := strconv.Itoa(firstPort + rand.IntN(lastPort-firstPort))
		var listener net.Listener
		listener, err = net.Listen("tcp", net.JoinHostPort(Loopback, port))
		if err == nil {
			return port, listener.Close()
		}
	}
	return "", fmt.Errorf("find a free port: %w", err)
}
