package preflight

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// Recall reads what a stored pipeline last saw of the source's schema. It must
// come before [Inspection.CheckFilters].
func (in *Inspection) Recall(ctx context.Context, store *metadata.Store, name string) (err error) {
	in.Earlier, err = drift.Load(ctx, store, name)
	return Explain("metadata.database", in.Settings.Metadata.Database, err)
}

// CheckFilters checks the names, row filters and masks of the settings against
// the source's schema, and sets Baseline and Findings. stored is nil for a new
// pipeline. [Inspection.Origin] and [Inspection.Resume] call it, unless their
// caller has.
func (in *Inspection) CheckFilters(ctx context.Context, stored *metadata.Pipeline) error {
	if in.filtersChecked {
		return nil
	}
	in.filtersChecked = true
	var earlier tideline.Pipeline
	if stored != nil {
		earlier = stored.Settings
	}
	if err := in.checkNames(ctx, earlier); err != nil {
		return err
	}
	if err := in.checkShape(ctx); err != nil {
		return err
	}
	return in.review(ctx, stored)
}

// checkNames catches a misspelt name, which would silently deliver nothing, or
// deliver what was meant to be left out. Those of the earlier settings were
// right once, and are left to the review.
func (in *Inspection) checkNames(ctx context.Context, earlier tideline.Pipeline) error {
	names, known := drift.Names(in.Settings), drift.Names(earlier)
	if len(names) == 0 {
		return nil
	}
	config := in.Settings.Source
	outline, err := in.Source.Outline(ctx)
	if err != nil {
		return Explain("source.database", config.Database, err)
	}
	find := func(field, text string, among []string) (string, error) {
		if i := slices.IndexFunc(among, func(n string) bool { return strings.EqualFold(n, text) }); i >= 0 {
			return among[i], nil
		}
		return "", invalid("%s: stream %s does not watch %q%s", field, config.Stream, text, suggest(text, among))
	}
	tables := slices.DeleteFunc(slices.Sorted(maps.Keys(outline.Tables)), func(name string) bool {
		return len(outline.Tables[name].Watched) == 0
	})
	for _, n := range slices.DeleteFunc(names, func(n drift.Name) bool { return slices.Contains(known, n) }) {
		table, err := find(n.Field, n.Table, tables)
		if err == nil && n.Column != "" {
			_, err = find(n.Field, n.Column, outline.Tables[table].Watched)
		}
		if err != nil {
			return err
		}
	}
	if in.Settings.Sink.Naming != "" { // the sink's own check finds names that collide
		return nil
	}
	selection := schema.Select(config)
	rename := replica.Rename(in.Settings.Sink.Rename).Delivered(config)
	for _, table := range tables {
		if err := rename.Check(table); err != nil && selection.Table(table) {
			return invalid("%s", sink.Classify(err).Hint)
		}
	}
	return nil
}

func (in *Inspection) checkShape(ctx context.Context) error {
	shape := in.Source.Shape()
	if shape == nil {
		return nil
	}
	if err := shape.Err(); err != nil {
		return invalid("%v", err)
	}
	tables, err := in.Source.ShapedTables(ctx)
	if err != nil {
		return Explain("source.database", in.Settings.Source.Database, err)
	}
	for _, table := range tables {
		if err := shape.Check(table, builtin.KeepsRows(in.Settings.Sink), suggest); err != nil {
			return invalid("%v", err)
		}
		if err := in.checkNeeds(table, shape.NeedsOf(table)); err != nil {
			return err
		}
	}
	return nil
}

// checkNeeds holds what a table's settings need of its rows against what the stream captures.
func (in *Inspection) checkNeeds(table schema.Table, needs shape.Needs) error {
	stream, wholeRows := in.stream, in.Settings.Source.WholeRows
	fix := stream.SetCapture(source.NewRowAndOldValues)
	if needs.Old != "" && !stream.Capture.HasOld() {
		return invalid("source.when.%s: it reads old.%s, and stream %s captures no old values (%s). "+
			"Have it capture them:\n%s", table.Name, needs.Old, stream.Name, stream.Capture, fix)
	}
	mayRead := wholeRows == nil || *wholeRows
	if needs.Where != "" && !mayRead {
		if err := in.checkCapture("source.where."+table.Name, needs.Where); err != nil {
			return err
		}
	}
	lacksRow := !stream.Capture.HasNewRow() && (needs.Where+needs.When != "" || wholeRows != nil && *wholeRows)
	lacksOld := !stream.Capture.HasOld() && needs.Where != "" && mayRead
	if (lacksRow || lacksOld) && in.Source.Shape().HashesKey(table.Name, table.PrimaryKey) {
		return invalid("source.mask.%s: a row whose key is hashed cannot be read from the source, and these settings "+
			"need more of it than stream %s captures (%s). Have it capture all:\n%s",
			table.Name, stream.Name, stream.Capture, fix)
	}
	return nil
}

// checkCapture is for a filter on a column outside the key, under `source.wholeRows: false`.
func (in *Inspection) checkCapture(field, column string) error {
	stream, config := in.stream, in.Settings.Sink
	replica, fix := builtin.KeepsRows(config), stream.SetCapture(source.NewRowAndOldValues)
	if replica {
		fix = stream.CaptureNewRow()
	}
	switch {
	case !stream.Capture.HasNewRow():
		return invalid(
			"%s: column %s is outside the key, and an update in stream %s has only the columns that it wrote (%s). "+
				"Remove `source.wholeRows: false`, or have it capture the new row:\n%s",
			field, column, stream.Name, stream.Capture, fix)
	case replica || stream.Capture == source.NewRowAndOldValues:
	case config.Dataset != "" || strings.EqualFold(config.Format, "debezium"):
		// their readers keep each key's latest row
		return invalid(
			"%s: stream %s captures no old values, so a row that stops matching would stay in this sink for ever. "+
				"Have it capture them:\n%s", field, stream.Name, fix)
	default:
		in.Warnings = append(in.Warnings,
			fmt.Sprintf("%s: stream %s captures no old values, so a row that stops matching sends nothing, "+
				"and every delete is sent. This mends both: %s", field, stream.Name, fix))
	}
	return nil
}

func (in *Inspection) review(ctx context.Context, stored *metadata.Pipeline) (err error) {
	settings, baseline := in.Settings, drift.Baseline{}
	if stored != nil {
		settings.Name = stored.Pipeline
		baseline = in.Earlier.Baseline
		if baseline.Through.IsZero() { // the settings may have changed, even if the source's past is unknown
			baseline, _, err = drift.Review(ctx, in.Source, stored.Settings, baseline)
		}
	}
	if err == nil {
		in.Baseline, in.Findings, err = drift.Review(ctx, in.Source, settings, baseline)
	}
	if err != nil {
		return Explain("source.database", settings.Source.Database, err)
	}
	for _, finding := range in.Findings {
		if finding.Kind == drift.Exposed {
			return invalid("%s", finding.Text)
		}
		in.Warnings = append(in.Warnings, finding.Text)
	}
	in.Warnings = append(in.Warnings, in.Baseline.Limits()...)
	return in.Baseline.Withhold(in.Source, settings.Source)
}

// CheckMaskKey reports that this process lacks the key of a hash mask.
func (in *Inspection) CheckMaskKey() error {
	if !in.Source.Shape().Hashes() {
		return nil
	}
	if _, err := sink.Secret(in.Settings.Source.MaskSecret); err != nil {
		return invalid("source.mask needs a key to hash with: %s", sink.Classify(err).Hint)
	}
	return nil
}
