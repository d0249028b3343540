package replica

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const (
	// maxAttempts bounds a write that keeps losing races; it then fails as transient.
	maxAttempts = 25
	// repairReads is how many tables one write reads from the source at once.
	repairReads = 8
)

// An Attempt writes rows, each atomically with its version, and returns those
// that it did not write: rows that it marked Missing, and any to try again. It
// leaves no transaction open.
type Attempt func(ctx context.Context, rows []*Row) (left []*Row, err error)

// Apply writes changes through attempt, and repairs the rows that it finds missing.
func Apply(ctx context.Context, source sink.Source, rename Rename, changes []tideline.Change, attempt Attempt) error {
	rows, err := Group(changes, rename)
	if err != nil {
		return err
	}
	for n := 0; len(rows) > 0; n++ {
		if n == maxAttempts {
			return sink.Transient(nil, "another writer keeps changing the same rows of table %q", rows[0].Target)
		}
		if rows, err = attempt(ctx, rows); err != nil {
			return err
		}
		if err := repairMissing(ctx, source, rows); err != nil {
			return err
		}
	}
	return nil
}

// repairMissing reads a table's rows together: without a snapshot, the first
// update of every old row is a repair.
func repairMissing(ctx context.Context, source sink.Source, rows []*Row) error {
	missing := make(map[string][]*Row)
	for _, row := range rows {
		if row.Missing && row.repaired {
			return sink.Transient(nil, "a row of table %q was read for repair at a time before its update", row.Table)
		} else if row.Missing {
			missing[row.Table] = append(missing[row.Table], row)
		}
	}
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(repairReads)
	for table, rows := range missing {
		reads.Go(func() error { return repairTable(ctx, source, table, rows) })
	}
	return reads.Wait()
}

func repairTable(ctx context.Context, source sink.Source, table string, rows []*Row) error {
	keys := make([]tideline.Key, len(rows))
	for i, row := range rows {
		keys[i] = row.Key
	}
	read, err := source.ReadRows(ctx, table, keys)
	if _, classed := errors.AsType[*tideline.SinkError](err); err != nil && !classed {
		return sink.Transient(err, "the target lacks an updated row of table %q, and reading it from the source failed", table)
	}
	for i := 0; i < len(rows) && err == nil; i++ {
		err = rows[i].repair(read[i])
	}
	return err
}

// repair replaces the row's changes by the source's row, which includes them.
func (r *Row) repair(read tideline.Change) error {
	read.Snapshot, read.Partial = true, false
	whole, err := parse(&read)
	if err != nil {
		return err
	}
	later := slices.DeleteFunc(r.steps, func(s step) bool { return !s.CommitTime.After(read.CommitTime) })
	r.steps = append([]step{whole}, later...)
	r.Missing, r.repaired = false, true
	return nil
}
