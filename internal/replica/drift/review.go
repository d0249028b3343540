package drift

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
)

// leftLife is how long a table that left the stream is remembered. It bounds
// the baseline of a database that makes a table a day, and outlasts the 30 days
// for which a stream can hold the table's records.
const leftLife = 35 * 24 * time.Hour

// A Source is a [source.Database].
type Source interface {
	Outline(ctx context.Context) (source.Outline, error)
	Stream(ctx context.Context) (source.Stream, error)
	Statements(ctx context.Context) ([]source.Statement, error)
	HasRows(ctx context.Context, table string) (bool, error)
	Shape() *shape.Shape
	Close()
}

type review struct {
	db        Source
	settings  tideline.Pipeline
	selection schema.Selection
	outline   source.Outline
	last      Baseline
}

// Review holds the source and the settings against a baseline, which it does not
// modify. It takes four queries of the information schema. For a replica, or settings
// that keep data back, it also calls the admin API. The findings' commands use settings.Name.
func Review(
	ctx context.Context, db Source, settings tideline.Pipeline, baseline Baseline,
) (Baseline, []Finding, error) {
	r := review{db: db, settings: settings, selection: schema.Select(settings.Source), last: baseline}
	next, err := r.run(ctx)
	if hidden, ok := errors.AsType[*source.HiddenSchemaError](err); ok {
		next = baseline
		next.Hidden = hidden.Error()
	} else if err != nil {
		return baseline, nil, err
	}
	return next, next.Findings(settings.Name), nil
}

func (r *review) run(ctx context.Context) (next Baseline, err error) {
	if err := builtin.RequireLinked(r.settings.Sink.Type); err != nil {
		return next, err
	}
	r.outline, err = r.db.Outline(ctx)
	if err != nil {
		return next, err
	}
	stream, err := r.db.Stream(ctx)
	if err != nil && !errors.Is(err, source.ErrNoStream) {
		return next, err
	}
	config := r.settings.Source
	first := r.last.Through.IsZero()
	replica := builtin.IsTable(r.settings.Sink.Type)
	next = Baseline{
		Through: r.last.Through, Stream: config.Stream, ForAll: r.outline.ForAll, Tables: r.tables(),
		Missing: unwatched(r.names(), r.outline), Changed: r.last.Changed, CopiedWithout: r.last.CopiedWithout,
		Retention: r.last.Retention, Emulated: r.last.Emulated,
		Replica: replica, Manual: r.settings.Backfills == tideline.BackfillsManual,
		Destination: builtin.Destination(r.settings.Sink), Types: r.outline.Types,
	}
	if stream.Name != "" {
		next.Retention = tideline.Duration(stream.Retention)
	}
	if len(r.altered()) > 0 {
		next.Changed = r.outline.At
	}
	if first {
		next.Through = r.outline.At
	} else {
		next.Exposures, next.News = r.exposures(), r.news(next)
	}
	if !replica && !guardsAny(config) {
		return next, nil
	}
	statements := r.listStatements(ctx, &next)
	moves := r.findMoves(statements)
	next.Moves = r.judge(moves, next.Exposures)
	if replica && !first {
		err = r.findNeeds(ctx, &next, statements, moves)
	}
	return next, err
}

// names are those of [Names], and the columns that conditions read.
func (r *review) names() []Name {
	names := Names(r.settings)
	for _, n := range slices.Clone(names) {
		if n.Field != whereField && n.Field != whenField {
			continue
		}
		for _, column := range r.db.Shape().Inputs(n.Table) {
			names = append(names, Name{n.Field + "." + n.Table, n.Table, column})
		}
	}
	return names
}

// altered returns the tables whose watched columns are not as in the last baseline, in order of name.
func (r *review) altered() (names []string) {
	for name, now := range r.outline.Tables {
		if !slices.Equal(now.Watched, r.last.Tables[name].Watched) {
			names = append(names, name)
		}
	}
	for name, old := range r.last.Tables {
		if _, exists := r.outline.Tables[name]; !exists && len(old.Watched) > 0 {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// tables returns the last baseline's tables as they are now, and the new ones.
func (r *review) tables() map[string]Table {
	tables := make(map[string]Table)
	for name, t := range r.last.Tables {
		if t.Left.IsZero() {
			t.Left = r.outline.At
		}
		_, exists := r.outline.Tables[name]
		t.Dropped = t.Dropped || !exists
		t.Watched, t.Withheld, t.Delivered, t.Former = nil, nil, nil, slices.Concat(t.Former, t.Delivered)
		if r.outline.At.Sub(t.Left) < leftLife {
			tables[name] = t
		}
	}
	for name, now := range r.outline.Tables {
		if len(now.Watched) == 0 {
			continue
		}
		old := tables[name]
		t := Table{
			Key:        now.Key,
			Watched:    now.Watched,
			Whole:      now.Whole,
			Form:       r.form(name),
			Need:       old.Need,
			Comparison: old.Comparison,
			FilledAt:   old.FilledAt,
		}
		t.Withheld = r.withheld(name, now)
		if r.selection.Table(name) {
			t.Delivered = slices.DeleteFunc(slices.Clone(now.Watched), func(column string) bool {
				return !slices.Contains(now.Key, column) && !r.selection.Column(name, column) ||
					slices.Contains(t.Withheld, column)
			})
		}
		t.Former = slices.DeleteFunc(old.Former, func(column string) bool {
			return slices.Contains(t.Delivered, column) || slices.Contains(t.Withheld, column)
		})
		tables[name] = t
	}
	r.rememberMasked(tables)
	return tables
}

func (r *review) form(table string) Form {
	form := Form{Naming: string(r.settings.Sink.Naming)}
	form.Where, _ = entry(r.settings.Source.Where, table)
	form.Rename, _ = entry(r.settings.Sink.Rename, table)
	if masks, ok := entry(r.settings.Source.Mask, table); ok {
		form.PassesNew = r.settings.Source.NewColumns == tideline.NewColumnsPass
		masks = maps.Clone(masks)
		maps.DeleteFunc(masks, func(_ string, mask tideline.Mask) bool { return mask == tideline.MaskPass })
		form.Mask = strings.ToLower(fmt.Sprint(masks)) // in order of key
		if slices.Contains(slices.Collect(maps.Values(masks)), tideline.MaskHash) {
			form.Mask += " " + r.settings.Source.MaskSecret
		}
	}
	return form
}

// exposures keeps an earlier one whose name has gone again, since the stream
// may still hold its records.
func (r *review) exposures() (exposures []Exposure) {
	l := newLookout(r.settings, r.outline)
	if len(l.vanished) == 0 {
		return nil
	}
	var candidates []Name
	for _, e := range r.last.Exposures {
		candidates = append(candidates, e.New)
	}
	for _, table := range sortedKeys(r.outline.Tables) {
		watched := r.outline.Tables[table].Watched
		if len(watched) == 0 {
			continue
		}
		for _, column := range slices.Concat([]string{""}, watched) {
			if n := (Name{Table: table, Column: column}); !r.last.trusts(table, column) &&
				!slices.Contains(candidates, n) {
				candidates = append(candidates, n)
			}
		}
	}
	for _, n := range candidates {
		if vanished, ok := l.suspect(n.Table, n.Column); ok {
			exposures = append(exposures, Exposure{n, vanished})
		}
	}
	return exposures
}
