// Package service is the whole of tideline-worker, for a program that adds sinks
// of its own. To run Tideline inside a Temporal worker that you already have,
// use the packages workflows and activities.
package service

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/version"
	"github.com/tideline-cdc/tideline/internal/worker"
)

const usage = `Usage: %s [flags]

Runs Tideline's workflows and activities until SIGINT or SIGTERM. It reaches
Temporal as any client does: TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE,
TEMPORAL_API_KEY, TEMPORAL_TLS_*, TEMPORAL_PROFILE. File sinks stay under
TIDELINE_FILE_ROOT. Secrets are read from TIDELINE_SECRET_*, or from the files
in TIDELINE_SECRETS_DIR.

`

// Options are what a program adds to tideline-worker.
type Options struct {
	// Sinks adds sinks of your own, by the name that sink.type selects.
	Sinks map[string]tideline.OpenSink
}

// Main reads tideline-worker's flags and environment, and runs a worker until
// SIGINT or SIGTERM. On an error it prints the cause and exits with status 1.
func Main(options Options) {
	if err := run(options); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", filepath.Base(os.Args[0]), err)
		os.Exit(1)
	}
}

func run(options Options) (err error) {
	config := worker.Config{Sinks: options.Sinks}
	flag.Usage = func() {
		fmt.Fprintf(flag.CommandLine.Output(), usage, filepath.Base(os.Args[0]))
		flag.PrintDefaults()
	}
	flag.StringVar(&config.TaskQueue, "task-queue", cmp.Or(os.Getenv("TIDELINE_TASK_QUEUE"), protocol.DefaultTaskQueue),
		"the task queue to poll (TIDELINE_TASK_QUEUE)")
	flag.StringVar(&config.MetricsAddress, "metrics-address", os.Getenv("TIDELINE_METRICS_ADDRESS"),
		"host:port for /metrics, /healthz and /readyz; off by default (TIDELINE_METRICS_ADDRESS)")
	endpoint := flag.String("spanner-endpoint", os.Getenv(spannerdb.EndpointVariable), spannerdb.EndpointUsage)
	slots := flag.String("read-slots", os.Getenv("TIDELINE_READ_SLOTS"),
		"the most partitions to read at once (TIDELINE_READ_SLOTS)")
	level := flag.String("log-level", cmp.Or(os.Getenv("TIDELINE_LOG_LEVEL"), "info"),
		"debug, info, warn or error (TIDELINE_LOG_LEVEL)")
	format := flag.String("log-format", cmp.Or(os.Getenv("TIDELINE_LOG_FORMAT"), "text"),
		"text or json (TIDELINE_LOG_FORMAT)")
	probeOnly := flag.Bool("probe", false, "exit 0 if the worker at the metrics address is ready")
	showVersion := flag.Bool("version", false, "print the version")
	flag.Parse()

	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; a pipeline is started with `tideline start`", flag.Arg(0))
	case *showVersion:
		fmt.Println("tideline-worker", version.String())
		return nil
	case *probeOnly:
		return worker.Probe(config.MetricsAddress)
	case *slots != "":
		config.ReadSlots, err = strconv.Atoi(*slots)
		if err != nil || config.ReadSlots < 1 {
			return fmt.Errorf("read slots: %q is not a positive number", *slots)
		}
	}
	if err := setUpLogging(*level, *format); err != nil {
		return err
	}
	if err := spannerdb.SetEndpoint(*endpoint); err != nil {
		return err
	}
	config.Temporal, err = worker.ClientOptions()
	if err != nil {
		return err
	}
	return runUntilSignal(config)
}

func runUntilSignal(config worker.Config) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	w, err := worker.Start(ctx, config)
	if err != nil {
		return err
	}
	defer w.Stop()
	select {
	case err := <-w.Failed():
		return err
	case <-ctx.Done():
		slog.Info("worker stopping; readers are recording their positions")
		return nil
	}
}

func setUpLogging(level, format string) error {
	var least slog.Level
	if err := least.UnmarshalText([]byte(level)); err != nil {
		return fmt.Errorf("log level: %w", err)
	}
	options := &slog.HandlerOptions{Level: least}
	switch format {
	case "text":
		slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, options)))
	case "json":
		slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stderr, options)))
	default:
		return errors.New("log format: want text or json")
	}
	return nil
}
