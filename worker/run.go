package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/contrib/envconfig"
	"go.temporal.io/sdk/contrib/opentelemetry"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline/activities"
	"github.com/tideline-cdc/tideline/internal/reader"
	"github.com/tideline-cdc/tideline/internal/telemetry"
	"github.com/tideline-cdc/tideline/internal/version"
	"github.com/tideline-cdc/tideline/workflows"
)

// connectPatience is how long the worker waits for a Temporal server that is
// starting at the same time.
const connectPatience = 10 * time.Second

func run(ctx context.Context, s settings) error {
	options, err := envconfig.LoadDefaultClientOptions()
	if err != nil {
		return fmt.Errorf("read Temporal's client settings: %w", err)
	}
	options.Logger = log.NewStructuredLogger(slog.Default())
	// Payloads hold no rows, and are too small to be worth a tenth of the CPU.
	options.ConnectionOptions.GrpcCompression = &client.GrpcCompressionNone{}
	own := activities.Options{TaskQueue: s.taskQueue, ReadSlots: s.readSlots}
	var endpoint *telemetry.Endpoint
	if s.metricsAddress != "" {
		if endpoint, err = telemetry.NewEndpoint(); err != nil {
			return err
		}
		own.MeterProvider = endpoint.Provider
		options.MetricsHandler = opentelemetry.NewMetricsHandler(opentelemetry.MetricsHandlerOptions{
			Meter: endpoint.Provider.Meter("temporal"), UseMonotonicCounters: true,
			OnError: func(err error) { slog.Warn("cannot record a metric", "error", err) },
		})
	}
	c, err := connect(ctx, options)
	if err != nil {
		return err
	}
	defer c.Close()

	fatal := make(chan error, 1)
	w := worker.New(c, s.taskQueue, worker.Options{
		// Few, since each open poll of a worker that freezes swallows a task
		// until that times out.
		MaxConcurrentWorkflowTaskPollers: 4,
		MaxConcurrentActivityTaskPollers: 2,
		WorkerStopTimeout:                reader.DrainTimeout,
		// The default of one second is tripped by a host that is merely busy.
		DeadlockDetectionTimeout: 5 * time.Second,
		OnFatalError:             func(err error) { fatal <- err },
	})
	workflows.Register(w)
	stopActivities, err := activities.Register(c, w, own)
	if err != nil {
		return err
	}
	defer stopActivities()
	if err := w.Start(); err != nil {
		return fmt.Errorf("start the worker: %w", err)
	}
	defer w.Stop()
	if endpoint != nil {
		closeServer, err := serve(ctx, s.metricsAddress, endpoint, c)
		if err != nil {
			return err
		}
		defer closeServer()
	}
	slog.Info("worker started", "version", version.String(), "taskQueue", s.taskQueue)
	select {
	case err := <-fatal:
		return err
	case <-ctx.Done():
		slog.Info("worker stopping; readers are recording their positions")
		return nil
	}
}

func connect(ctx context.Context, options client.Options) (client.Client, error) {
	for deadline := time.Now().Add(connectPatience); ; time.Sleep(time.Second) {
		c, err := client.DialContext(ctx, options)
		if err == nil {
			return c, nil
		}
		if ctx.Err() != nil || time.Now().After(deadline) {
			return nil, fmt.Errorf("cannot reach Temporal at %s; set TEMPORAL_ADDRESS, or run `temporal server start-dev`: %w",
				cmp.Or(options.HostPort, client.DefaultHostPort), err)
		}
	}
}
