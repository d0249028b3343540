package temporal

import (
	"context"
	"errors"
	"time"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// DialOption lets a sink on the connection do two things that Temporal's client
// has no way to: see each throttled attempt, which the client retries in
// silence, and choose a signal's request ID. It leaves all other calls alone.
func DialOption() grpc.DialOption { return grpc.WithChainUnaryInterceptor(intercept) }

// A call is one of the sink's calls of the client, whose attempts come one after another.
type call struct {
	pace *pace
	// requestID is empty unless the call is a signal.
	requestID string
	// throttled is true if its last attempt was.
	throttled bool
}

type callKey struct{}

func intercept(ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	c, ok := ctx.Value(callKey{}).(*call)
	if !ok {
		return invoke(ctx, method, request, reply, conn, options...)
	}
	if signal, ok := request.(*workflowservice.SignalWithStartWorkflowExecutionRequest); ok {
		signal.RequestId = c.requestID
	}
	// The client's retries keep the pace too. It does not retry this error.
	if c.throttled && c.pace.wait(ctx) != nil {
		return status.FromContextError(context.DeadlineExceeded).Err()
	}
	err := invoke(ctx, method, request, reply, conn, options...)
	c.throttled = isThrottle(serviceerror.FromStatus(status.Convert(err)))
	if c.throttled {
		c.pace.throttled(time.Now())
	}
	return err
}

// isThrottle is false for a workflow that is busy, which says nothing of the others.
func isThrottle(err error) bool {
	exhausted, ok := errors.AsType[*serviceerror.ResourceExhausted](err)
	return ok && exhausted.Cause != enums.RESOURCE_EXHAUSTED_CAUSE_BUSY_WORKFLOW
}
