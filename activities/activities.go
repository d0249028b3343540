// Package activities does the I/O of Tideline's workflows, with every built-in sink and a worker's
// probes. Package embedded links only the sinks that a program names.
package activities

import (
	"context"
	"net/http"

	"go.opentelemetry.io/otel/metric"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"
	"google.golang.org/grpc"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/activity"
	"github.com/tideline-cdc/tideline/internal/sink/temporal"
	_ "github.com/tideline-cdc/tideline/sinks"
)

// Options configure a worker's activities. The zero value is ready to use.
type Options struct {
	// TaskQueue is the one that the worker polls; the default is "tideline". If it
	// is not, the right one is learned from the first activity that comes.
	TaskQueue string
	// Sinks adds sinks of your own, by the name that sink.type selects.
	Sinks map[string]tideline.OpenSink
	// ReadSlots is how many partitions this worker reads at once. With more
	// partitions than slots, they take turns. The default is no limit.
	ReadSlots int
	// MeterProvider receives the metrics; the default is OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
	// Health, if not nil, gets the route GET /health, which answers with the status
	// of each pipeline that this worker serves: 503 if one runs and is not healthy.
	Health *http.ServeMux
	// AddReadinessCheck, if not nil, is given a check for the worker's readiness probe.
	// It fails while the worker cannot read a running pipeline's metadata, or that is of an earlier version.
	AddReadinessCheck func(check func(context.Context) error)
}

// Register registers the activities on w, and starts further workers for those
// that have task queues of their own. Call stop once w has stopped; it lets
// readers record their positions, and closes the sinks.
func Register(c client.Client, w worker.ActivityRegistry, options Options) (stop func(), err error) {
	return activity.Register(c, w, activity.Options(options))
}

// DialOption belongs in the ConnectionOptions.DialOptions of the client that
// [Register] is given. With it the temporal sink slows down as soon as Temporal
// throttles it, and a run takes each signal once. It affects no other call.
func DialOption() grpc.DialOption { return temporal.DialOption() }
