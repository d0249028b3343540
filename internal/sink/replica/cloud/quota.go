package cloud

import (
	"context"
	"errors"
	"strings"
	"time"

	"google.golang.org/api/option"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Mentions reports whether an error's text has any of the phrases, which are in
// lower case. Where one code has several meanings, only the text tells them apart.
func Mentions(err error, phrases ...string) bool {
	text := strings.ToLower(status.Convert(err).Message())
	for _, phrase := range phrases {
		if strings.Contains(text, phrase) {
			return true
		}
	}
	return false
}

// Oversized reports whether gRPC refused a message for its size, which has the
// same code as a quota.
func Oversized(err error) bool {
	return status.Code(err) == codes.ResourceExhausted && Mentions(err, "larger than max")
}

// retryDelay looks beneath each wrapper, since Spanner's drops a status's details.
func retryDelay(err error) time.Duration {
	for ; err != nil; err = errors.Unwrap(err) {
		for _, detail := range status.Convert(err).Details() {
			if info, ok := detail.(*errdetails.RetryInfo); ok {
				return max(info.GetRetryDelay().AsDuration(), 0)
			}
		}
	}
	return 0
}

type cancelKey struct{}

// UntilExhausted runs call, and ends it at the first RESOURCE_EXHAUSTED that a
// client with [WatchQuota] receives. Left alone, Google's clients retry that
// until the deadline, and the writer would see a timeout instead of a rate limit.
func UntilExhausted(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	err := call(context.WithValue(ctx, cancelKey{}, cancel))
	if cause := context.Cause(ctx); err != nil && status.Code(cause) == codes.ResourceExhausted {
		return cause
	}
	return err
}

// WatchQuota returns the client options that [UntilExhausted] needs.
func WatchQuota() []option.ClientOption {
	unary := func(
		ctx context.Context,
		method string,
		request, reply any,
		conn *grpc.ClientConn,
		invoke grpc.UnaryInvoker,
		options ...grpc.CallOption,
	) error {
		return notice(ctx, invoke(ctx, method, request, reply, conn, options...))
	}
	stream := func(
		ctx context.Context,
		desc *grpc.StreamDesc,
		conn *grpc.ClientConn,
		method string,
		open grpc.Streamer,
		options ...grpc.CallOption,
	) (grpc.ClientStream, error) {
		opened, err := open(ctx, desc, conn, method, options...)
		if err != nil {
			return nil, notice(ctx, err)
		}
		return watchedStream{opened, ctx}, nil
	}
	return []option.ClientOption{
		option.WithGRPCDialOption(grpc.WithChainUnaryInterceptor(unary)),
		option.WithGRPCDialOption(grpc.WithChainStreamInterceptor(stream)),
	}
}

type watchedStream struct {
	grpc.ClientStream
	ctx context.Context
}

func (s watchedStream) RecvMsg(message any) error {
	return notice(s.ctx, s.ClientStream.RecvMsg(message))
}

func notice(ctx context.Context, err error) error {
	if status.Code(err) == codes.ResourceExhausted {
		if cancel, ok := ctx.Value(cancelKey{}).(context.CancelCauseFunc); ok {
			cancel(err)
		}
	}
	return err
}
