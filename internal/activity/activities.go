// Package activity does the I/O of Tideline's workflows.
package activity

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/connect"
	"github.com/tideline-cdc/tideline/internal/control/launcher"
	"github.com/tideline-cdc/tideline/internal/control/monitor"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	temporalsink "github.com/tideline-cdc/tideline/internal/sink/temporal"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
	"github.com/tideline-cdc/tideline/internal/telemetry"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// Options are those of the public package activities, which describes them.
type Options struct {
	TaskQueue         string
	Sinks             map[string]tideline.OpenSink
	ReadSlots         int
	MeterProvider     metric.MeterProvider
	Health            *http.ServeMux
	AddReadinessCheck func(check func(context.Context) error)
}

type activities struct {
	client    client.Client
	sinks     preflight.Sinks
	workflows launcher.Temporal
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
	a.workflows = launcher.Temporal{Client: c, Namespace: a.pollers.namespace}
	connector := &connect.Connector{Worker: a.pollers.identity, SinksOn: a.sinksOn, Logger: slog.Default()}
	a.engine = engine.New(engine.Config{
		Worker: a.pollers.identity, Launcher: a.workflows, OpenStore: spannerstore.Prepare, Connect: connector.Connect,
		NewReviewer: func() monitor.Reviewer { return drift.NewReviewer() },
		ReadSlots:   options.ReadSlots, Metrics: metrics, Logger: slog.Default(),
	})
	stop = func() {
		a.pollers.stop()
		a.engine.Close()
	}
	a.registerSteps(w)
	register(a, w, protocol.ApplyQueue, a.applyQueue)
	if options.Health != nil {
		options.Health.Handle("GET /health", a.engine.Monitor())
	}
	taskQueue := cmp.Or(options.TaskQueue, protocol.DefaultTaskQueue)
	if options.AddReadinessCheck != nil {
		options.AddReadinessCheck(a.readiness(taskQueue))
	}
	if err := errors.Join(
		telemetry.ObserveStatuses(options.MeterProvider, a.engine.Monitor().Statuses),
		a.pollers.start(taskQueue),
	); err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}

func (a *activities) sinksOn(taskQueue string) preflight.Sinks {
	sinks := a.sinks
	sinks.Temporal = temporalsink.Connection{Client: a.client, Namespace: a.pollers.namespace(), TaskQueue: taskQueue}
	return sinks
}

// register adds what every activity needs: heartbeats, so that a dead worker is
// noticed, and errors that are not retried where that cannot help.
func register[In, Out any](
	a *activities, w worker.ActivityRegistry, name string, fn func(context.Context, In) (Out, error),
) {
	w.RegisterActivityWithOptions(func(ctx context.Context, in In) (Out, error) {
		a.pollers.learn(activity.GetInfo(ctx))
		defer heartbeat(ctx)()
		out, err := fn(ctx, in)
		if _, ok := errors.AsType[*preflight.InvalidError](err); ok {
			err = temporal.NewNonRetryableApplicationError(err.Error(), protocol.ErrorInvalidPipeline, nil)
		} else if errors.Is(err, metadata.ErrSuperseded) {
			err = temporal.NewNonRetryableApplicationError(err.Error(), protocol.ErrorSuperseded, nil)
		} else if excuse, ok := errors.AsType[*protocol.Excuse](err); ok {
			// Benign keeps it out of the log, where the monitor has said it once.
			err = temporal.NewApplicationErrorWithOptions(excuse.Reason, protocol.ErrorExcused,
				temporal.ApplicationErrorOptions{
					NonRetryable: true, Details: []any{excuse}, Category: temporal.ApplicationErrorCategoryBenign,
				})
		}
		return out, err
	}, activity.RegisterOptions{Name: name})
}

// heartbeat sends none for an activity that is quick, as each is a billed action.
func heartbeat(ctx context.Context) (stop func()) {
	timeout := activity.GetInfo(ctx).HeartbeatTimeout
	beating, stop := context.WithCancel(ctx)
	go func() {
		for timeout > 0 && wait.Sleep(beating, timeout/3) == nil {
			activity.RecordHeartbeat(ctx)
		}
	}()
	return stop
}
