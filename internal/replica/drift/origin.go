package drift

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is the guard's answer to a swap of names that no review has seen yet.
// A change that could as well be of a table with stricter settings passes only once
// it is known that the name had not changed hands by its commit time.

const (
	// lookSpacing bounds a worker's looks at the schema. All changes that wait share the next.
	lookSpacing = 500 * time.Millisecond
	// notesPoll is short beside the second in which a session reads its notes.
	notesPoll = 100 * time.Millisecond
	// reviewPatience is several reviews' time. After it, status says what is waited for.
	reviewPatience = time.Minute
)

// A view is what the guard knows of the tables as they were at a time. It is replaced, never modified.
type view struct {
	at         time.Time
	digest     string
	refused    []string
	likenesses map[string]likeness
}

// isReviewed reports whether a review has seen the same tables. Its verdict then
// replaces the guard's suspicion, since it has had the statements to go by.
func (v *view) isReviewed(notes metadata.SourceNotes) bool { return v.digest == notes.Digest }

func (g *Guard) checkOrigin(ctx context.Context, table string, columns []tideline.Column, at time.Time) (err error) {
	for waited := time.Duration(0); err == nil; {
		v, notes := g.view.Load(), g.notes()
		like := v.likenesses[table]
		// A twin that is gone since the last review may have left by a rename.
		_, hadTwin := slices.BinarySearch(notes.Twins, table)
		switch {
		case v.at.Before(notes.Changed): // there may be a new table like this one
			err = g.lookPast(ctx, notes.Changed)
		case schema.Among(notes.Refused, table), schema.Among(v.refused, table) && !v.isReviewed(notes):
			return &tideline.SinkError{Class: tideline.NeedsOperator, Table: table, Hint: fmt.Sprintf(
				"table %q is not delivered, since a rename has moved rows away from their settings; "+
					"`tideline status` says what to do", table)}
		case accepts(g.settings.Source, at):
			return nil
		case (like.twin || hadTwin) && !notes.Blind:
			if !notes.Seen.Before(at) {
				return nil
			}
			if waited >= reviewPatience {
				// The look ends the waiting if the twin came and went between two reviews.
				return sink.Transient(g.lookPast(ctx, at),
					"table %q waits for the list of the source's schema changes, to rule out "+
						"a swap of names; listing them fails, or a rename is under way", table)
			}
			waited += notesPoll
			err = wait.Sleep(ctx, notesPoll)
		case v.at.Before(at) && like.fits(columns):
			err = g.lookPast(ctx, at)
		default:
			return nil
		}
	}
	return sink.Transient(err, "the source's schema cannot be read, to rule out that table %q has swapped names", table)
}

// lookPast looks at the schema, unless another caller has since the given time.
func (g *Guard) lookPast(ctx context.Context, at time.Time) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.view.Load().at.Before(at) {
		return nil
	}
	if err := wait.Sleep(ctx, lookSpacing-time.Since(g.looked)); err != nil {
		return err
	}
	return g.look(ctx)
}
