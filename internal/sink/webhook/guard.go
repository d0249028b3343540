package webhook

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
	// keptConnections covers the writes that a pipeline has in flight at once.
	keptConnections = 32
	// writeBuffer lets a small request go out in one piece.
	writeBuffer    = 32 << 10
	connectTimeout = 10 * time.Second
	// idleTimeout is under the minute after which load balancers drop a connection.
	idleTimeout = 50 * time.Second
)

var (
	errLinkLocal = errors.New("link-local and metadata addresses are refused")

	// The IPv6 metadata servers of Google Cloud and AWS are not link-local.
	metadataServers = []netip.Addr{netip.MustParseAddr("fd20:ce::254"), netip.MustParseAddr("fd00:ec2::254")}
	// A NAT64 gateway forwards to the IPv4 address in the last four bytes (RFC 6052).
	nat64 = netip.MustParsePrefix("64:ff9b::/96")
)

// isLinkLocal reports whether addr may be a cloud's metadata server, which
// would hand the worker's credentials to whoever can start a pipeline.
func isLinkLocal(addr netip.Addr) bool {
	addr = addr.WithZone("").Unmap()
	if nat64.Contains(addr) {
		bytes := addr.As16()
		addr = netip.AddrFrom4([4]byte(bytes[12:]))
	}
	return addr.IsLinkLocalUnicast() || addr.IsLinkLocalMulticast() || slices.Contains(metadataServers, addr)
}

// A guard keeps requests away from the addresses that it refuses.
type guard struct {
	refuses func(netip.Addr) bool
	proxy   func(*http.Request) (*url.URL, error)
	lookup  func(ctx context.Context, network, host string) ([]netip.Addr, error)
}

func (g guard) transport() *http.Transport {
	return &http.Transport{
		Proxy:               g.checkProxied,
		DialContext:         g.dial,
		ForceAttemptHTTP2:   true,
		TLSHandshakeTimeout: connectTimeout,
		MaxIdleConnsPerHost: keptConnections,
		WriteBufferSize:     writeBuffer,
		IdleConnTimeout:     idleTimeout,
		// Without pings, every retry would share one dead HTTP/2 connection.
		HTTP2: &http.HTTP2Config{SendPingTimeout: connectTimeout},
	}
}

func (g guard) dial(ctx context.Context, network, address string) (net.Conn, error) {
	return sink.Dial(ctx, &net.Dialer{Timeout: connectTimeout, Control: g.checkDial}, network, address)
}

// checkDial sees the very address that is about to be dialled, so a name that
// resolves differently each time cannot slip past.
func (g guard) checkDial(_, address string, _ syscall.RawConn) error {
	target, err := netip.ParseAddrPort(address)
	if err == nil && g.refuses(target.Addr()) {
		return errLinkLocal
	}
	return err
}

// checkProxied checks the target of a request that goes through a proxy, when
// checkDial sees only the proxy. A name that the worker cannot resolve fails.
func (g guard) checkProxied(request *http.Request) (*url.URL, error) {
	proxy, err := g.proxy(request)
	if proxy == nil || err != nil {
		return nil, err
	}
	addrs, err := g.lookup(request.Context(), "ip", request.URL.Hostname())
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(addrs, g.refuses) {
		return nil, errLinkLocal
	}
	return proxy, nil
}
