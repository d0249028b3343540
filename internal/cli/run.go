package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"github.com/gofrs/flock"
	"github.com/spf13/cobra"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/local"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
	"github.com/tideline-cdc/tideline/internal/worker"
)

const runHelp = `Run a worker and the pipeline in this process, until the file's end or Ctrl-C.
Running it again goes on from the stored position.

With no Temporal address set, it starts a local Temporal server, which keeps its
state under --state. With --emulator it also starts Google's Spanner emulator, and
creates the file's source database there, from a dump of your schema. It says what
it leaves out because the emulator lacks it. The emulator keeps nothing, so such a
run has a Temporal server of its own and always begins afresh.`

const runExample = `  tideline run orders.yaml
  tideline run orders.yaml --emulator schema.sql`

// A foreground is one `tideline run`.
type foreground struct {
	*app
	settings tideline.Pipeline
	// The flags.
	name, schema, dialect, descriptors, state, metricsAddress string

	endpoints endpoints
	// abort ends the run with a cause.
	abort context.CancelCauseFunc
	// cleanups run last first.
	cleanups []func()
}

// endpoints are those of the servers that a run has started.
type endpoints struct {
	Temporal string `json:"temporal,omitempty"`
	UI       string `json:"ui,omitempty"`
	Emulator string `json:"emulator,omitempty"`
	SQL      string `json:"sql,omitempty"`
}

func (a *app) runCommand() *cobra.Command {
	f := &foreground{app: a}
	command := &cobra.Command{
		Use: "run FILE", Short: "Run a worker and a pipeline in the foreground", Args: arguments(1, 1),
		Long: runHelp, Example: runExample,
		RunE: func(command *cobra.Command, args []string) (err error) {
			forEmulator := []string{"emulator", "dialect", "proto-descriptors"}
			if f.schema == "" && slices.ContainsFunc(forEmulator, command.Flags().Changed) {
				return failf(exitBadInput, "give the emulator a file of DDL: --emulator schema.sql")
			}
			f.settings, err = a.readPipeline(args[0], f.name)
			if err != nil {
				return err
			}
			return f.run(command.Context())
		},
	}
	flags := command.Flags()
	flags.StringVar(&f.name, "name", "", nameUsage)
	flags.StringVar(&f.schema, "emulator", "", "start the Spanner emulator, with the DDL in this `file`")
	flags.StringVar(&f.dialect, "dialect", "googlesql", "of the emulator's database: googlesql or postgresql")
	flags.StringVar(&f.descriptors, "proto-descriptors", "", "the `file` of descriptors for the DDL's proto bundle")
	flags.StringVar(&f.state, "state", ".tideline",
		"the `directory` for the local Temporal server's state and the worker's log")
	flags.StringVar(&f.metricsAddress, "metrics-address", os.Getenv("TIDELINE_METRICS_ADDRESS"),
		"host:port for the worker's metrics and probes (TIDELINE_METRICS_ADDRESS)")
	return command
}

func (f *foreground) run(interrupted context.Context) error {
	ctx, abort := context.WithCancelCause(interrupted)
	f.abort = abort
	defer func() {
		abort(nil)
		for _, cleanup := range slices.Backward(f.cleanups) {
			cleanup()
		}
	}()
	err := f.prepare(ctx)
	if err == nil {
		err = f.drive(ctx)
		if err != nil && interrupted.Err() != nil {
			return f.stopBeforeExit(context.WithoutCancel(ctx))
		}
	}
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (f *foreground) atEnd(cleanup func()) { f.cleanups = append(f.cleanups, cleanup) }

// prepare starts all but the pipeline.
func (f *foreground) prepare(ctx context.Context) error {
	if f.schema != "" {
		if err := f.startEmulator(ctx); err != nil {
			return err
		}
	}
	options, err := f.findTemporal(ctx)
	if err != nil {
		return err
	}
	if err := f.directLog(); err != nil {
		return err
	}
	w, err := worker.Start(ctx,
		worker.Config{Temporal: options, TaskQueue: f.taskQueue, MetricsAddress: f.metricsAddress})
	if err != nil {
		return err
	}
	f.atEnd(w.Stop)
	go func() {
		select {
		case err := <-w.Failed():
			f.abort(fmt.Errorf("the worker has failed: %w", err))
		case <-ctx.Done():
		}
	}()
	options.Logger = log.NewStructuredLogger(slog.New(slog.DiscardHandler))
	f.namespace = cmp.Or(options.Namespace, client.DefaultNamespace)
	f.client, err = client.DialContext(ctx, options)
	return err
}

// findTemporal returns the way to the user's server, or starts a local one.
func (f *foreground) findTemporal(ctx context.Context) (client.Options, error) {
	server := local.TemporalOptions{UI: true}
	// On a real task queue, a worker that sees only the emulator would take other pipelines' work.
	if f.schema == "" {
		options, err := worker.ClientOptions()
		if err != nil {
			return options, failf(exitBadInput, "%w", err)
		} else if options.HostPort != "" {
			return options, nil
		}
		server.DBFile, err = f.claimState("temporal.db")
		if err != nil {
			return options, err
		}
	}
	temporal, err := local.StartTemporal(ctx, server)
	if err != nil {
		return client.Options{}, err
	}
	f.keep(ctx, "the local Temporal server", temporal.Server)
	f.endpoints.Temporal = temporal.Addr
	f.endpoints.UI = temporal.UIURL + "/namespaces/" + client.DefaultNamespace + "/workflows/" + f.settings.Name
	return client.Options{HostPort: temporal.Addr}, nil
}

// keep ties a server and the run together: each ends with the other.
func (f *foreground) keep(ctx context.Context, what string, server *local.Server) {
	f.atEnd(server.Stop)
	process := server.Process()
	go func() {
		select {
		case <-process.Done():
			f.abort(fmt.Errorf("%s has exited (%s); the end of its log:\n%s", what, process.State(), process.LogTail()))
		case <-ctx.Done():
		}
	}()
}

func (f *foreground) statePath(file string) (string, error) {
	dir := filepath.Join(f.state, f.settings.Name)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", failf(exitBadInput, "%w; choose another directory with --state", err)
	}
	return filepath.Join(dir, file), nil
}

