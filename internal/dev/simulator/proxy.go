package simulator

import (
	"cmp"
	"context"
	"errors"
	"io"
	"path"
	"regexp"
	"slices"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

var databasePattern = regexp.MustCompile(`^projects/[^/]+/instances/[^/]+/databases/[^/]+`)

// An Outage fails calls that would go upstream.
type Outage struct {
	Database   string
	Methods    []string      // as in Server.Calls; default: all
	Code       codes.Code    // default UNAVAILABLE, which Google's clients retry by themselves
	Times      int           // how many calls fail; default: all, until restored
	Message    string        // of the error
	RetryAfter time.Duration // is sent as RetryInfo
	// LoseReply lets each call take effect upstream before it fails.
	LoseReply bool
}

// Fail begins an outage, and returns the function that ends it.
func (s *Server) Fail(outage Outage) (restore func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.outages = append(s.outages, &outage)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.endOutage(&outage)
	}
}

// A Meddler sees each call that would go upstream, by its method's short name,
// and may delay it. It returns how the call fails, or nil; of the Outage, only
// what describes one failure counts.
type Meddler func(ctx context.Context, method string, request []byte) *Outage

// Meddle sets the server's Meddler. A server with no streams is thus a proxy with
// faults for any gRPC service whose calls take one request.
func (s *Server) Meddle(meddler Meddler) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.meddler = meddler
}

func (s *Server) endOutage(outage *Outage) {
	s.outages = slices.DeleteFunc(s.outages, func(o *Outage) bool { return o == outage })
}

// count notes a call, and returns the outage that it meets, if any.
func (s *Server) count(database, method string) *Outage {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.calls[database] == nil {
		s.calls[database] = map[string]int{}
	}
	s.calls[database][method]++
	for _, o := range s.outages {
		if o.Database == database && (len(o.Methods) == 0 || slices.Contains(o.Methods, method)) {
			o.Times--
			if o.Times == 0 {
				s.endOutage(o)
			}
			return o
		}
	}
	return nil
}

// handle serves every call. All of Spanner's methods take one request.
func (s *Server) handle(_ any, call grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(call)
	var request []byte
	if err := call.RecvMsg(&request); err != nil {
		return err
	}
	resource := resourceOf(method, request)
	database, name := databasePattern.FindString(resource), path.Base(method)
	s.mu.Lock()
	stream, role, meddler, reader := s.streams[database], s.roles[resource], s.meddler, s.reader
	s.mu.Unlock()

	if streaming := name == "ExecuteStreamingSql"; stream != nil && (streaming || name == "ExecuteSql") {
		query := &spannerpb.ExecuteSqlRequest{}
		if err := proto.Unmarshal(request, query); err != nil {
			return status.Error(codes.InvalidArgument, err.Error())
		}
		if function, ok := stream.findCall(query.GetSql()); ok {
			return stream.serve(call, streamRequest{query, function, role, streaming})
		}
		if stream.asksForMode(query) {
			return answerMode(call, streaming)
		}
	}

	if memberships, asked := s.membershipsFor(database, name, request); asked {
		return answerMemberships(call, memberships)
	}

	if stream != nil && reader != nil && name == "StreamingRead" {
		return answerRead(call, request, reader)
	}

	outage := s.count(database, name)
	if outage == nil && meddler != nil {
		outage = meddler(call.Context(), name, request)
	}
	if outage == nil && name == "Commit" && stream != nil && stream.Timeline.config.Mirrored {
		return s.mirror(call, method, request, stream.Timeline)
	}
	if outage == nil {
		return s.forward(call, method, request, func(reply []byte) error {
			s.noteRoles(name, request, reply)
			if name == "ListOperations" {
				reply = s.withStatements(database, reply)
			}
			return call.SendMsg(reply)
		})
	}
	if outage.LoseReply {
		_ = s.forward(call, method, request, func([]byte) error { return nil }) // the outcome is what gets lost
	}
	return refusal(
		call,
		cmp.Or(outage.Code, codes.Unavailable),
		cmp.Or(outage.Message, "simulated outage"),
		outage.RetryAfter,
	)
}

// resourceOf returns a request's first field, which in Spanner's APIs names the
// session, database or parent. A list of operations has that in its fourth.
func resourceOf(method string, request []byte) string {
	wanted := protowire.Number(1)
	if path.Base(method) == "ListOperations" {
		wanted = 4
	}
	for len(request) > 0 {
		number, kind, size := protowire.ConsumeField(request)
		if size < 0 {
			break
		}
		if number == wanted && kind == protowire.BytesType {
			name, _ := protowire.ConsumeString(request[protowire.SizeTag(number):])
			return name
		}
		request = request[size:]
	}
	return ""
}

func (s *Server) forward(call grpc.ServerStream, method string, request []byte, deliver func([]byte) error) error {
	incoming, _ := metadata.FromIncomingContext(call.Context())
	// The proxy reads replies, so compression is agreed on each hop.
	incoming.Delete("grpc-accept-encoding")
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(call.Context(), incoming))
	defer cancel()
	upstream, err := s.upstream.NewStream(
		ctx,
		&grpc.StreamDesc{ServerStreams: true},
		method,
		grpc.ForceCodecV2(rawCodec{}),
	)
	if err != nil {
		return err
	}
	// After io.EOF the status comes from RecvMsg.
	if err := upstream.SendMsg(request); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if header, err := upstream.Header(); err == nil {
		if err := call.SetHeader(header); err != nil {
			return err
		}
	}
	for {
		var reply []byte
		if err := upstream.RecvMsg(&reply); err != nil {
			call.SetTrailer(upstream.Trailer())
			if errors.Is(err, io.EOF) {
				return nil
			}
			return err
		}
		if err := deliver(reply); err != nil {
			return err
		}
	}
}

// noteRoles remembers the database role of new sessions, which the emulator drops.
func (s *Server) noteRoles(method string, request, reply []byte) {
	var role string
	var sessions []*spannerpb.Session
	switch method {
	case "CreateSession":
		in, out := &spannerpb.CreateSessionRequest{}, &spannerpb.Session{}
		if proto.Unmarshal(request, in) == nil && proto.Unmarshal(reply, out) == nil {
			role, sessions = in.GetSession().GetCreatorRole(), []*spannerpb.Session{out}
		}
	case "BatchCreateSessions":
		in, out := &spannerpb.BatchCreateSessionsRequest{}, &spannerpb.BatchCreateSessionsResponse{}
		if proto.Unmarshal(request, in) == nil && proto.Unmarshal(reply, out) == nil {
			role, sessions = in.GetSessionTemplate().GetCreatorRole(), out.GetSession()
		}
	}
	if role == "" {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, session := range sessions {
		s.roles[session.GetName()] = role
	}
}
