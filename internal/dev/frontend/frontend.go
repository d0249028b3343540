// Package frontend stands in for what lies between a client and Cloud Spanner:
// Google's front end, its token service and IAM. It listens on loopback, in front
// of the simulator or the emulator, so that Tideline's programs can run as they
// do in production, with no emulator variable.
//
//	front, err := frontend.Start(frontend.Options{Upstream: emulator.Addr})
//	defer front.Stop()
//	front.Grant(frontend.Guide(source, metadata)...)
//	worker.Env = append(os.Environ(), front.Env()...)
//
// A call must come over TLS, as application/grpc, with a valid token, with the
// routing headers, and from a principal that has the permission. A connection
// carries 100 calls at once, and ends with GOAWAY. Creating a database or changing
// a schema takes a while. Transactions may run side by side, which the emulator
// alone does not allow.
//
// It follows Google's documentation and the source of Google's clients, and has
// not been compared with the service.
package frontend

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"
)

// Options configure a Server.
type Options struct {
	// Upstream is the host and port of the simulator or the emulator.
	Upstream string
	// ConnectionAge is when a connection gets its GOAWAY. The default is Google's, an hour.
	ConnectionAge time.Duration
	// TokenLife is how long a token is valid, in whole seconds. The default is Google's, an hour.
	TokenLife time.Duration
	// OperationTime is how long a database's creation or a schema change takes. The default is a second.
	OperationTime time.Duration
}

// A Server is the stand-in. It is safe for concurrent use.
type Server struct {
	// Addr is the value for TIDELINE_SPANNER_ENDPOINT.
	Addr string

	// dir holds the CA's certificate and the credentials.
	dir string
	// upstream carries the stand-in's own calls, and lines those that it forwards.
	upstream *grpc.ClientConn
	lines    lines
	grpc     *grpc.Server
	stop     context.CancelFunc

	connections  *connections
	tokens       *tokens
	tripwire     *tripwire
	policy       policy
	operations   *operations
	transactions *transactions
	record       record

	stopOnce sync.Once
}

// Start returns a server that is listening, and has granted nothing.
func Start(options Options) (*Server, error) {
	if options.Upstream == "" {
		return nil, errors.New("the front end needs the address of the simulator or the emulator as its upstream")
	}
	upstream, err := dial(options.Upstream)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{
		upstream: upstream, lines: lines{address: options.Upstream}, stop: stop,
		operations:   newOperations(ctx, upstream, cmp.Or(options.OperationTime, time.Second)),
		transactions: newTransactions(upstream),
	}
	s.grpc = grpc.NewServer(grpc.UnknownServiceHandler(s.handle), grpc.ForceServerCodecV2(passCodec{}),
		grpc.MaxRecvMsgSize(math.MaxInt32))
	if err := s.listen(options); err != nil {
		s.Stop()
		return nil, err
	}
	return s, nil
}

func (s *Server) listen(options Options) error {
	identity, err := processIdentity()
	if err != nil {
		return err
	}
	s.dir, err = os.MkdirTemp("", "tideline-frontend-")
	if err != nil {
		return err
	}
	if err := os.WriteFile(s.caFile(), identity.authority, 0o600); err != nil {
		return err
	}
	s.tripwire = startTripwire()
	s.tokens, err = startTokens(s.dir, identity, cmp.Or(options.TokenLife, time.Hour))
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	s.Addr = listener.Addr().String()
	s.connections = accept(listener, identity, http.HandlerFunc(s.admit), cmp.Or(options.ConnectionAge, time.Hour))
	return nil
}

func (s *Server) caFile() string { return filepath.Join(s.dir, "ca.pem") }

// admit lets gRPC through. Google's front ends take any other content type, even
// application/grpc+proto, for a request of a web page that does not exist.
func (s *Server) admit(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Content-Type") != "application/grpc" {
		s.record.refuse(r)
		w.Header().Set("Content-Type", "text/html; charset=UTF-8")
		w.WriteHeader(http.StatusNotFound)
		return
	}
	s.grpc.ServeHTTP(w, r)
}

// Env returns the variables that have a process reach Spanner through the server,
// as [Principal], with tokens from the mock. They blank the emulator's variables, and
// lead whatever would leave this machine to [Server.Strays].
func (s *Server) Env() []string {
	return append(s.tripwire.env(),
		"TIDELINE_SPANNER_ENDPOINT="+s.Addr,
		"SPANNER_EMULATOR_HOST=",
		"SPANNER_DISABLE_BUILTIN_METRICS=",
		"SSL_CERT_FILE="+s.caFile(),
		"SSL_CERT_DIR="+s.dir,
		"GOOGLE_APPLICATION_CREDENTIALS="+s.tokens.credentialsFile,
		// Or the clients would look for this machine's own certificate.
		"GOOGLE_API_USE_CLIENT_CERTIFICATE=false",
	)
}

// Stop ends all calls and operations, and removes the credentials.
func (s *Server) Stop() {
	s.stopOnce.Do(func() {
		s.stop()
		if s.connections != nil {
			s.connections.close()
		}
		if s.tokens != nil {
			s.tokens.server.Close()
		}
		if s.tripwire != nil {
			s.tripwire.server.Close()
		}
		s.lines.close()
		_ = s.upstream.Close() // fails only if already closed
		_ = os.RemoveAll(s.dir)
	})
}
