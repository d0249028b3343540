package monitor

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/drift"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/status"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// reviewInterval is how often the source's schema is held against the pipeline,
	// by whichever worker first finds that due.
	reviewInterval = 10 * time.Second
	// A review lists the source's operations, and Spanner allows a project five admin
	// calls a second. Many pipelines take turns, so that together they make two.
	reviewSpacing = 500 * time.Millisecond
)

// isReviewDue reports whether the survey at a time is the one nearest to the end of
// the interval, or a later one.
func isReviewDue(last, at time.Time, pipelines int) bool {
	return at.Sub(last) >= max(reviewInterval-status.PulseInterval/2, time.Duration(pipelines)*reviewSpacing)
}

// takeReviewTurn has this worker make the next review, if that is due and no other
// has taken it. It counts the pipelines of the metadata database, or of this worker
// if those are more. After a failure the next survey tries again.
func (w *watch) takeReviewTurn(ctx context.Context, store *metadata.Store, survey *metadata.Survey) {
	last := survey.Notes.ReviewedAt
	if !isReviewDue(last, survey.At, len(w.monitor.Statuses())) {
		return
	}
	pipelines, err := store.CountActive(ctx)
	if err != nil || !isReviewDue(last, survey.At, pipelines) {
		return
	}
	taken := false
	err = store.UpdateNotes(ctx, survey.Pipeline.Term, func(n *metadata.Notes) {
		taken = n.ReviewedAt.Equal(last)
		if taken {
			n.ReviewedAt = survey.At
		}
	})
	if err == nil && taken {
		wait.Nudge(w.review)
	}
}

// A reviewer keeps its client of the source for as long as the term lasts.
type reviewer struct {
	term metadata.Term
	db   *source.Database
}

func (r *reviewer) close() {
	if r.db != nil {
		r.db.Close()
	}
}

// keepReviewing goes on after a failure: a source that cannot be read stops the
// stream too, which shows.
func (w *watch) keepReviewing(ctx context.Context) {
	var r reviewer
	defer r.close()
	for {
		select {
		case <-w.review:
		case <-ctx.Done():
			return
		}
		reviewing, cancel := context.WithTimeout(ctx, time.Minute)
		store, err := w.monitor.pool.Store(reviewing, w.ref.Metadata)
		if err == nil {
			err = r.review(reviewing, store, w.ref.Pipeline)
		}
		if cancel(); err != nil && ctx.Err() == nil {
			w.logger.Debug("the source's schema could not be reviewed", "error", err)
		}
	}
}

func (r *reviewer) review(ctx context.Context, store *metadata.Store, name string) error {
	p, notes, err := store.Glance(ctx, name)
	if err != nil || p.State != metadata.Running && p.State != metadata.Paused {
		return err
	}
	if p.Term != r.term {
		db, err := source.Open(ctx, p.Settings.Source)
		if err != nil {
			return err
		}
		r.close()
		*r = reviewer{p.Term, db}
	}
	stored, err := drift.Load(ctx, store, name)
	if err != nil {
		return err
	}
	p.Settings.Name = name
	next, _, err := drift.Review(ctx, r.db, p.Settings, stored.Baseline)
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

func finishedBackfills(ctx context.Context, store *metadata.Store, name string, begun map[string]time.Time) (map[string]time.Time, error) {
	if len(begun) == 0 {
		return nil, nil
	}
	tasks, err := store.Loose(ctx, name)
	maps.DeleteFunc(begun, func(table string, _ time.Time) bool {
		return slices.ContainsFunc(tasks, func(t metadata.PartitionStatus) bool { return t.SnapshotTable == table && t.IsUnfinishedSnapshot() })
	})
	return begun, err
}
