package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func (a *app) rewindCommand() *cobra.Command {
	var to string
	command := a.namedCommand(&cobra.Command{
		Use: "rewind NAME --to TIME", Short: "Read a stopped pipeline again from an earlier time",
		Long: "Move a stopped or completed pipeline back to a time within the stream's retention.\n" +
			"Once it is started again, an event sink gets the changes since then a second time,\n" +
			"with the same IDs. A replica ignores those that it has.",
		Example: "  tideline rewind orders --to '2h ago'\n  tideline rewind orders --to 2026-12-01T09:00:00Z",
	}, func(ctx context.Context, name string, _ []string) error {
		moment, err := pipelinefile.ParseMoment(to)
		if err != nil {
			return failf(exitBadInput, "--to: %w", err)
		}
		p, err := a.openPipeline(ctx, name)
		if err != nil {
			return err
		}
		return a.rewind(ctx, p, moment)
	})
	command.Flags().StringVar(&to, "to", "", "a `time` with its zone, or a span such as '2h ago'")
	_ = command.MarkFlagRequired("to") // it fails only for an unknown flag
	return command
}

func (a *app) rewind(ctx context.Context, p *pipeline, moment tideline.Moment) error {
	if err := p.requireStopped("rewind"); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, min(2*callTimeout, a.timeout))
	defer cancel()
	stored := p.survey.Pipeline
	in, err := preflight.Inspect(ctx, stored.Settings)
	if err != nil {
		return err
	}
	defer in.Source.Close()
	from, to := p.survey.Watermark(), moment.Resolve(in.Now).UTC()
	if err := checkRewind(p.survey, to); err != nil {
		return err
	}
	if err := in.Probe(ctx, "--to", to); err != nil {
		return err
	}
	if err := p.store.Rewind(ctx, stored.Term, to); err != nil {
		return fmt.Errorf("rewind %s: %w", p.name, err)
	}
	return a.print(struct {
		Pipeline  string    `json:"pipeline"`
		From      time.Time `json:"from"`
		Watermark time.Time `json:"watermark"`
	}{p.name, from, to}, fmt.Sprintf("Rewound %s by %s, to %s. Run `tideline start FILE` to read from there.",
		p.name, formatDuration(from.Sub(to)), formatTime(to)))
}

func checkRewind(survey *metadata.Survey, to time.Time) error {
	p := survey.Pipeline
	switch {
	case slices.ContainsFunc(survey.Partitions, metadata.PartitionStatus.IsUnfinishedSnapshot):
		return fmt.Errorf("cannot rewind %s: its snapshot is not finished; start it and let it finish", p.Pipeline)
	case to.After(survey.Watermark()):
		return failf(exitBadInput, "--to: %s is after the watermark, %s, so changes would be skipped",
			formatTime(to), formatTime(survey.Watermark()))
	// The snapshot left no version for a row deleted before it, so an older
	// insert would revive that row until its delete was read again.
	case builtin.IsTable(p.Settings.Sink.Type) && to.Before(p.SnapshotAt):
		return failf(exitBadInput, "--to: %s is before the snapshot, "+
			"and older changes could revive deleted rows in a replica; the earliest time is %s",
			formatTime(to), p.SnapshotAt.UTC().Format(time.RFC3339Nano))
	default:
		return nil
	}
}
