package lane

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
	"github.com/tideline-cdc/tideline/internal/writer"
)

// This file moves express's runs to queues and to the dead letters, and brings
// their keys back.

const (
	// While a healthy queue drains, new changes wait in memory. Were they appended,
	// a busy key's or table's queue would never be empty, and it would never come
	// back. A queue that stands still this long gets them after all, and so does a
	// table's that is long: other tables need the room.
	drainPatience  = 2 * time.Second
	longTableQueue = 5000
	// spillPace makes a held key or table cost a commit for many changes, not for each.
	spillPace = 50 * time.Millisecond
)

// A spill is runs that are behind queues, sorted by what becomes of them.
type spill struct {
	// stored runs are in their queues. The first change of each of lettered is a
	// dead letter. The queues of returned have gone.
	stored, lettered, returned, waiting []*run
}

// A headWatch is when a queue's head was last seen to move.
type headWatch struct {
	head  int64
	since time.Time
}

func (e *Express) keepSpilling(ctx context.Context) {
	defer close(e.spillerDone)
	watches := make(map[string]headWatch)
	for await(ctx, e.spillDue) == nil {
		e.mu.Lock()
		runs := e.behind
		e.behind = nil
		e.mu.Unlock()
		s, err := e.spill(ctx, runs, watches)
		if err != nil {
			if ctx.Err() == nil {
				e.fail(err)
			}
			return
		}
		pressed := len(s.lettered) > 0 || len(s.stored) >= writer.MaxChanges ||
			slices.ContainsFunc(s.stored, func(r *run) bool { return len(r.Changes) == writer.MaxChanges })
		if e.finishSpill(s); !pressed {
			_ = wait.Sleep(ctx, spillPace) // the loop sees a stop
		}
	}
}

func (e *Express) finishSpill(s spill) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, r := range s.stored {
		e.handOver(r, len(r.Changes))
	}
	for _, r := range s.lettered {
		if r.Failures = 0; !e.handOver(r, r.Sent+1) {
			e.route(r)
		}
	}
	for _, r := range s.returned {
		e.route(r)
	}
	if e.behind = append(e.behind, s.waiting...); len(e.behind) > 0 {
		wait.Nudge(e.spillDue)
	}
	e.submit()
}

// spill touches only its arguments: the runs are sealed, and occupy their keys.
func (e *Express) spill(ctx context.Context, runs []*run, watches map[string]headWatch) (s spill, err error) {
	var writes []keyqueue.Write
	store := func(r *run, route metadata.Route, failure *metadata.Failure) {
		s.stored = append(s.stored, r)
		for _, change := range r.Changes[r.Sent:] {
			writes = append(writes, keyqueue.Write{Change: change, Route: route, Failure: failure})
		}
	}
	following := make(map[string][]*run)
	for _, r := range runs {
		switch r.Verdict {
		case writer.ChangeRefused:
			s.lettered = append(s.lettered, r)
		case writer.TableRefused:
			store(r, metadata.ToTable, new(keyqueue.FailureOf(r.Verdict, r.Failure, 1)))
		case writer.KeyRefused, writer.Suspected:
			store(r, metadata.ToKey, new(keyqueue.FailureOf(r.Verdict, r.Failure, r.Failures)))
		default:
			hash := e.queueBefore(r)
			following[hash] = append(following[hash], r)
		}
	}
	queues, err := e.queues.Store.KeyStatuses(ctx, e.queues.Pipeline.Pipeline, slices.Collect(maps.Keys(following)))
	if err != nil {
		return s, err
	}
	maps.DeleteFunc(watches, func(_ string, w headWatch) bool { return time.Since(w.since) > time.Minute })
	for hash, runs := range following {
		queue, exists := queues[hash]
		switch {
		case !exists:
			s.returned = append(s.returned, runs...)
			if table := runs[0].Changes[0].Table; hash == e.queues.Pipeline.TableHash(table) {
				e.queues.Writer.ReleaseTable(table) // the drainer may be another worker's
			}
		case isDraining(queue, watches), e.origin == writer.FromTableQueue && e.queues.Writer.HeldTable(queue.Table) != nil:
			// The changes of a held table's page are stored already.
			s.waiting = append(s.waiting, runs...)
		case queue.IsTable():
			for _, r := range runs {
				store(r, metadata.ToTable, nil)
			}
		default:
			store(runs[0], metadata.ToKey, nil)
		}
	}
	if len(s.returned) > 0 {
		if _, err := e.queues.Recount(ctx); err != nil {
			return s, err
		}
	}
	for entries := range e.queues.Commits(writes) {
		if err := e.queues.Hold(ctx, entries); err != nil {
			return s, err
		}
	}
	return s, e.setAside(ctx, s.lettered)
}

// queueBefore returns the hash of the queue that a run must follow.
func (e *Express) queueBefore(r *run) string {
	if table, _ := e.queues.Behind(r.Changes[0]); table && e.origin == writer.FromStream {
		return e.queues.Pipeline.TableHash(r.Changes[0].Table)
	}
	return e.queues.Pipeline.KeyHash(r.Row)
}

func isDraining(queue metadata.KeyStatus, watches map[string]headWatch) bool {
	if queue.ErrorClass != "" || queue.IsTable() && queue.Depth() > longTableQueue {
		return false
	}
	if watches[queue.Hash].head != queue.Head {
		watches[queue.Hash] = headWatch{queue.Head, time.Now()}
	}
	return time.Since(watches[queue.Hash].since) < drainPatience
}

func (e *Express) setAside(ctx context.Context, runs []*run) error {
	for len(runs) > 0 {
		var letters []metadata.Letter
		for bytes := 0; len(runs) > 0 && len(letters) < keyqueue.MaxHoldChanges && bytes < writer.MaxBytes; runs = runs[1:] {
			change := runs[0].Changes[runs[0].Sent]
			letters = append(letters, metadata.Letter{Item: metadata.ItemOf(&change.Change), Reason: metadata.Refused, Cause: runs[0].Failure.Error()})
			bytes += change.Size()
		}
		committing, cancel := context.WithTimeout(context.WithoutCancel(ctx), checkpoint.CommitTimeout)
		err := e.queues.Store.AddDeadLetters(committing, e.queues.Pipeline.Term, letters)
		if cancel(); err != nil {
			return err
		}
	}
	return nil
}
