package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/replica/reshape"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

const applyHelp = `Make a pipeline match a file, or standard input for "-": create it, change its
settings, or start it if it is stopped. A paused pipeline stays paused.

The file is checked before anything is stopped, with this shell's credentials. If a
worker refuses it all the same, the pipeline goes on with the settings that it had.

If this shell has another mask key than the pipeline, that key takes the old one's
place. The workers must have it too.`

const applyExample = `  tideline apply orders.yaml --dry-run
  tideline apply orders.yaml
  tideline apply orders.yaml --move`

// An action is what apply does.
type action string

const (
	actionNone   action = "none"
	actionCreate action = "create"
	actionStart  action = "start"
	actionChange action = "change"
	actionMove   action = "move"
)

// A plan is apply's JSON result.
type plan struct {
	Pipeline    string       `json:"pipeline"`
	Action      action       `json:"action"`
	DryRun      bool         `json:"dryRun,omitempty"`
	Differences []difference `json:"differences"`
	// Backfill names the tables that need one under the file's settings.
	Backfill []string `json:"backfill,omitempty"`
	// Copying names the tables whose backfill is under way.
	Copying  []string `json:"copying,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
}

// An applier is one `tideline apply`.
type applier struct {
	*app
	settings     tideline.Pipeline
	dryRun, move bool

	// stored has no survey if the pipeline is new.
	stored *pipeline
	in     *preflight.Inspection
	plan   plan
	// rotation is nil unless the mask key changes.
	rotation *reshape.Rotation
}

func (a *app) applyCommand() *cobra.Command {
	var name string
	ap := &applier{app: a}
	command := &cobra.Command{
		Use:   "apply FILE",
		Short: "Create, change or start a pipeline, so that it matches a file",
		Args:  arguments(1, 1),
		Long:  applyHelp, Example: applyExample,
		RunE: func(command *cobra.Command, args []string) (err error) {
			ap.settings, err = a.readPipeline(args[0], name)
			if err != nil {
				return err
			}
			return ap.run(command.Context())
		},
	}
	command.Flags().StringVar(&name, "name", "", nameUsage)
	command.Flags().BoolVar(&ap.dryRun, "dry-run", false, "only print what would change")
	command.Flags().BoolVar(&ap.move, "move", false,
		"allow a new destination, which gets the changes from the present position on")
	return command
}

func (ap *applier) run(ctx context.Context) (err error) {
	if err := ap.findStored(ctx); err != nil {
		return err
	}
	checking, cancel := context.WithTimeout(ctx, min(4*callTimeout, ap.timeout))
	defer cancel()
	ap.in, err = preflight.Inspect(checking, ap.settings)
	if err != nil {
		return err
	}
	defer ap.in.Source.Close()
	if err := ap.planRotation(checking); err != nil {
		return err
	}
	if err := ap.makePlan(checking); err != nil {
		return err
	}
	if !ap.dryRun && ap.plan.Action != actionNone {
		// Half done, it would leave the pipeline stopped.
		if err := ap.carryOut(context.WithoutCancel(ctx)); err != nil {
			return err
		}
		ap.findCopies(ctx)
	}
	return ap.print(ap.plan, ap.render())
}

// findCopies only adds to the report, so it lets a failure pass.
func (ap *applier) findCopies(ctx context.Context) {
	ctx, cancel := ap.bounded(ctx)
	defer cancel()
	if _, notes, err := ap.stored.store.PipelineWithNotes(ctx, ap.stored.name); err == nil {
		ap.plan.Copying = slices.Sorted(maps.Keys(notes.Backfills))
	}
	for _, finding := range ap.in.Findings {
		isBegun := finding.Kind == drift.Backfill && slices.Contains(ap.plan.Copying, finding.Table)
		if i := slices.Index(ap.plan.Warnings, finding.Text); isBegun && i >= 0 {
			advice := ap.in.Baseline.BackfillAdvice(ap.stored.name, finding.Table)
			ap.plan.Warnings[i] = strings.TrimSuffix(finding.Text, advice)
		}
	}
}

// findStored looks where Temporal says that the pipeline is, and then where the file does.
func (ap *applier) findStored(ctx context.Context) error {
	name, database := ap.settings.Name, ap.settings.Metadata.Database
	d, err := ap.describe(ctx, name)
	if err != nil {
		return err
	}
	for _, candidate := range slices.Compact([]string{cmp.Or(d.database(), database), database}) {
		p := &pipeline{name: name, detector: d, database: candidate}
		p.store, err = ap.openStore(ctx, candidate)
		if err != nil {
			return err
		}
		ap.stored, err = p, ap.resurvey(ctx, p)
		switch {
		case codeOf(err) == exitNotFound, errors.Is(err, spannerstore.ErrNoSchema):
		case err == nil && candidate != database:
			return failf(exitBadInput,
				"metadata.database cannot change: %s keeps its position in %s. To keep it elsewhere, start a pipeline "+
					"under another --name, with source.start at this one's watermark, and then delete this one",
				name, candidate)
		default:
			return err
		}
	}
	return nil
}

func (ap *applier) makePlan(ctx context.Context) (err error) {
	p, in := ap.stored, ap.in
	ap.plan = plan{Pipeline: p.name, Action: actionCreate, DryRun: ap.dryRun, Differences: []difference{}}
	if p.survey == nil {
		_, err = in.Origin(ctx)
	} else {
		err = ap.compare()
		if err == nil && ap.plan.Action != actionNone {
			err = ap.checkResume(ctx)
		}
	}
	if err != nil || ap.plan.Action == actionNone {
		return err
	}
	ap.plan.Warnings = in.Warnings
	for _, finding := range in.Findings {
		if finding.Kind == drift.Backfill {
			ap.plan.Backfill = append(ap.plan.Backfill, finding.Table)
		}
	}
	// A pipeline may be changed during an outage of its sink, but not moved into one.
	unreachable := checkWarning
	if ap.plan.Action == actionMove {
		unreachable = checkFailed
	}
	switch result, detail := ap.testSink(ctx, in, unreachable); result {
	case checkFailed:
		return failf(exitBadInput, "sink: %s", detail)
	case checkWarning:
		ap.plan.Warnings = append(ap.plan.Warnings, "sink: "+detail)
	}
	return nil
}

// compare chooses the action for a stored pipeline, and refuses what cannot change.
func (ap *applier) compare() error {
	p, stored := ap.stored, ap.stored.survey.Pipeline
	was, now := stored.Settings.Source, ap.in.Settings.Source
	ap.plan.Differences = differences(stored.Settings, ap.in.Settings)
	if ap.rotation != nil {
		ap.plan.Differences = append(ap.plan.Differences, difference{Field: keyDifference})
	}
	newStart := !now.Start.IsZero() &&
		slices.ContainsFunc(ap.plan.Differences, func(d difference) bool { return d.Field == "source.start" })
	switch {
	case was.Database != now.Database || was.Stream != now.Stream:
		return failf(exitBadInput,
			"the source cannot change: the position of %s is in stream %s of %s. Start a pipeline for the new source "+
				"under another --name, or run `tideline stop %[1]s` and `tideline delete %[1]s` first",
			p.name, was.Stream, was.Database)
	case newStart && p.detector.open():
		return failf(exitBadInput,
			"source.start counts only for a new pipeline. To read from an earlier time, run `tideline stop %s` and "+
				"`tideline rewind %[1]s --to TIME`, and apply the file then", p.name)
	case now.Snapshot && !was.Snapshot && stored.SnapshotAt.IsZero() && p.detector.open():
		return failf(exitBadInput, "source.snapshot counts only for a new pipeline. "+
			"Leave it out, and copy the existing rows with `tideline backfill %s TABLE...`", p.name)
	case stored.Identity != ap.in.Identity && !ap.move:
		return failf(exitBadInput, "%s delivers to %s, and the file names another destination, "+
			"%s. With --move it goes on there from its present "+
			"position; with another --name, both are served", p.name,
			builtin.Destination(stored.Settings.Sink), builtin.Destination(ap.settings.Sink))
	case stored.Identity != ap.in.Identity:
		ap.plan.Action = actionMove
	case len(ap.plan.Differences) > 0:
		ap.plan.Action = actionChange
	case p.state == protocol.Stopped, p.state == protocol.Completed && ap.in.End.After(stored.End):
		ap.plan.Action = actionStart
	default:
		ap.plan.Action = actionNone
	}
	if newStart {
		ap.in.Warnings = append(ap.in.Warnings,
			"source.start is ignored, since the pipeline has a position; `tideline rewind` moves that")
	}
	return nil
}

// checkResume makes the checks that a worker will, as if the pipeline had moved already.
func (ap *applier) checkResume(ctx context.Context) error {
	p := ap.stored
	if err := ap.in.Recall(ctx, p.store, p.name); err != nil {
		return err
	}
	survey, moved := *p.survey, *p.survey.Pipeline
	survey.Pipeline, moved.Identity = &moved, ap.in.Identity
	return ap.in.Resume(ctx, &survey)
}

func (ap *applier) render() string {
	var lines []string
	for _, d := range ap.plan.Differences {
		lines = append(lines, d.String())
	}
	for _, warning := range ap.plan.Warnings {
		lines = append(lines, "Warning: "+warning)
	}
	if len(ap.plan.Copying) > 0 {
		lines = append(lines, "The backfill of "+strings.Join(ap.plan.Copying, ", ")+" has begun.")
	}
	name := ap.plan.Pipeline
	done := map[action]string{
		actionCreate: "Created",
		actionStart:  "Started",
		actionChange: "Changed",
		actionMove:   "Moved",
	}
	switch {
	case ap.plan.Action == actionNone:
		lines = append(lines, fmt.Sprintf("Nothing differs, and %s is %s.", name, ap.stored.state))
	case ap.dryRun:
		lines = append(lines, fmt.Sprintf("Without --dry-run, this would %s %s.", ap.plan.Action, name))
	case ap.stored.state == protocol.Paused:
		lines = append(lines,
			fmt.Sprintf("%s %s. It stays paused until `tideline resume %[2]s`.", done[ap.plan.Action], name))
	default:
		lines = append(lines,
			fmt.Sprintf("%s %s. Follow it with `tideline status %[2]s --watch`.", done[ap.plan.Action], name))
	}
	if ap.plan.Action == actionMove {
		lines = append(lines, ap.fillingThePast())
	}
	for i, line := range lines {
		lines[i] = safeLines(line)
	}
	return strings.Join(lines, "\n")
}

func (ap *applier) fillingThePast() string {
	text := fmt.Sprintf("%s gets the changes from about %s on.",
		builtin.Destination(ap.settings.Sink), formatTime(ap.stored.survey.Watermark()))
	if builtin.IsTable(ap.settings.Sink.Type) {
		return text + "\nThe rows from before come with the backfills."
	}
	return text +
		fmt.Sprintf("\nFor earlier changes that the stream retains, stop it and run `tideline rewind %s --to TIME`;\n"+
			"for the rows as they are now, see `tideline backfill --help`.", ap.plan.Pipeline)
}
