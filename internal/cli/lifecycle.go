package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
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
	command.Flags().BoolVar(&force, "force", false,
		"terminate the workflow, which needs no worker; event sinks may get some changes twice")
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
		if d.info.GetStatus() == enumspb.WORKFLOW_EXECUTION_STATUS_COMPLETED {
			return a.confirm(name, protocol.Completed, "%s has already completed.")
		}
		return a.confirm(name, protocol.Stopped, "%s is already stopped.")
	}
	if err := a.halt(ctx, d, force); err != nil {
		return err
	}
	return a.confirm(name, protocol.Stopped, "Stopped %s. `tideline start` goes on from its position.")
}

// halt returns once an open detector has closed, for whatever reason.
func (a *app) halt(ctx context.Context, d detector, force bool) (err error) {
	name := d.name()
	call, cancel := a.bounded(ctx)
	defer cancel()
	if force {
		err = a.client.TerminateWorkflow(call, name, "", "tideline stop --force")
	} else {
		// Another command may have stopped this execution already, and started the next.
		err = a.client.CancelWorkflowWithOptions(call,
			client.CancelWorkflowOptions{WorkflowID: name, FirstExecutionRunID: d.info.GetFirstRunId()})
	}
	if err != nil && !isMissing(err) {
		return fmt.Errorf("stop %s: %w", name, err)
	}
	pending := fmt.Sprintf("%s stops once a worker takes the request. `tideline stop %[1]s --force` needs no worker.",
		name)
	return a.await(ctx, d.queue(), pending, func() (bool, error) {
		latest, err := a.describe(ctx, name)
		return !latest.open() || latest.info.GetFirstRunId() != d.info.GetFirstRunId(), err
	})
}

func (a *app) pauseCommand() *cobra.Command {
	return a.pipelineCommand(&cobra.Command{
		Use: "pause NAME", Short: "Stop reading and writing until resumed",
		Long: "Pause a pipeline, and wait until its writes in flight have ended. The stream's\n" +
			"retention keeps running out meanwhile.",
	}, func(ctx context.Context, p *pipeline, _ []string) error {
		if err := a.order(ctx, p, protocol.SignalPause, protocol.Paused); err != nil {
			return err
		}
		return a.confirm(p.name, p.state, "Paused %s. `tideline resume %[1]s` goes on.")
	})
}

func (a *app) resumeCommand() *cobra.Command {
	return a.pipelineCommand(&cobra.Command{Use: "resume NAME", Short: "Go on after a pause"},
		func(ctx context.Context, p *pipeline, _ []string) error {
			if err := a.order(ctx, p, protocol.SignalResume, protocol.Running); err != nil {
				return err
			}
			return a.confirm(p.name, p.state, "Resumed %s.")
		})
}

// order signals the detector, and waits until it is in the wanted state. It
// signals even one that is, which may have the opposite order waiting.
func (a *app) order(ctx context.Context, p *pipeline, signal string, want protocol.State) error {
	sent := false
	pending := fmt.Sprintf("The order to %s %s is kept, and carried out once a worker takes it.", signal, p.name)
	return a.await(ctx, p.detector.queue(), pending, func() (_ bool, err error) {
		if p.state == protocol.Stopped || p.state == protocol.Completed {
			return false, fmt.Errorf("cannot %s %s: it is %s; `tideline start FILE` starts it", signal, p.name, p.state)
		}
		if !sent {
			sent, err = true, a.signal(ctx, p.name, signal)
			if err != nil {
				return false, err
			}
		}
		if err := a.resurvey(ctx, p); err != nil || p.state != want {
			return false, err
		}
		// The detector says so only once its children have closed.
		live, unanswered := a.query(ctx, p.name)
		return unanswered == nil && live.State == want, nil
	})
}

// requireStopped refuses to change what a detector may be using.
func (p *pipeline) requireStopped(verb string) error {
	if p.detector.open() {
		return fmt.Errorf("cannot %s %s: it is %s; run `tideline stop %[2]s` first", verb, p.name, p.state)
	}
	if p.detector.known() {
		return nil
	}
	const lately = 30 * time.Second
	leased := func(lease int64, at time.Time) bool { return lease != 0 && p.survey.At.Sub(at) < lately }
	if slices.ContainsFunc(p.survey.Partitions,
		func(row metadata.PartitionStatus) bool { return leased(row.Lease, row.CheckpointAt.Time) }) ||
		slices.ContainsFunc(p.survey.Shards,
			func(shard metadata.Shard) bool { return leased(shard.Lease, shard.CheckpointAt) }) {
		return fmt.Errorf("cannot %s %s: this Temporal namespace does not know it, "+
			"but it is being read; check TEMPORAL_ADDRESS and TEMPORAL_NAMESPACE", verb, p.name)
	}
	return nil
}
