package wire

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/stream"
)

// These are UNAVAILABLE because the cure for each is another query.
var (
	errSilent   = status.Error(codes.Unavailable, "the query sent nothing, not even heartbeats")
	errCutShort = status.Error(codes.Unavailable, "the query ended inside a value")
	errSession  = status.Error(codes.Unavailable, "the session expired")
	errTooWide  = status.Error(codes.Unavailable, "the query's end was too far from its start")
)

// Diagnose implements [stream.Source].
func (*Client) Diagnose(err error) stream.Diagnosis {
	d := stream.Diagnosis{Says: status.Convert(err).Message(), RetryDelay: retryDelay(err)}
	switch code := status.Code(err); {
	case errors.Is(err, errSilent):
		d.Cause = stream.Silent
	case isExpired(err):
		d.Cause = stream.Expired
	case code == codes.OutOfRange:
		d.Cause = stream.OutOfRange
	case code == codes.PermissionDenied, code == codes.Unauthenticated:
		d.Cause = stream.Denied
	case slices.Contains([]codes.Code{
		codes.NotFound, codes.InvalidArgument, codes.FailedPrecondition, codes.Unimplemented,
	}, code):
		d.Cause = stream.Refused
	}
	return d
}

// isExpired reports whether the stream no longer has the changes that a query
// asked for. OUT_OF_RANGE has other causes too, such as a start in the future or
// outside the partition's life, and only the text tells them apart.
func isExpired(err error) bool {
	s := status.Convert(err)
	return s.Code() == codes.OutOfRange &&
		(strings.Contains(s.Message(), "too far in the past") || strings.Contains(s.Message(), "no longer valid"))
}

// retryDelay returns how long Spanner asks a client to wait after err, or zero.
func retryDelay(err error) time.Duration {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			return max(info.GetRetryDelay().AsDuration(), 0)
		}
	}
	return 0
}

// aboutSession reports whether a NOT_FOUND means the session, and not the database or the stream.
func aboutSession(err error) bool {
	s := status.Convert(err)
	for _, detail := range s.Details() {
		if info, ok := detail.(*errdetails.ResourceInfo); ok {
			return strings.HasSuffix(info.GetResourceType(), ".Session")
		}
	}
	return sessionWord.MatchString(s.Message())
}

// sessionWord does not match in the name of a stream's function, or in a path.
var sessionWord = regexp.MustCompile(`(?i)(^|\s)session\b|/sessions/`)

func refusesArgument(err error) bool {
	code := status.Code(err)
	return code == codes.InvalidArgument || code == codes.OutOfRange && !isExpired(err)
}
