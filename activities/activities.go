// Package activities does the I/O of Tideline's workflows.
package activities

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/connect"
	"github.com/tideline-cdc/tideline/internal/drift"
	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/monitor"
	"github.com/tideline-cdc/tideline/internal/preflight"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/session"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/supervisor"
	"github.com/tideline-cdc/tideline/internal/telemetry"
)

// Options configure a worker's activities. The zero value is ready to use.
type Options struct {
	// TaskQueue is the one that the worker polls; the default is "tideline". If it
	// is not, the right one is learned from the first activity that comes.
	TaskQueue string
	// Sinks adds sinks of your own, by the name that sink.type selects.
	Sinks map[string]tideline.OpenSink
	// ReadSlots is how many partitions this worker reads at once. With more
	// partitions than slots, they take turns. The default is 2,000 of those that
	// have a workflow each, and no limit for shards.
	ReadSlots int
	// MeterProvider receives the metrics; the default is OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
	// Health, if not nil, gets the route GET /health, which answers with the status
	// of each pipeline that this worker serves: 503 if one runs and is not healthy.
	Health *http.ServeMux
	// AddReadinessCheck, if not nil, is given a check for the worker's readiness probe.
	// It fails while the metadata tables of a running pipeline are of an earlier version.
	AddReadinessCheck func(check func(context.Context) error)
}

type activities struct {
	client    client.Client
	sinks     preflight.Sinks
	workflows supervisor.Workflows
	engine    *engine.Engine
	pollers   *pollers
}

// Register registers the activities on w, and starts further workers for those
// that have task queues of their own. Call stop once w has stopped; it lets
// readers record their positions, and closes the sinks.
func Register(c client.Client, w worker.ActivityRegistry, options Options) (stop func(), err error) {
	if options.MeterProvider == nil {
		options.MeterProvider = otel.GetMeterProvider()
	}
	metrics, err := telemetry.New(options.MeterProvider)
	if err != nil {
		return nil, fmt.Errorf("create metrics: %w", err)
	}
	a := &activities{
		client: c,
		sinks:  preflight.Sinks{FileRoot: cmp.Or(os.Getenv("TIDELINE_FILE_ROOT"), "."), Own: options.Sinks},
	}
	a.pollers = newPollers(a)
	a.workflows = supervisor.Workflows{Client: c, Namespace: a.pollers.namespace}
	connector := &connect.Connector{Worker: a.pollers.identity, SinksOn: a.sinksOn, Logger: slog.Default()}
	a.engine = engine.New(engine.Config{
		ReadSlots:   options.ReadSlots,
		NewReviewer: func() monitor.Reviewer { return new(drift.Reviewer) },
		Config: session.Config{
			Worker: a.pollers.identity, Workflows: a.workflows, OpenStore: metadata.Prepare, Connect: connector.Connect,
			Metrics: metrics, Logger: slog.Default(),
		},
	})
	stop = func() {
		a.pollers.stop()
		a.engine.Close()
	}
	a.registerSteps(w)
	register(a, w, protocol.ApplyQueue, a.applyQueue)
	if options.Health != nil {
		options.Health.Handle("GET /health", a.engine.Health())
	}
	taskQueue := cmp.Or(options.TaskQueue, protocol.DefaultTaskQueue)
	if options.AddReadinessCheck != nil {
		options.AddReadinessCheck(a.readiness(taskQueue))
	}
	if err := errors.Join(
		telemetry.ObserveStatuses(options.MeterProvider, a.engine.Statuses),
		a.pollers.start(taskQueue),
	); err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}

func (a *activities) sinksOn(taskQueue string) preflight.Sinks {
	sinks := a.sinks
	sinks.Temporal = sink.Temporal{Client: a.client, Namespace: a.pollers.namespace(), TaskQueue: taskQueue}
	return sinks
}

// register adds what every activity needs: heartbeats, so that a dead worker is
// noticed, and errors that are not retried where that cannot help.
func register[In, Out any](a *activities, w worker.ActivityRegistry, name string, fn func(context.Context, In) (Out, error)) {
	w.RegisterActivityWithOptions(func(ctx context.Context, in In) (Out, error) {
		a.pollers.learn(activity.GetInfo(ctx))
		ctx, stop := heartbeat(ctx)
		defer stop()
		out, err := fn(ctx, in)
		if _, ok := errors.AsType[*preflight.InvalidError](err); ok {
			err = temporal.NewNonRetryableApplicationError(err.Error(), protocol.ErrorInvalidPipeline, nil)
		} else if errors.Is(err, metadata.ErrSuperseded) {
			err = temporal.NewNonRetryableApplicationError(err.Error(), protocol.ErrorSuperseded, nil)
		}
		return out, err
	}, activity.RegisterOptions{Name: name})
}

type positionKey struct{}

// setPosition has the activity's heartbeats carry a position.
func setPosition(ctx context.Context, position func() time.Time) {
	if holder, ok := ctx.Value(positionKey{}).(*atomic.Pointer[func() time.Time]); ok {
		holder.Store(&position)
	}
}

// heartbeat sends none for an activity that is quick, as each is a billed action.
func heartbeat(ctx context.Context) (_ context.Context, stop func()) {
	timeout := activity.GetInfo(ctx).HeartbeatTimeout
	if timeout == 0 {
		return ctx, func() {}
	}
	var position atomic.Pointer[func() time.Time]
	beating, stop := context.WithCancel(ctx)
	go func() {
		ticker := time.NewTicker(timeout / 3)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				if read := position.Load(); read != nil {
					activity.RecordHeartbeat(ctx, (*read)())
				} else {
					activity.RecordHeartbeat(ctx)
				}
			case <-beating.Done():
				return
			}
		}
	}()
	return context.WithValue(ctx, positionKey{}, &position), stop
}
