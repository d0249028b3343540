package reshape

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file remembers what a replica may still hold of what the settings now keep
// back. A backfill overwrites its live rows. Those that sink.softDelete has marked
// are not in the source, so their values are erased.

// A debt is what has yet to be done to a replica. Its tables are by name in lower case.
type debt struct {
	// Stale are the tables whose backfill has not been ordered.
	Stale []string `json:"stale,omitempty"`
	// Marked has the tables whose marked rows are to be erased, with their newly masked columns.
	Marked map[string][]string `json:"marked,omitempty"`
	// CopiedAt is the time that the last backfill reads.
	CopiedAt time.Time `json:"copiedAt,omitzero"`
}

// owe returns the debt of a replica that goes from one state to the next.
func owe(old, next state, softDelete bool) debt {
	d := debt{Stale: slices.Clone(old.Debt.Stale), Marked: make(map[string][]string), CopiedAt: old.Debt.CopiedAt}
	maps.Copy(d.Marked, old.Debt.Marked)
	delivered := schema.Select(tideline.Source{Tables: old.Delivered})
	rotated := old.Key != "" && old.Key != next.Key
	for table, now := range next.Tables {
		was := old.Tables[table]
		masked := now.newlyMasked(was)
		hidesValues := len(masked) > 0 || excludesMore(now.Columns, was.Columns)
		hidesRows := now.Where != "" && now.Where != was.Where
		if delivered.Table(table) && (hidesValues || hidesRows || rotated && now.hashes()) {
			d.Stale = append(d.Stale, table)
		}
		if hidesValues && softDelete {
			d.Marked[table] = sortedSet(slices.Concat(d.Marked[table], masked))
		}
	}
	d.Stale = sortedSet(d.Stale)
	return d
}

func sortedSet(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

func (f form) hashes() bool {
	return slices.Contains(slices.Collect(maps.Values(f.Mask)), tideline.MaskHash)
}

func (f form) newlyMasked(old form) (columns []string) {
	for column, mask := range f.Mask {
		if mask != old.Mask[column] {
			columns = append(columns, schema.MaskedColumn(column))
		}
	}
	return columns
}

func excludesMore(now, old tideline.Filter) bool {
	hasOthers := func(names, known []string) bool {
		return slices.ContainsFunc(names, func(name string) bool { return !schema.Among(known, name) })
	}
	includesLess := len(now.Include) > 0 && (len(old.Include) == 0 || hasOthers(old.Include, now.Include))
	return includesLess || hasOthers(now.Exclude, old.Exclude)
}

// An Order begins a backfill of the named tables, and returns the time that it reads.
type Order func(tables []string) (time.Time, error)

// Refill has the backfills ordered that the replica is owed, if there are any.
func Refill(ctx context.Context, store *metadata.Store, p *metadata.Pipeline, order Order) error {
	s, fact, err := load(ctx, store, p)
	if err != nil || len(s.Debt.Stale) == 0 {
		return err
	}
	at, err := order(s.Debt.Stale)
	if err != nil {
		return err
	}
	s.Debt.Stale, s.Debt.CopiedAt = nil, at
	return store.ReplaceFact(ctx, p.Term, fact, s.text())
}

// An Erase empties a table's marked rows of the columns named, and of those that are excluded.
type Erase func(table string, columns []string) error

// EraseMarked reports whether the replica is owed no more erasing. That is final only
// once the backfills are over and the stream has come as far, since until then a row
// can be marked with its old values. With early, it erases what it can before.
func EraseMarked(
	ctx context.Context, store *metadata.Store, p *metadata.Pipeline, early bool, erase Erase,
) (done bool, err error) {
	s, fact, err := load(ctx, store, p)
	if err != nil || len(s.Debt.Marked) == 0 {
		return err == nil, err
	}
	now, notes, err := store.PipelineWithNotes(ctx, p.Pipeline)
	if err != nil {
		return false, err
	}
	final := len(s.Debt.Stale) == 0 && now.Watermark.After(s.Debt.CopiedAt)
	for table := range notes.Backfills {
		if _, owed := s.Debt.Marked[strings.ToLower(table)]; owed {
			final = false
		}
	}
	if !final && !early {
		return false, nil
	}
	for table, columns := range s.Debt.Marked {
		if err := erase(table, columns); err != nil {
			return false, err
		}
	}
	if !final {
		return false, nil
	}
	s.Debt.Marked = nil
	err = store.ReplaceFact(ctx, p.Term, fact, s.text())
	return err == nil, err
}
