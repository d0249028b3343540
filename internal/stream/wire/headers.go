package wire

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	"google.golang.org/grpc/metadata"
)

// The generated client adds the credentials, x-goog-api-client and
// x-goog-request-params. These are the headers that Google's hand-written client
// adds on top of them. headers_test.go compares the two clients.
const (
	databaseHeader  = "google-cloud-resource-prefix"
	requestIDHeader = "x-goog-spanner-request-id"
	leaderHeader    = "x-goog-spanner-route-to-leader"
)

var (
	processID = rand.Uint64()
	requests  atomic.Uint32
)

// withHeaders returns the context for one call.
func (c *Client) withHeaders(ctx context.Context) context.Context {
	// Google's support finds a call by this. Its parts are the format's version, and the
	// numbers of the process, the client, the channel, the request and the attempt.
	id := fmt.Sprintf("1.%016x.1.1.%d.1", processID, requests.Add(1))
	return metadata.AppendToOutgoingContext(ctx, databaseHeader, c.source.Database, requestIDHeader, id)
}

// toLeader sends a call to the leader's region, which is where a session is made.
func toLeader(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, leaderHeader, "true")
}
