package replica

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// maxAttempts bounds a write that keeps losing races; it then fails as transient.
	maxAttempts = 25
	// Trying again at once would keep a contended row hot.
	firstRacePause, lastRacePause = 2 * time.Millisecond, 500 * time.Millisecond
	// repairReads is how many tables one write reads from the source at once.
	repairReads = 8
)

// Rules are what a pipeline's settings say about writing its replica.
type Rules struct {
	env        sink.Env
	rename     Rename
	softDelete bool
	// leftOut is nil if the pipeline delivers every column.
	leftOut *leftOut
}

// NewRules returns the rules of a sink.
func NewRules(env sink.Env, config tideline.SinkConfig) Rules {
	rules := Rules{env: env, rename: config.Rename, softDelete: config.SoftDelete}
	if env.CutsColumns {
		rules.leftOut = &leftOut{source: env.Source}
	}
	return rules
}

// An Attempt writes rows, each atomically with its version, and returns those
// that it did not write: rows that it marked Missing, and any to try again. It
// leaves no transaction open. For a write that is [sink.Env.Atomic], it writes
// and returns either all the rows or none.
type Attempt func(ctx context.Context, rows []*Row) (left []*Row, err error)

// Apply writes changes through attempt, and repairs the rows that it finds missing.
func (r Rules) Apply(ctx context.Context, changes []tideline.Change, attempt Attempt) error {
	rows, err := r.rowsOf(ctx, changes)
	for n := 1; len(rows) > 0 && err == nil; n++ {
		if n > maxAttempts {
			return sink.Transient(nil, "another writer keeps changing the same rows of table %q", rows[0].Target)
		}
		rows, err = attempt(ctx, rows)
		outdated, isOutdated := errors.AsType[*Outdated](err)
		renamed, isRenamed := errors.AsType[*Renamed](err)
		switch {
		case isRenamed:
			changes, err = r.readRenamed(ctx, changes, renamed)
			if err == nil {
				rows, err = r.rowsOf(ctx, changes)
			}
		case isOutdated: // versions make it harmless to begin again
			changes = outdated.convert(changes)
			rows, err = r.rowsOf(ctx, changes)
		case err != nil || len(rows) == 0:
		case slices.ContainsFunc(rows, func(row *Row) bool { return row.Missing }):
			err = r.repairMissing(ctx, changes, rows)
		case wait.Sleep(ctx, wait.Backoff(n, firstRacePause, lastRacePause)) != nil:
			err = sink.Transient(ctx.Err(), "another writer keeps changing the same rows of table %q", rows[0].Target)
		}
	}
	return err
}

func (r Rules) rowsOf(ctx context.Context, changes []tideline.Change) ([]*Row, error) {
	rows, err := r.Group(changes)
	if err != nil || r.leftOut == nil {
		return rows, err
	}
	return rows, r.leftOut.clearIn(ctx, rows)
}

// repairMissing reads a table's rows together: without a snapshot, the first
// update of every old row is a repair.
func (r Rules) repairMissing(ctx context.Context, changes []tideline.Change, rows []*Row) error {
	missing := make(map[string][]*Row)
	for _, row := range rows {
		if row.Missing && row.repaired {
			return sink.Transient(nil, "a row of table %q was read for repair at a time before its update", row.Table)
		} else if row.Missing {
			missing[row.Table] = append(missing[row.Table], row)
		}
	}
	at := r.readTime(changes)
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(repairReads)
	for table, rows := range missing {
		reads.Go(func() error { return r.repairTable(ctx, table, rows, at) })
	}
	return reads.Wait()
}

func (r Rules) repairTable(ctx context.Context, table string, rows []*Row, at time.Time) error {
	keys := make([]tideline.Key, len(rows))
	for i, row := range rows {
		keys[i] = row.Key
	}
	read, err := r.Read(ctx, table, keys, at)
	cells := parser{soft: r.softDelete}
	for i := 0; i < len(rows) && err == nil; i++ {
		var whole step
		whole, err = cells.parse(&read[i], len(rows)-i)
		if err == nil {
			rows[i].repair(whole)
		}
	}
	return err
}

// Read returns the source's rows as they were at a time, or as they are if that
// is zero or too long ago.
func (r Rules) Read(ctx context.Context, table string, keys []tideline.Key, at time.Time) ([]tideline.Change, error) {
	if len(keys) == 0 {
		return nil, nil
	}
	rows, err := r.read(ctx, table, keys, at)
	if _, classed := errors.AsType[*tideline.SinkError](err); err != nil && !classed {
		return nil, sink.Transient(err,
			"the target lacks an updated row of table %q, and reading it from the source failed", table)
	}
	for i := range rows {
		rows[i].Snapshot, rows[i].Partial = true, false
	}
	return rows, err
}

func (r Rules) read(ctx context.Context, table string, keys []tideline.Key, at time.Time) ([]tideline.Change, error) {
	if at.IsZero() {
		return r.env.Source.ReadRows(ctx, table, keys)
	}
	rows, err := r.env.Source.ReadRowsAt(ctx, table, keys, at)
	if !errors.Is(err, sink.ErrTooOld) {
		return rows, err
	}
	rows, err = r.env.Source.ReadRows(ctx, table, keys)
	if err != nil || r.env.ReadAhead == nil {
		return rows, err
	}
	return rows, r.env.ReadAhead(ctx, rows[0].CommitTime)
}

// repair replaces the row's changes by the source's row, which includes them.
func (r *Row) repair(whole step) {
	later := slices.DeleteFunc(r.steps, func(s step) bool { return !s.CommitTime.After(whole.CommitTime) })
	r.steps = append([]step{whole}, later...)
	r.Missing, r.repaired = false, true
}
