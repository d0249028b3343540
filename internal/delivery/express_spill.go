package delivery

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
)

// This file moves express's keys to their queues, and brings them back.

const (
	// While a healthy queue drains, the key's new changes wait in memory. Were
	// they appended, a hot key's queue would never be empty and the key would
	// never come back. A queue that stands still this long gets them after all.
	drainPatience = 2 * time.Second
	drainPoll     = 50 * time.Millisecond
)

type spiller struct {
	// queued has the keys that may have a queue. Their runs go behind it, until
	// a strong read shows it empty.
	queued map[rowcodec.RowID]*queueWatch
	// behind are the runs that occupy such keys.
	behind []*run
	// reserved counts the runs in behind, or being spilled, that have hold set.
	reserved  int
	spilling  bool
	spilled   chan spilled
	nextSpill time.Time
	// foreign is the last list that noticeForeign saw.
	foreign *[]rowcodec.RowID
}

// A queueWatch is when a queue's head was last seen to move.
type queueWatch struct {
	head  int64
	since time.Time
	// untouched is true of a foreign queue until a run goes behind it.
	untouched bool
}

// spilled sorts the runs of one spill by what became of them.
type spilled struct {
	enqueued, returned, waiting []*run
	err                         error
}

// reload learns which keys have queues. Nothing may be in flight.
func (e *express) reload(ctx context.Context) error {
	keys, err := e.ledger.hub.pressure.recount(ctx)
	if err != nil {
		return err
	}
	e.queued = make(map[rowcodec.RowID]*queueWatch, len(keys))
	for _, key := range keys {
		e.queued[rowcodec.RowOf(key.Table, key.KeyJSON)] = new(queueWatch)
	}
	return nil
}

// noticeForeign makes way for the queues that an operator has begun, so that a
// repair gets its key's turn even if the key is hot.
func (e *express) noticeForeign() {
	latest := e.ledger.hub.pressure.foreign.Load()
	if latest == e.foreign {
		return
	}
	e.foreign = latest
	// Most are other partitions' keys, which no run here will ever clear.
	maps.DeleteFunc(e.queued, func(row rowcodec.RowID, w *queueWatch) bool { return w.untouched })
	for _, row := range *latest {
		if e.queued[row] == nil {
			e.queued[row] = &queueWatch{untouched: true}
		}
	}
}

// hold sends a run to a new queue, unless too many keys are held already.
func (e *express) hold(r *run, f *failure) bool {
	if !e.ledger.hub.pressure.reserve() {
		return false
	}
	e.reserved++
	// The count stays zero: the run failed as a whole, which says nothing yet
	// of its first change, and only a change that has failed can be skipped.
	r.hold = &metadata.Failure{Problem: f.problem(), Class: f.Class, Held: true, At: r.failedAt}
	e.queued[r.row] = new(queueWatch)
	e.behind, e.nextSpill = append(e.behind, r), time.Time{}
	return true
}

// startSpill starts a spill if one is due, and returns how long until one may be.
func (e *express) startSpill(ctx context.Context) time.Duration {
	if e.spilling || len(e.behind) == 0 {
		return time.Hour
	}
	if left := time.Until(e.nextSpill); left > 0 {
		return left
	}
	runs := e.behind
	watches := make([]*queueWatch, len(runs))
	for i, r := range runs {
		e.seal(r)
		watches[i] = e.queued[r.row]
	}
	e.behind, e.spilling = nil, true
	e.tasks.Go(func() { e.spilled <- e.spill(ctx, runs, watches) })
	return time.Hour
}

// spill runs beside the loop, and touches only its arguments and the ledger.
func (e *express) spill(ctx context.Context, runs []*run, watches []*queueWatch) (s spilled) {
	hub := e.ledger.hub
	hashes := make([]string, len(runs))
	for i, r := range runs {
		hashes[i] = hub.pipeline.KeyHash(r.row)
	}
	queues, err := hub.store.KeyStatuses(ctx, hub.pipeline.Pipeline, hashes)
	if err != nil {
		return spilled{err: err}
	}
	var changes []*rowcodec.Change
	failures := make(map[rowcodec.RowID]metadata.Failure)
	for i, r := range runs {
		queue, exists := queues[hashes[i]]
		switch {
		case r.hold != nil:
			failures[r.row] = *r.hold
		case !exists:
			s.returned = append(s.returned, r)
			continue
		case watches[i].draining(queue):
			s.waiting = append(s.waiting, r)
			continue
		}
		s.enqueued = append(s.enqueued, r)
		for _, entry := range r.entries {
			changes = append(changes, entry.change)
		}
	}
	keys, err := e.ledger.enqueueAll(ctx, changes, failures, nil)
	if s.err = err; err == nil && len(keys) > 0 {
		hub.pressure.add(len(failures), 0)
		s.err = e.admit(ctx, keys)
	}
	return s
}

func (w *queueWatch) draining(queue metadata.KeyStatus) bool {
	if queue.Head != w.head {
		w.head, w.since = queue.Head, time.Now()
	}
	return !queue.Held && queue.Failures == 0 && time.Since(w.since) < drainPatience
}

func (e *express) finishSpill(s spilled) error {
	if e.spilling = false; s.err != nil {
		return s.err
	}
	// Pacing makes a hot held key cost a commit for many changes, not for each.
	if !slices.ContainsFunc(e.behind, func(r *run) bool { return r.hold != nil }) && (len(s.waiting) > 0 || !anyFull(s.enqueued)) {
		e.nextSpill = time.Now().Add(drainPoll)
	}
	e.behind = append(e.behind, s.waiting...)
	for _, r := range s.returned {
		delete(e.queued, r.row)
		e.route(r)
	}
	for _, r := range s.enqueued {
		if r.hold != nil {
			e.reserved--
			e.ledger.hub.pressure.unreserve(1)
		}
		if err := e.handOver(r); err != nil {
			return err
		}
	}
	e.advance()
	if len(e.ready) == 0 && e.writes == 0 { // what failed is held now
		e.failedRounds = 0
		e.ledger.setProblem(&e.ledger.sinkProblem, metadata.Problem{})
	}
	return nil
}

func anyFull(runs []*run) bool {
	return slices.ContainsFunc(runs, func(r *run) bool { return len(r.entries) == maxWriteChanges })
}
