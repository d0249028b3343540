package cli

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
)

const resyncHelp = `Give up a replica's position, and begin again from a new snapshot with the same settings.
Use it when the stream no longer retains the position. Once the tables are copied, the
rows that the source has deleted meanwhile are removed.

Queued changes and dead letters are dropped, since the snapshot has their rows.`

func (a *app) resyncCommand() *cobra.Command {
	var yes bool
	command := a.pipelineCommand(&cobra.Command{
		Use: "resync NAME", Short: "Copy a replica again, and remove what was deleted in the gap", Long: resyncHelp,
	}, func(ctx context.Context, p *pipeline, _ []string) error { return a.resync(ctx, p, yes) })
	command.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return command
}

func (a *app) resync(ctx context.Context, p *pipeline, yes bool) error {
	settings := p.survey.Pipeline.Settings
	if !builtin.IsTable(settings.Sink.Type) {
		return failf(exitBadInput, "%s has a %s sink, which keeps no rows to copy again; "+
			"delete it, and start it with `snapshot: true`", p.name, settings.Sink.Type)
	}
	settings.Name = p.name
	settings.Source.Start, settings.Source.Snapshot = tideline.Moment{}, true
	if err := a.checkResync(ctx, p, settings); err != nil {
		return err
	}
	if p.detector.known() {
		a.taskQueue = cmp.Or(p.detector.queue(), a.taskQueue)
	}
	if a.abandoned(ctx, a.taskQueue) {
		return failf(exitUnhealthy, "%s\nNothing was changed.", noWorker(a.taskQueue))
	}
	consequence := fmt.Sprintf("Resyncing %s gives up its position (%s), and copies all its tables again.",
		p.name, formatTime(p.survey.Watermark()))
	if err := a.consent(ctx, yes, consequence, "Resync it?"); err != nil {
		return err
	}
	// Half done, it would leave no pipeline.
	if err := a.startOver(context.WithoutCancel(ctx), p, settings); err != nil {
		return fmt.Errorf(
			"%w\nIf `tideline status %s` finds nothing stored, start its file with `snapshot: true`",
			err,
			p.name,
		)
	}
	return a.confirm(p.name, protocol.Running, "Copying %s again. `tideline wait %[1]s` returns once it is right.")
}

// checkResync makes the checks that a worker will. It also refuses while the pipeline keeps
// something back for being new, as a new pipeline takes the source as it finds it.
func (a *app) checkResync(ctx context.Context, p *pipeline, settings tideline.Pipeline) error {
	ctx, cancel := context.WithTimeout(ctx, min(4*callTimeout, a.timeout))
	defer cancel()
	in, err := preflight.Inspect(ctx, settings)
	if err != nil {
		return err
	}
	defer in.Source.Close()
	if err := in.Recall(ctx, p.store, p.name); err != nil {
		return err
	}
	if err := in.CheckFilters(ctx, p.survey.Pipeline); err != nil {
		return err
	}
	for _, finding := range in.Findings {
		if finding.Kind != drift.Backfill {
			return failf(exitBadInput, "%s\nSettle that in the pipeline's file. Then run `tideline delete %s`, "+
				"and start the file with `snapshot: true`, which does what resync does", finding.Text, p.name)
		}
	}
	_, err = in.Origin(ctx)
	return err
}

func (a *app) startOver(ctx context.Context, p *pipeline, settings tideline.Pipeline) error {
	if p.detector.open() {
		if err := a.halt(ctx, p.detector, false); err != nil {
			return err
		}
	}
	deleting, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	if err := p.store.Delete(deleting, p.name); err != nil {
		return p.explain(err)
	}
	_, err := a.begin(ctx, settings, protocol.Running)
	return err
}
