package sink

import (
	"context"
	"net"
)

// Dial connects to a destination. Closing the connection discards what it has
// not sent yet. Otherwise the kernel goes on sending for minutes, and a request
// that a write gave up on can arrive after its rows' later changes.
func Dial(ctx context.Context, dialer *net.Dialer, network, address string) (net.Conn, error) {
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // it fails only on a connection that is broken already
	}
	return conn, nil
}
