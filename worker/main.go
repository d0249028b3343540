// Command tideline-worker runs Tideline's workflows and activities.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strconv"
	"syscall"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/version"
)

const usage = `Usage: tideline-worker [flags]

Runs Tideline's workflows and activities until SIGINT or SIGTERM. It reaches
Temporal as any client does: TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE,
TEMPORAL_API_KEY, TEMPORAL_TLS_*, TEMPORAL_PROFILE. File sinks stay under
TIDELINE_FILE_ROOT, and secrets are read from TIDELINE_SECRET_*.

`

type settings struct {
	taskQueue      string
	metricsAddress string
	readSlots      int
}

func main() {
	if err := realMain(); err != nil {
		fmt.Fprintln(os.Stderr, "tideline-worker:", err)
		os.Exit(1)
	}
}

func realMain() error {
	var s settings
	flag.Usage = func() {
		fmt.Fprint(flag.CommandLine.Output(), usage)
		flag.PrintDefaults()
	}
	flag.StringVar(&s.taskQueue, "task-queue", cmp.Or(os.Getenv("TIDELINE_TASK_QUEUE"), protocol.DefaultTaskQueue), "the task queue to poll (TIDELINE_TASK_QUEUE)")
	flag.StringVar(&s.metricsAddress, "metrics-address", os.Getenv("TIDELINE_METRICS_ADDRESS"), "host:port for /metrics, /healthz and /readyz; off by default (TIDELINE_METRICS_ADDRESS)")
	slots := flag.String("read-slots", cmp.Or(os.Getenv("TIDELINE_READ_SLOTS"), "2000"), "partitions read at once (TIDELINE_READ_SLOTS)")
	level := flag.String("log-level", cmp.Or(os.Getenv("TIDELINE_LOG_LEVEL"), "info"), "debug, info, warn or error (TIDELINE_LOG_LEVEL)")
	format := flag.String("log-format", cmp.Or(os.Getenv("TIDELINE_LOG_FORMAT"), "text"), "text or json (TIDELINE_LOG_FORMAT)")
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
		return probe(s.metricsAddress)
	}
	var err error
	if s.readSlots, err = strconv.Atoi(*slots); err != nil || s.readSlots < 1 {
		return fmt.Errorf("read slots: %q is not a positive number", *slots)
	}
	if err := setUpLogging(*level, *format); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	return run(ctx, s)
}

func setUpLogging(level, format string) error {
	var least slog.Level
	if err := least.UnmarshalText([]byte(level)); err != nil {
		return fmt.Errorf("log level: %w", err)
	}
	switch options := (&slog.HandlerOptions{Level: least}); format {
	case "text":
		slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, options)))
	case "json":
		slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stderr, options)))
	default:
		return errors.New("log format: want text or json")
	}
	return nil
}
