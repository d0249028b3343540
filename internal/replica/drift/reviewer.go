package drift

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// A Reviewer holds a running pipeline against its source's schema, and stores what it
// finds. It keeps its client of the source for as long as the term lasts.
type Reviewer struct {
	// Open makes that client.
	Open func(context.Context, tideline.Source) (Source, error)

	term metadata.Term
	db   Source
}

// NewReviewer returns one of real databases.
func NewReviewer() *Reviewer {
	return &Reviewer{Open: func(ctx context.Context, config tideline.Source) (Source, error) {
		return source.Open(ctx, config)
	}}
}

// Close closes that client.
func (r *Reviewer) Close() {
	if r.db != nil {
		r.db.Close()
	}
}

// Review looks once.
func (r *Reviewer) Review(ctx context.Context, store *metadata.Store, name string) error {
	p, notes, err := store.PipelineWithNotes(ctx, name)
	if err != nil || p.State != metadata.Running && p.State != metadata.Paused {
		return err
	}
	if p.Term != r.term {
		db, err := r.Open(ctx, p.Settings.Source)
		if err != nil {
			return err
		}
		r.Close()
		r.term, r.db = p.Term, db
	}
	stored, err := Load(ctx, store, name)
	if err != nil {
		return err
	}
	p.Settings.Name = name
	next, _, err := Review(ctx, r.db, p.Settings, stored.Baseline)
	if err != nil {
		return err
	}
	filled, err := finishedBackfills(ctx, store, name, notes.Backfills)
	if err != nil || len(filled) == 0 && next.Equal(stored.Baseline) {
		return err
	}
	for table, at := range filled {
		next.Filled(table, at)
	}
	return stored.Replace(ctx, store, p.Term, next, func(n *metadata.Notes) {
		maps.DeleteFunc(n.Backfills, func(table string, at time.Time) bool { return filled[table].Equal(at) })
	})
}

func finishedBackfills(
	ctx context.Context, store *metadata.Store, name string, begun map[string]time.Time,
) (map[string]time.Time, error) {
	if len(begun) == 0 {
		return nil, nil
	}
	tasks, err := store.Unassigned(ctx, name)
	maps.DeleteFunc(begun, func(table string, _ time.Time) bool {
		return slices.ContainsFunc(tasks, func(t metadata.PartitionStatus) bool {
			return t.SnapshotTable == table && t.IsUnfinishedSnapshot()
		})
	})
	return begun, err
}
