package drift

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file is about a column that is added with a default. Spanner writes that to
// each row and streams the updates, so a replica needs nothing more. But the column
// cannot be read until all rows have it. A row that is copied meanwhile lacks it, and
// hides the earlier update from the replica.

// RecordEarlyCopies has the database add to [Baseline.CopiedWithout] before it
// reads rows that lack such a column.
func RecordEarlyCopies(db *source.Database, store *metadata.Store, term metadata.Term) {
	var recorded sync.Map
	db.AddScreen(func(ctx context.Context, table schema.Table, _ time.Time) error {
		for _, column := range table.Filling {
			name := Name{Table: table.Name, Column: column}
			if _, done := recorded.Load(name); done {
				continue
			}
			if err := recordEarlyCopy(ctx, store, term, name); err != nil {
				return err
			}
			recorded.Store(name, true)
		}
		return nil
	})
}

// recordEarlyCopy reads what it stored, since a review may have got in between.
func recordEarlyCopy(ctx context.Context, store *metadata.Store, term metadata.Term, name Name) error {
	for {
		stored, err := Load(ctx, store, term.Pipeline)
		if err != nil || slices.Contains(stored.CopiedWithout, name) {
			return err
		}
		next := stored.Baseline
		next.CopiedWithout = append(next.CopiedWithout, name)
		if err := stored.Replace(ctx, store, term, next, func(*metadata.Notes) {}); err != nil {
			return err
		}
	}
}

// earlyCopies adds a cause for each such column that can now be read, and returns those that cannot yet.
func (r *review) earlyCopies(next Baseline, causes map[string][]cause) (waiting []Name) {
	for _, n := range r.last.CopiedWithout {
		if slices.Contains(next.Tables[n.Table].Delivered, n.Column) {
			reason := "rows were copied while column " + n.Column + " was getting its default"
			causes[n.Table] = append(causes[n.Table], cause{reason, false, r.outline.At})
		} else if slices.Contains(r.outline.Tables[n.Table].Filling, n.Column) {
			waiting = append(waiting, n)
		}
	}
	return waiting
}
