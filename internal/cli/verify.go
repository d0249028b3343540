package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline/internal/control/launcher"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/replica/verify"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
)

const verifyHelp = `Compare a replica with its source, row by row, and list the rows that are
missing, extra or differing. The pipeline may be running: a row that does not
match is checked again once its changes are delivered, for which verify waits up
to --timeout. A stopped or completed pipeline is compared at its watermark.

The command reads the source and the target itself, so it needs access to both,
and the secrets of the sink and of any hash mask.

Exit codes: 0 the replica is right, 3 rows differ, 5 no row differs but some
could not be checked.`

func (a *app) verifyCommand() *cobra.Command {
	var job verify.Job
	command := a.pipelineCommand(&cobra.Command{
		Use: "verify NAME", Short: "Compare a replica with its source", Long: verifyHelp,
		Example: "  tideline verify orders\n  tideline verify orders --table Customers --repair",
	}, func(ctx context.Context, p *pipeline, _ []string) error { return a.verify(ctx, p, job) })
	command.Flags().StringSliceVar(&job.Tables, "table", nil, "compare only this `table`; may be repeated")
	command.Flags().BoolVar(&job.Repair, "repair", false, "have the pipeline write each wrong row again")
	return command
}

func (a *app) verify(ctx context.Context, p *pipeline, job verify.Job) error {
	settings := p.survey.Pipeline.Settings
	if driver, _ := builtin.ByType(settings.Sink.Type); !driver.Replica {
		replicas := slices.DeleteFunc(builtin.Types(), func(name string) bool { return !builtin.IsTable(name) })
		return failf(exitBadInput, "%s has a %s sink, which keeps no rows to compare; verify works with %s and %s",
			p.name, settings.Sink.Type, strings.Join(replicas[:len(replicas)-1], ", "), replicas[len(replicas)-1])
	}
	db, err := source.Open(ctx, settings.Source)
	if err != nil {
		return fmt.Errorf("source.database: %w", err)
	}
	defer db.Close()
	job.Source = db
	if err := a.checkMaskKey(ctx, p, db); err != nil {
		return err
	}
	warnings, err := a.reviewSource(ctx, p, db)
	if err != nil {
		return fmt.Errorf("read the source's schema: %w", err)
	}
	target, err := preflight.Sinks{}.Open(ctx, p.name, settings, db, sink.Hooks{})
	if err != nil {
		return fmt.Errorf("sink: %w", err)
	}
	defer target.(io.Closer).Close()

	out := &verifyOutput{app: a, pipeline: p.name}
	out.warn(warnings)
	job.Pipeline = p.name
	job.Store = p.store
	job.Target = target.(sink.Replica)
	job.Patience = a.timeout
	job.Report = out.finding
	job.Detector = wakeable{launcher.Temporal{Client: a.client}, a, p}
	if canRedraw(a.stderr) {
		job.Progress = out.progress
	}
	summary, err := job.Run(ctx)
	printed := out.finish(summary, err)
	if err == nil {
		err = printed
	}
	return verifyExit(summary, err)
}

// reviewSource also has db leave out the columns that the pipeline withholds.
func (a *app) reviewSource(ctx context.Context, p *pipeline, db *source.Database) ([]drift.Finding, error) {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	settings := p.survey.Pipeline.Settings
	settings.Name = p.name
	stored, err := drift.Load(ctx, p.store, p.name)
	if err != nil {
		return nil, err
	}
	baseline, findings, err := drift.Review(ctx, db, settings, stored.Baseline)
	if err != nil {
		return nil, err
	}
	return findings, baseline.Withhold(db, settings.Source)
}

func verifyExit(summary verify.Summary, err error) error {
	switch {
	case errors.Is(err, verify.ErrNoTable):
		return failf(exitBadInput, "--table: %w", err)
	case err != nil:
		return err
	case summary.Differences() > 0:
		return errUnhealthy
	case summary.Unchecked > 0:
		return failf(exitUnchecked, "%s could not be checked", quantity(summary.Unchecked, "row"))
	default:
		return nil
	}
}

// wakeable is a pipeline's detector, as verify needs it.
type wakeable struct {
	launcher.Temporal
	app      *app
	pipeline *pipeline
}

func (w wakeable) Wake(ctx context.Context) error { return w.app.wake(ctx, w.pipeline) }
