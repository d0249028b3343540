package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"go.temporal.io/api/workflowservice/v1"

	"github.com/tideline-cdc/tideline/internal/control/status"
)

// A deletion is the JSON result of delete: what was lost.
type deletion struct {
	Pipeline      string `json:"pipeline"`
	QueuedChanges int64  `json:"queuedChanges"`
	DeadLetters   int64  `json:"deadLetters"`
}

func (d deletion) losses() string {
	return quantity(d.QueuedChanges, "queued change") + " and " + quantity(d.DeadLetters, "dead letter")
}

func (a *app) deleteCommand() *cobra.Command {
	var yes bool
	command := a.namedCommand(&cobra.Command{
		Use: "delete NAME", Short: "Forget a stopped pipeline's position, queues and dead letters",
		Long: "Remove all that the metadata database holds for a stopped pipeline. " +
			"The source and\nthe sink are left as they are.",
	}, func(ctx context.Context, name string, _ []string) error { return a.delete(ctx, name, yes) })
	command.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return command
}

func (a *app) delete(ctx context.Context, name string, yes bool) error {
	p, err := a.openPipeline(ctx, name)
	if codeOf(err) == exitNotFound && p.detector.neverBegan() {
		if err := a.forgetFailedStarts(ctx, p.detector); err != nil {
			return err
		}
		return a.print(deletion{Pipeline: name}, fmt.Sprintf("Deleted %s, which had never begun.", name))
	} else if err != nil {
		return err
	}
	if err := p.requireStopped("delete"); err != nil {
		return err
	}
	status := status.Of(p.survey)
	lost := deletion{p.name, status.QueuedChanges, status.DeadLetters}
	consequence := fmt.Sprintf("Deleting %s loses its position (%s), %s.",
		p.name, formatTime(status.Watermark), lost.losses())
	if err := a.consent(ctx, yes, consequence, "Delete it?"); err != nil {
		return err
	}
	// Someone may have started it while the question stood.
	p.detector, err = a.describe(ctx, p.name)
	if err != nil {
		return err
	} else if p.detector.open() {
		return fmt.Errorf("%s was started meanwhile; %w", p.name, errDeclined)
	}
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	if err := p.store.Delete(ctx, p.name); err != nil {
		return p.explain(err)
	}
	if p.detector.neverBegan() {
		if err := a.forgetFailedStarts(ctx, p.detector); err != nil {
			return err
		}
	}
	return a.print(lost, fmt.Sprintf("Deleted %s, with %s.", p.name, lost.losses()))
}

// forgetFailedStarts removes from Temporal the executions that never began,
// which `list` would otherwise show until the namespace's retention ends.
func (a *app) forgetFailedStarts(ctx context.Context, last detector) error {
	failed := []detector{last} // Temporal's list may not have it yet
	err := a.eachDetector(ctx, last.name(), func(d detector) bool {
		if d.neverBegan() && d.runID() != last.runID() {
			failed = append(failed, d)
		}
		return true
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	for _, d := range failed {
		request := &workflowservice.DeleteWorkflowExecutionRequest{
			Namespace:         a.namespace,
			WorkflowExecution: d.info.GetExecution(),
		}
		if _, err := a.client.WorkflowService().DeleteWorkflowExecution(ctx, request); err != nil && !isMissing(err) {
			return fmt.Errorf("remove a failed start of %s from Temporal: %w", d.name(), err)
		}
	}
	return nil
}
