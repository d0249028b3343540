// Package guard keeps HTTP requests to an address that a pipeline names away from a
// cloud's metadata server.
package guard

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"syscall"
	"time"

	"github.com/tideline-cdc/tideline/internal/sink"
)

const (
	// KeptConnections covers the writes that a pipeline has in flight at once.
	KeptConnections = 32
	// writeBuffer lets a small request go out in one piece.
	writeBuffer    = 32 << 10
	connectTimeout = 10 * time.Second
	// idleTimeout is under the minute after which load balancers drop a connection.
	idleTimeout = 50 * time.Second
)

var (
	// ErrLinkLocal is wrapped by the error of a request that was refused.
	ErrLinkLocal = errors.New("link-local and metadata addresses are refused")

	// The IPv6 metadata servers of Google Cloud and AWS are not link-local.
	metadataServers = []netip.Addr{netip.MustParseAddr("fd20:ce::254"), netip.MustParseAddr("fd00:ec2::254")}
	// A NAT64 gateway forwards to the IPv4 address in the last four bytes (RFC 6052).
	nat64 = netip.MustParsePrefix("64:ff9b::/96")
)

// IsLinkLocal reports whether addr may be a cloud's metadata server, which
// would hand the worker's credentials to whoever can start a pipeline.
func IsLinkLocal(addr netip.Addr) bool {
	addr = addr.WithZone("").Unmap()
	if nat64.Contains(addr) {
		bytes := addr.As16()
		addr = netip.AddrFrom4([4]byte(bytes[12:]))
	}
	return addr.IsLinkLocalUnicast() || addr.IsLinkLocalMulticast() || slices.Contains(metadataServers, addr)
}

// A Guard keeps requests away from the addresses that it refuses.
type Guard struct {
	Refuses func(netip.Addr) bool
	Proxy   func(*http.Request) (*url.URL, error)
	Lookup  func(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// Transport returns one that refuses link-local addresses.
func Transport() *http.Transport {
	g := Guard{Refuses: IsLinkLocal, Proxy: http.ProxyFromEnvironment, Lookup: net.DefaultResolver.LookupNetIP}
	return g.Transport()
}

// Transport returns one that keeps to the guard.
func (g Guard) Transport() *http.Transport {
	return &http.Transport{
		Proxy:               g.checkProxied,
		DialContext:         g.dial,
		ForceAttemptHTTP2:   true,
		TLSHandshakeTimeout: connectTimeout,
		MaxIdleConnsPerHost: KeptConnections,
		WriteBufferSize:     writeBuffer,
		IdleConnTimeout:     idleTimeout,
		// Without pings, every retry would share one dead HTTP/2 connection.
		HTTP2: &http.HTTP2Config{SendPingTimeout: connectTimeout},
	}
}

func (g Guard) dial(ctx context.Context, network, address string) (net.Conn, error) {
	return sink.Dial(ctx, &net.Dialer{Timeout: connectTimeout, Control: g.CheckDial}, network, address)
}

// CheckDial sees the very address that is about to be dialled, so a name that
// resolves differently each time cannot slip past.
func (g Guard) CheckDial(_, address string, _ syscall.RawConn) error {
	target, err := netip.ParseAddrPort(address)
	if err == nil && g.Refuses(target.Addr()) {
		return ErrLinkLocal
	}
	return err
}

// checkProxied checks the target of a request that goes through a proxy, when
// CheckDial sees only the proxy. A name that the worker cannot resolve fails.
func (g Guard) checkProxied(request *http.Request) (*url.URL, error) {
	proxy, err := g.Proxy(request)
	if proxy == nil || err != nil {
		return nil, err
	}
	addrs, err := g.Lookup(request.Context(), "ip", request.URL.Hostname())
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(addrs, g.Refuses) {
		return nil, ErrLinkLocal
	}
	return proxy, nil
}
