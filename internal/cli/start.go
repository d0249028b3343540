package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const nameUsage = "the pipeline's name (default: the name in the file, or else the file's base name)"

// readPipeline reads a pipeline file, or standard input for "-", and settles its name.
func (a *app) readPipeline(path, name string) (settings tideline.Pipeline, err error) {
	file, base := a.stdin, ""
	if path != "-" {
		file, err = os.Open(path)
		if err != nil {
			return settings, failf(exitBadInput, "%w; `tideline init` writes a pipeline file", err)
		}
		defer file.Close()
		base = strings.TrimSuffix(filepath.Base(path), filepath.Ext(path))
	}
	data, err := io.ReadAll(io.LimitReader(file, pipelinefile.MaxBytes+1))
	if err != nil {
		return settings, failf(exitBadInput, "%w", err)
	}
	settings, err = pipelinefile.Expand(data, os.LookupEnv)
	if err != nil {
		return settings, failf(exitBadInput, "%s is not a valid pipeline:\n%w", file.Name(), err)
	}
	settings.Name = cmp.Or(name, settings.Name, base)
	if err := pipelinefile.ValidateName(settings.Name); err != nil {
		return settings, failf(exitBadInput, "%q: %w; choose one with --name", settings.Name, err)
	}
	return settings, nil
}

func (a *app) startCommand() *cobra.Command {
	var name string
	var follow bool
	command := &cobra.Command{
		Use: "start FILE", Short: "Start a pipeline, or go on from where it stopped", Args: arguments(1, 1),
		Long: "Start a pipeline, and wait until a worker has checked and begun it. A name that has\n" +
			"run before goes on from its stored position, with the file's settings.",
		RunE: func(command *cobra.Command, args []string) error {
			settings, err := a.readPipeline(args[0], name)
			if err != nil {
				return err
			}
			return a.start(command.Context(), settings, follow)
		},
	}
	command.Flags().StringVar(&name, "name", "", nameUsage)
	command.Flags().BoolVar(&follow, "wait", false, "show progress until the pipeline ends")
	return command
}

func (a *app) start(ctx context.Context, settings tideline.Pipeline, follow bool) error {
	name := settings.Name
	warnings, err := a.begin(ctx, settings, protocol.Running)
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		a.notef("Warning: %s", warning)
	}
	if follow {
		a.notef("Started %s. Ctrl-C ends only the waiting.", name)
		return a.follow(ctx, name)
	}
	return a.confirm(name, protocol.Running, "Started %s. Follow it with `tideline status %[1]s --watch`.")
}

// begin starts a pipeline running or paused, and returns once a worker has checked it.
func (a *app) begin(
	ctx context.Context, settings tideline.Pipeline, state protocol.State,
) (warnings []string, err error) {
	name := settings.Name
	if err := a.submit(ctx, settings, state); err != nil {
		return nil, err
	}
	var d detector
	var told string
	pending := fmt.Sprintf(
		"%s is submitted, and begins once a worker has checked it. `tideline stop %[1]s` withdraws it.", name)
	err = a.await(ctx, a.taskQueue, pending, func() (_ bool, err error) {
		d, err = a.describe(ctx, name)
		if d.retrying != "" && d.retrying != told && d.database() == "" {
			told = d.retrying
			a.notef("Trying again: %s", told)
		}
		return d.database() != "" || !d.open(), err
	})
	if err != nil {
		return nil, err
	}
	if d.database() == "" {
		_, err := a.outcome(ctx, d)
		return nil, fmt.Errorf("%s did not start: %w", name, err)
	}
	return memoOf[[]string](d, protocol.MemoWarnings), nil
}

var errAlreadyRunning = errors.New("already running")

func (a *app) submit(ctx context.Context, settings tideline.Pipeline, state protocol.State) (err error) {
	// This refuses the ID of another kind of workflow.
	if _, err := a.describe(ctx, settings.Name); err != nil {
		return err
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	options := client.StartWorkflowOptions{
		ID: settings.Name, TaskQueue: a.taskQueue,
		WorkflowIDReusePolicy:                    enumspb.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE,
		WorkflowExecutionErrorWhenAlreadyStarted: true,
	}
	if state == protocol.Paused {
		_, err = a.client.SignalWithStartWorkflow(ctx, settings.Name,
			protocol.SignalPause, nil, options, protocol.DetectPartitions, settings)
	} else {
		_, err = a.client.ExecuteWorkflow(ctx, options, protocol.DetectPartitions, settings)
	}
	if _, running := errors.AsType[*serviceerror.WorkflowExecutionAlreadyStarted](err); running {
		return fmt.Errorf("%s is %w; `tideline apply FILE` changes its settings", settings.Name, errAlreadyRunning)
	} else if err != nil {
		return fmt.Errorf("start %s: %w", settings.Name, err)
	}
	return nil
}

// follow shows a pipeline's progress on standard error until its detector
// closes, and then prints the summary.
func (a *app) follow(ctx context.Context, name string) error {
	screen := newScreen(a.stderr)
	for {
		r, err := a.gatherStatus(ctx, name)
		if err != nil {
			return err
		}
		if !r.detector.open() {
			screen.erase()
			summary, err := a.outcome(ctx, r.detector)
			if err != nil {
				return fmt.Errorf("%s did not complete: %w", name, err)
			}
			return a.print(summary, fmt.Sprintf("Completed %s: %s, %s, watermark %s.",
				name, quantity(summary.Changes, "change"),
				quantity(summary.DeadLetters, "dead letter"), formatTime(summary.Watermark)))
		}
		screen.show(r)
		if err := wait.Sleep(ctx, watchInterval); err != nil {
			return err
		}
	}
}
