package webhook

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

func TestTheRestOfARequestThatWasGivenUpOnIsNeverSent(t *testing.T) {
	// With a small window the body stays in the worker's kernel, as it does when the network fails.
	config := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) {
			_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 1024)
		})
	}}
	listener, err := config.Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	s := open(t, tideline.SinkConfig{URL: "http://" + listener.Addr().String()})
	closed := make(chan struct{})
	dial := s.transport.DialContext
	s.transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		return watchedConn{conn, closed}, err
	}

	ctx, giveUp := context.WithCancel(t.Context())
	result := make(chan error, 1)
	go func() { result <- s.Write(ctx, numbered(1, 10_000)) }()
	conn, err := listener.Accept()
	require.NoError(t, err)
	defer conn.Close()
	request, err := http.ReadRequest(bufio.NewReaderSize(conn, 16))
	require.NoError(t, err)
	giveUp()
	requireClass(t, tideline.Transient, <-result)
	<-closed

	_, err = io.ReadAll(request.Body)
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

type watchedConn struct {
	net.Conn
	closed chan struct{}
}

func (c watchedConn) Close() error {
	defer close(c.closed)
	return c.Conn.Close()
}
