package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline/internal/control"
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
	command := a.pipelineCommand(&cobra.Command{
		Use: "delete NAME", Short: "Forget a stopped pipeline's position, queues and dead letters",
		Long: "Remove all that the metadata database holds for a stopped pipeline. The source and\nthe sink are left as they are.",
	}, func(ctx context.Context, p *pipeline, _ []string) error { return a.delete(ctx, p, yes) })
	command.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return command
}

func (a *app) delete(ctx context.Context, p *pipeline, yes bool) error {
	if err := p.requireStopped("delete"); err != nil {
		return err
	}
	status := control.Status(p.survey)
	lost := deletion{p.name, status.QueuedChanges, status.DeadLetters}
	consequence := fmt.Sprintf("Deleting %s loses its position (%s), %s.", p.name, stamp(status.Watermark), lost.losses())
	if err := a.consent(ctx, yes, consequence, "Delete it?"); err != nil {
		return err
	}
	// Someone may have started it while the question stood.
	var err error
	if p.detector, err = a.describe(ctx, p.name); err != nil {
		return err
	} else if p.detector.open() {
		return fmt.Errorf("%s was started meanwhile; %w", p.name, errDeclined)
	}
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	if err := p.store.Delete(ctx, p.name); err != nil {
		return p.explain(err)
	}
	return a.print(lost, fmt.Sprintf("Deleted %s, with %s.", p.name, lost.losses()))
}
