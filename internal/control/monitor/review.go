package monitor

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// reviewInterval is how often the source's schema is compared with the pipeline,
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

// A Reviewer compares one pipeline with its source's schema, each time that it is asked.
type Reviewer interface {
	Review(ctx context.Context, store *metadata.Store, pipeline string) error
	Close()
}

// keepReviewing goes on after a failure: a source that cannot be read stops the
// stream too, which shows.
func (w *watch) keepReviewing(ctx context.Context) {
	r := w.NewReviewer()
	defer r.Close()
	for {
		select {
		case <-w.review:
		case <-ctx.Done():
			return
		}
		reviewing, cancel := context.WithTimeout(ctx, time.Minute)
		store, err := w.Store(reviewing, w.ref.Metadata)
		if err == nil {
			err = r.Review(reviewing, store, w.ref.Pipeline)
		}
		cancel()
		if err != nil && ctx.Err() == nil {
			w.logger.Debug("the source's schema could not be reviewed", "error", err)
		}
	}
}
