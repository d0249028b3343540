// Package worker runs Tideline's workflows and activities on one task queue,
// with the endpoint for metrics and probes.
package worker

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/contrib/opentelemetry"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/activities"
	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/version"
	"github.com/tideline-cdc/tideline/workflows"
)

// Config describes a worker. It logs to slog's default logger.
type Config struct {
	Temporal  client.Options
	TaskQueue string
	// MetricsAddress is host:port, or empty for no endpoint.
	MetricsAddress string
	// ReadSlots is 0 unless the user chose a number.
	ReadSlots int
	Sinks     map[string]tideline.OpenSink
}

// A Worker polls until Stop.
type Worker struct {
	failed chan error
	stops  []func()
}

// Start connects to Temporal and begins to poll. The worker stops being ready
// when ctx ends, but works on until Stop.
func Start(ctx context.Context, config Config) (*Worker, error) {
	keepHeadroom()
	worker.SetBinaryChecksum(version.String()) // or the SDK hashes the whole program at each start
	w := &Worker{failed: make(chan error, 1)}
	if err := w.start(ctx, config); err != nil {
		w.Stop()
		return nil, err
	}
	slog.Info("worker started", "version", version.String(), "taskQueue", config.TaskQueue)
	return w, nil
}

func (w *Worker) start(ctx context.Context, config Config) (err error) {
	options := config.Temporal
	options.Logger = log.NewStructuredLogger(slog.Default())
	// Payloads hold no rows, and are too small to be worth a tenth of the CPU.
	options.ConnectionOptions.GrpcCompression = &client.GrpcCompressionNone{}
	own := activities.Options{TaskQueue: config.TaskQueue, ReadSlots: config.ReadSlots, Sinks: config.Sinks}
	var endpoint *metricsEndpoint
	var checkMetadata func(context.Context) error
	if config.MetricsAddress != "" {
		endpoint, err = newMetricsEndpoint()
		if err != nil {
			return err
		}
		own.MeterProvider, own.Health = endpoint.Provider, http.NewServeMux()
		own.AddReadinessCheck = func(check func(context.Context) error) { checkMetadata = check }
		options.MetricsHandler = opentelemetry.NewMetricsHandler(opentelemetry.MetricsHandlerOptions{
			Meter: endpoint.Provider.Meter("temporal"), UseMonotonicCounters: true,
			OnError: func(err error) { slog.Warn("cannot record a metric", "error", err) },
		})
	}
	c, err := connect(ctx, options)
	if err != nil {
		return err
	}
	w.stops = append(w.stops, c.Close)
	if err := w.poll(c, own); err != nil || endpoint == nil {
		return err
	}
	own.Health.Handle("/", endpoint.Handler(readiness(ctx, c, options.Namespace, checkMetadata)))
	return w.serve(config.MetricsAddress, own.Health)
}

func (w *Worker) poll(c client.Client, own activities.Options) error {
	poller := worker.New(c, own.TaskQueue, worker.Options{
		// Few, since each open poll of a worker that freezes swallows a task
		// until that times out.
		MaxConcurrentWorkflowTaskPollers: 4,
		MaxConcurrentActivityTaskPollers: 2,
		// A dead worker's workflows each wait this long before another takes them.
		StickyScheduleToStartTimeout: time.Second,
		WorkerStopTimeout:            lane.DrainTimeout,
		// The default of one second is tripped by a host that is merely busy.
		DeadlockDetectionTimeout: 5 * time.Second,
		OnFatalError:             func(err error) { w.failed <- err },
	})
	workflows.Register(poller)
	stopActivities, err := activities.Register(c, poller, own)
	if err != nil {
		return err
	}
	w.stops = append(w.stops, stopActivities)
	if err := poller.Start(); err != nil {
		return fmt.Errorf("start the worker: %w", err)
	}
	w.stops = append(w.stops, poller.Stop)
	return nil
}

// Failed receives the error that keeps the worker from ever polling again.
func (w *Worker) Failed() <-chan error { return w.failed }

// Stop lets readers record their positions, and closes the sinks.
func (w *Worker) Stop() {
	for _, stop := range slices.Backward(w.stops) {
		stop()
	}
}
