package frontend

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
)

// A tripwire poses as a process's proxy and as its metadata server, and refuses
// everything. So a client that ignores the endpoint fails a test, and reaches nobody.
type tripwire struct {
	server *httptest.Server

	mu     sync.Mutex
	strays []string
}

func startTripwire() *tripwire {
	t := &tripwire{}
	t.server = httptest.NewServer(t)
	return t
}

func (t *tripwire) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// Google's Spanner client asks where it runs each time it is opened, even with its
	// metrics off. Nothing but GCE_METADATA_HOST keeps that question on this machine.
	if strings.HasPrefix(r.URL.Path, "/computeMetadata/") && !strings.Contains(r.URL.Path, "/service-accounts/") {
		http.NotFound(w, r)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.strays = append(t.strays, r.Method+" "+r.RequestURI)
	http.Error(w, "a test must not leave this machine", http.StatusForbidden)
}

// env does not affect calls to loopback, for which Go uses no proxy.
func (t *tripwire) env() []string {
	return []string{
		"HTTPS_PROXY=" + t.server.URL, "HTTP_PROXY=" + t.server.URL, "NO_PROXY=", "no_proxy=",
		"GCE_METADATA_HOST=" + t.server.Listener.Addr().String(),
	}
}

// Strays returns the requests that processes with [Server.Env] meant for another
// host, or that asked the metadata server for credentials. There should be none.
func (s *Server) Strays() []string {
	s.tripwire.mu.Lock()
	defer s.tripwire.mu.Unlock()
	return slices.Clone(s.tripwire.strays)
}
