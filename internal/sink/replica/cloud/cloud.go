// Package cloud holds what the sinks on Google's gRPC services share: resource
// names, emulators, and the meaning of status codes.
package cloud

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// The starts of resource names. Old projects have a domain in front: example.com:name.
const (
	ProjectPattern  = `projects/[a-z0-9][a-z0-9.:-]{0,99}`
	InstancePattern = ProjectPattern + `/instances/[a-z][a-z0-9-]{0,63}`
)

// ParseName returns the IDs in a setting that must look like pattern, such as
// "projects/P/topics/T".
func ParseName(setting, name, pattern string) ([]string, error) {
	got, want := strings.Split(name, "/"), strings.Split(pattern, "/")
	var ids []string
	for i := 0; len(got) == len(want) && i < len(want) && got[i] == want[i] && got[i+1] != ""; i += 2 {
		ids = append(ids, got[i+1])
	}
	if 2*len(ids) != len(want) {
		return nil, sink.NeedsOperator(nil, "sink.%s is %q; it must have the form %s", setting, name, pattern)
	}
	return ids, nil
}

// Emulator points a client at the emulator that the variable names, if it is set.
func Emulator(variable string) []option.ClientOption {
	host := os.Getenv(variable)
	if host == "" {
		return nil
	}
	return []option.ClientOption{
		option.WithEndpoint("passthrough:///" + host),
		option.WithoutAuthentication(),
		option.WithTelemetryDisabled(),
		option.WithGRPCDialOption(grpc.WithTransportCredentials(insecure.NewCredentials())),
	}
}

// KeepAlive makes a client notice a connection that the network dropped in
// silence. The interval is that of Google's Spanner client.
func KeepAlive() option.ClientOption {
	return option.WithGRPCDialOption(grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 2 * time.Minute}))
}

// A Resource is a destination, as errors name it.
type Resource struct {
	// Kind is such as "Pub/Sub topic".
	Kind, Name string
	// Role is the IAM role that a writer needs.
	Role string
}

// NoClient explains a failure to make a client, which dials only later.
func (r Resource) NoClient(err error) error {
	return sink.NeedsOperator(err, "cannot make a client for %s %q; give the worker Application Default Credentials",
		r.Kind, r.Name)
}

// Classify gives an error from the service a class and a hint, unless it has them.
func (r Resource) Classify(err error) error {
	if _, classed := errors.AsType[*tideline.SinkError](err); classed || err == nil {
		return err
	}
	switch code := status.Code(err); code {
	case codes.PermissionDenied:
		return sink.NeedsOperator(err, "the worker may not use %s %q; grant it %s", r.Kind, r.Name, r.Role)
	case codes.Unauthenticated:
		return sink.NeedsOperator(err, "the worker's credentials were refused for %s %q; renew them", r.Kind, r.Name)
	case codes.NotFound:
		return sink.NeedsOperator(err, "%s %q, or a part of it, does not exist; create it", r.Kind, r.Name)
	case codes.FailedPrecondition, codes.Unimplemented:
		return sink.NeedsOperator(err, "%s %q is not set up to take this request (%s); "+
			"check that it is ready, and that its encryption key is enabled", r.Kind, r.Name, code)
	case codes.InvalidArgument, codes.OutOfRange:
		return sink.BadChange(err, "%s %q refuses the change (%s)", r.Kind, r.Name, code)
	case codes.ResourceExhausted:
		if Oversized(err) {
			return sink.BadChange(err, "the change is too large for one request to %s %q", r.Kind, r.Name)
		}
		return &tideline.SinkError{
			Class: tideline.Transient, SlowDown: true, RetryAfter: retryDelay(err), Err: err,
			Hint: fmt.Sprintf("%s %q is limiting its rate; delivery goes on more slowly, "+
				"until you raise its quota or capacity", r.Kind, r.Name),
		}
	// An error with no status, such as a timeout of the client's own, is Unknown.
	case codes.Unavailable, codes.DeadlineExceeded, codes.Aborted, codes.Canceled, codes.Internal, codes.Unknown:
		return &tideline.SinkError{
			Class: tideline.Transient, RetryAfter: retryDelay(err), Err: err,
			Hint: fmt.Sprintf("%s %q is unreachable or busy; delivery resumes by itself", r.Kind, r.Name),
		}
	default:
		return sink.NeedsOperator(err,
			"%s %q fails with %s, which does not pass by itself; `tideline status` shows its error",
			r.Kind, r.Name, code)
	}
}

// ClassifyCheck is [Resource.Classify] for a request that carries no change.
func (r Resource) ClassifyCheck(err error) error {
	err = r.Classify(err)
	if sink.IsBadChange(err) {
		return sink.NeedsOperator(sink.Classify(err).Err,
			"%s %q refuses a request without changes; check its name and the table names", r.Kind, r.Name)
	}
	return err
}
