package webhook

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/guard"
)

// These addresses are only ever passed to the check, which opens no socket.
func TestLinkLocalAddressesAreRefused(t *testing.T) {
	g := guard.Guard{Refuses: guard.IsLinkLocal}
	for _, address := range []string{
		"169.254.169.254:80", "169.254.0.1:443", "[::ffff:169.254.169.254]:80", "[fe80::1%eth0]:80",
		"[64:ff9b::a9fe:a9fe]:80", "[fd00:ec2::254]:80", "[fd20:ce::254%eth0]:80", "224.0.0.1:80",
	} {
		require.ErrorIs(t, g.CheckDial("tcp", address, nil), guard.ErrLinkLocal, address)
	}
	for _, address := range []string{
		"127.0.0.1:80", "10.0.0.1:80", "192.0.2.1:443", "[2001:db8::1]:443", "[64:ff9b::c000:201]:80",
	} {
		require.NoError(t, g.CheckDial("tcp", address, nil), address)
	}
}

func TestAProxyIsNotAskedForALinkLocalAddress(t *testing.T) {
	proxy := &url.URL{Scheme: "http", Host: "proxy.test"}
	check := func(resolved ...netip.Addr) (*url.URL, error) {
		g := guard.Guard{Refuses: guard.IsLinkLocal, Proxy: http.ProxyURL(proxy)}
		g.Lookup = func(context.Context, string, string) ([]netip.Addr, error) {
			if len(resolved) == 0 {
				return nil, &net.DNSError{IsNotFound: true}
			}
			return resolved, nil
		}
		return g.Transport().Proxy(&http.Request{URL: &url.URL{Host: "hook.test"}})
	}
	public := netip.MustParseAddr("192.0.2.1")
	got, err := check(public)
	require.NoError(t, err)
	require.Equal(t, proxy, got)
	_, err = check(public, netip.MustParseAddr("169.254.169.254"))
	require.ErrorIs(t, err, guard.ErrLinkLocal)
	_, err = check()
	require.Error(t, err, "a name that cannot be checked")
}

// The guard here refuses loopback, so that the test's own server stands in.
func TestTheGuardStopsARequestBeforeItIsSent(t *testing.T) {
	s, server := serve(t, tideline.SinkConfig{}, func(http.ResponseWriter, message) { t.Error("the request was sent") })
	direct := func(*http.Request) (*url.URL, error) { return nil, nil }
	s.transport = guard.Guard{Refuses: netip.Addr.IsLoopback, Proxy: direct}.Transport()
	requireClass(t, tideline.NeedsOperator, s.Write(t.Context(), numbered(1, 1)))

	proxy, err := url.Parse(server.URL)
	require.NoError(t, err)
	target := netip.MustParseAddr("127.0.0.2")
	s.transport = guard.Guard{
		Refuses: func(addr netip.Addr) bool { return addr == target },
		Proxy:   http.ProxyURL(proxy),
		Lookup:  func(context.Context, string, string) ([]netip.Addr, error) { return []netip.Addr{target}, nil },
	}.Transport()
	requireClass(t, tideline.NeedsOperator, s.Write(t.Context(), numbered(1, 1)))
}
