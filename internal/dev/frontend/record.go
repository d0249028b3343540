package frontend

import (
	"net/http"
	"path"
	"slices"
	"sync"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// A Request is the record of one call.
type Request struct {
	At time.Time
	// Connection is the client's address.
	Connection string
	// Principal is empty if the call had no valid token.
	Principal string
	// Method is like "Commit" or "ListOperations".
	Method string
	// Database is empty for a call about an instance, such as CreateDatabase.
	Database string
	Header   metadata.MD
	// Message is nil if the call was refused for its content type.
	Message proto.Message
	// Open is true until the call has ended, with Err.
	Open bool
	Err  error
}

// Priority returns the priority that the request names. Spanner takes none for high.
func (r Request) Priority() spannerpb.RequestOptions_Priority {
	message, ok := r.Message.(interface {
		GetRequestOptions() *spannerpb.RequestOptions
	})
	if ok {
		return message.GetRequestOptions().GetPriority()
	}
	return spannerpb.RequestOptions_PRIORITY_UNSPECIFIED
}

// Requests returns the calls so far, oldest first, refused ones too. With methods, it returns only theirs.
func (s *Server) Requests(methods ...string) (requests []Request) {
	s.record.mu.Lock()
	defer s.record.mu.Unlock()
	for _, r := range s.record.requests {
		if len(methods) == 0 || slices.Contains(methods, r.Method) {
			requests = append(requests, *r)
		}
	}
	return requests
}

type record struct {
	mu       sync.Mutex
	requests []*Request
}

func (r *record) add(request *Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	request.At = time.Now()
	r.requests = append(r.requests, request)
}

func (r *record) begin(c *call) (end func(error)) {
	request := &Request{
		Principal: c.principal, Method: c.method, Database: c.database,
		Header: c.header, Message: c.request, Open: true,
	}
	if client, ok := peer.FromContext(c.Context()); ok {
		request.Connection = client.Addr.String()
	}
	r.add(request)
	return func(err error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		request.Open, request.Err = false, err
	}
}

// refuse records a call that got no further than its content type.
func (r *record) refuse(call *http.Request) {
	contentType := call.Header.Get("Content-Type")
	r.add(&Request{
		Connection: call.RemoteAddr, Method: path.Base(call.URL.Path),
		Header: metadata.Pairs("content-type", contentType),
		Err:    status.Errorf(codes.Unimplemented, "404 for the content type %s", contentType),
	})
}
