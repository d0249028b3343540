package drift

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// refusalLife spares the source a look at its schema for each partition that is refused.
const refusalLife = 2 * time.Second

// A Guard keeps data that the settings exclude or mask from leaving under another
// name. It is safe for concurrent use. The nil Guard passes everything.
type Guard struct {
	db       *source.Database
	settings tideline.Pipeline
	// passed has the names that are known to be safe. It is replaced, never modified.
	passed atomic.Pointer[columnSets]
	view   atomic.Pointer[view]
	// notes returns what the last review has found, on whichever worker.
	notes func() metadata.SourceNotes

	mu       sync.Mutex
	baseline Baseline
	lookout  lookout
	// outline is the schema as it was when the guard last looked.
	outline source.Outline
	looked  time.Time
}

// columnSets are by table.
type columnSets map[string]map[string]bool

// NewGuard returns a guard that trusts the baseline's names, and has it screen
// the database's reads of rows. It is nil if the settings keep nothing back.
func NewGuard(
	db *source.Database, settings tideline.Pipeline, baseline Baseline, notes func() metadata.SourceNotes,
) *Guard {
	if !guardsAny(settings.Source) {
		return nil
	}
	baseline.Tables = maps.Clone(baseline.Tables)
	g := &Guard{db: db, settings: settings, baseline: baseline, notes: notes}
	g.passed.Store(&columnSets{})
	r := review{settings: settings, selection: schema.Select(settings.Source)}
	g.view.Store(&view{baseline.Changed, baseline.digest(), baseline.refused(), r.likenesses(baseline.Tables)})
	db.AddScreen(func(ctx context.Context, table schema.Table, at time.Time) error {
		return g.Check(ctx, table.Name, table.Columns, at)
	})
	return g
}

// Check returns a [tideline.SinkError] if a table's columns, as of a time, may not be
// delivered. It may first look at the source's schema, or wait for the next review.
func (g *Guard) Check(ctx context.Context, table string, columns []tideline.Column, at time.Time) error {
	if g == nil {
		return nil
	}
	if err := g.checkNames(ctx, table, columns, at); err != nil {
		return err
	}
	return g.checkOrigin(ctx, table, columns, at)
}

// checkNames looks at the schema for each name that is new to it.
func (g *Guard) checkNames(ctx context.Context, table string, columns []tideline.Column, at time.Time) error {
	if g.hasPassed(table, columns) {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.hasPassed(table, columns) {
		return nil
	}
	if doubts := g.doubts(table, columns); len(doubts) > 0 {
		// An earlier look can refuse a name, but only one after its record can pass it.
		if err := g.refusal(doubts); err != nil && time.Since(g.looked) < refusalLife {
			return err
		}
		if err := g.look(ctx); err != nil {
			return sink.Transient(err,
				"table %q has a new name or column, and the source's schema cannot be read to check it", table)
		}
		if err := g.refusal(g.doubts(table, columns)); err != nil {
			return err
		}
		if err := g.checkFormerName(table, columns, at); err != nil {
			return err
		}
	}
	passed := maps.Clone(*g.passed.Load())
	set := make(map[string]bool, len(columns))
	maps.Copy(set, passed[table])
	for _, column := range columns {
		set[column.Name] = true
	}
	passed[table] = set
	g.passed.Store(&passed)
	return nil
}

func (g *Guard) hasPassed(table string, columns []tideline.Column) bool {
	set, passed := (*g.passed.Load())[table]
	for i := 0; passed && i < len(columns); i++ {
		passed = set[columns[i].Name]
	}
	return passed
}

// doubts returns the names that neither the baseline nor an earlier check vouches for.
func (g *Guard) doubts(table string, columns []tideline.Column) (doubts []Name) {
	set, passed := (*g.passed.Load())[table]
	if !passed && !g.baseline.trusts(table, "") {
		doubts = append(doubts, Name{Table: table})
	}
	for _, column := range columns {
		if !set[column.Name] && !g.baseline.trusts(table, column.Name) {
			doubts = append(doubts, Name{Table: table, Column: column.Name})
		}
	}
	return doubts
}

func (g *Guard) look(ctx context.Context) error {
	outline, err := g.db.Outline(ctx)
	if err != nil {
		return err
	}
	g.lookout, g.looked = newLookout(g.settings, outline), time.Now()
	g.outline = outline
	r := review{settings: g.settings, selection: g.lookout.selection, outline: outline, last: g.baseline}
	next := Baseline{Through: outline.At, Tables: r.tables()}
	if !g.baseline.Through.IsZero() {
		next.Exposures = r.exposures()
	}
	v, notes := *g.view.Load(), g.notes()
	if v.isReviewed(notes) {
		r.last.Moves = nil
	}
	next.Moves = r.judge(r.findMoves(nil), next.Exposures)
	v.at, v.refused = outline.At, next.refused()
	if len(r.altered()) > 0 {
		v.digest, v.likenesses = next.digest(), r.likenesses(next.Tables)
	}
	g.baseline = next
	g.view.Store(&v)
	return nil
}

func (g *Guard) refusal(doubts []Name) error {
	for _, n := range doubts {
		if vanished, ok := g.lookout.suspect(n.Table, n.Column); ok {
			return &tideline.SinkError{
				Class: tideline.NeedsOperator,
				Table: n.Table,
				Hint:  Exposure{n, vanished}.String(),
			}
		}
	}
	return nil
}