// claimState returns the path of a file that no other run is using.
func (f *foreground) claimState(file string) (string, error) {
	path, err := f.statePath(file)
	if err != nil {
		return "", err
	}
	lock := flock.New(path + ".lock")
	if locked, err := lock.TryLock(); err != nil {
		return "", err
	} else if !locked {
		return "", fmt.Errorf("another `tideline run` is running %s, with its state in %s",
			f.settings.Name, filepath.Dir(path))
	}
	f.atEnd(func() { _ = lock.Close() })
	return path, nil
}

// directLog keeps the worker's log off a terminal, where the status is redrawn.
func (f *foreground) directLog() error {
	var out io.Writer = f.stderr
	if canRedraw(f.stderr) {
		path, err := f.statePath("worker.log")
		if err != nil {
			return err
		}
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
		if err != nil {
			return err
		}
		f.atEnd(func() { _ = file.Close() })
		f.notef("The worker's warnings go to %s.", path)
		out = file
	}
	slog.SetDefault(slog.New(slog.NewTextHandler(out, &slog.HandlerOptions{Level: slog.LevelWarn})))
	return nil
}

// drive starts the pipeline, and follows it to its end.
func (f *foreground) drive(ctx context.Context) error {
	name := f.settings.Name
	if d, err := f.describe(ctx, name); err != nil {
		return err
	} else if d.open() {
		if err := (&applier{app: f.app, settings: f.settings}).run(ctx); err != nil {
			return err
		}
	} else if err := f.start(ctx, f.settings, false); err != nil {
		return err
	}
	if err := f.announce(); err != nil {
		return err
	}
	for told := ""; ; {
		err := f.follow(ctx, name)
		if err == nil || ctx.Err() != nil {
			return err
		}
		// An outage that hides the status is no reason to end the worker.
		if d, unknown := f.describe(ctx, name); unknown == nil && !d.open() {
			return err
		} else if err.Error() != told {
			told = err.Error()
			f.notef("Trying again: %s", told)
		}
		if err := wait.Sleep(ctx, watchInterval); err != nil {
			return err
		}
	}
}

func (f *foreground) announce() error {
	e := f.endpoints
	if e.Temporal == "" {
		return nil
	}
	variables := "TEMPORAL_ADDRESS=" + e.Temporal
	if e.Emulator != "" {
		variables += " SPANNER_EMULATOR_HOST=" + e.Emulator
	}
	text := fmt.Sprintf("\nThe Temporal UI is at\n  %s\nFor `tideline status` and the other commands, "+
		"in another terminal:\n  export %s\n", e.UI, variables)
	if e.Emulator != "" {
		text += fmt.Sprintf(
			"Write to the emulator with any Spanner client, or send it SQL:\n  curl %s -d \"INSERT INTO ...\"\n", e.SQL)
	}
	return f.print(e, text+"Ctrl-C stops everything.")
}

// cancel returns once the detector has closed, for whatever reason.
func (f *foreground) cancel(ctx context.Context) error {
	d, err := f.describe(ctx, f.settings.Name)
	if err != nil || !d.open() {
		return err
	}
	return f.halt(ctx, d, false)
}

// stopBeforeExit stops the pipeline while its worker still runs, so that it does not look stuck.
func (f *foreground) stopBeforeExit(ctx context.Context) error {
	f.notef("Stopping; a second Ctrl-C ends it at once.")
	if err := f.cancel(ctx); err != nil {
		f.notef("%v", err) // the exit code will be that of an interruption
		return errors.New("not stopped")
	}
	if f.schema != "" {
		return f.confirm(f.settings.Name, protocol.Stopped, "Stopped %s, and the emulator with its data.")
	}
	return f.confirm(f.settings.Name, protocol.Stopped, "Stopped %s. Run it again to go on from its position.")
}
