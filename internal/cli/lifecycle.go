package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// A stateChange is the JSON result of a command that changes a pipeline's state.
type stateChange struct {
	Pipeline string         `json:"pipeline"`
	State    protocol.State `json:"state"`
}

// confirm prints a pipeline's new state. The format takes its name.
func (a *app) confirm(name string, state protocol.State, format string) error {
	return a.print(stateChange{name, state}, fmt.Sprintf(format, name))
}

func (a *app) stopCommand() *cobra.Command {
	var force bool
	command := a.namedCommand(&cobra.Command{
		Use: "stop NAME", Short: "Stop a pipeline, keeping its position",
		Long: "Stop a pipeline by cancelling its workflow. Its position, queues and dead letters\n" +
			"are kept, and `tideline start` goes on from there.",
	}, func(ctx context.Context, name string, _ []string) error { return a.stop(ctx, name, force) })
	command.Flags().BoolVar(&force, "force", false, "terminate the workflow, which needs no worker; event sinks may get some changes twice")
	return command
}

// stop needs only Temporal, so it works while the metadata database is down.
func (a *app) stop(ctx context.Context, name string, force bool) error {
	d, err := a.describe(ctx, name)
	switch {
	case err != nil:
		return err
	case !d.known():
		if _, err := a.openPipeline(ctx, name); err != nil {
			return err
		}
		fallthrough
	case !d.open():
		return a.confirm(name, protocol.Stopped, "%s is not running.")
	}
	call, cancel := a.bounded(ctx)
	defer cancel()
	if force {
		err = a.client.TerminateWorkflow(call, name, "", "tideline stop --force")
	} else {
		err = a.client.CancelWorkflow(call, name, "")
	}
	if err != nil && !isMissing(err) {
		return fmt.Errorf("stop %s: %w", name, err)
	}
	pending := fmt.Sprintf("%s stops once a worker takes the request. `tideline stop %[1]s --force` needs no worker.", name)
	err = a.await(ctx, d.queue(), pending, func() (bool, error) {
		latest, err := a.describe(ctx, name)
		return !latest.open() || latest.info.GetFirstRunId() != d.info.GetFirstRunId(), err
	})
	if err != nil {
		return err
	}
	return a.confirm(name, protocol.Stopped, "Stopped %s. `tideline start` goes on from its position.")
}
