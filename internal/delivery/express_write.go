package delivery

import (
	"context"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is express's way to the sink, and its response to a failed write.

// startWrites starts the writes that are due, and returns how long until more may be.
func (e *express) startWrites(ctx context.Context) time.Duration {
	for len(e.ready) > 0 && e.writes < pipelineDepth {
		due := e.notBefore
		if lingered := e.readySince.Add(linger); e.writes > 0 && e.readyChanges < maxWriteChanges && lingered.After(due) {
			due = lingered
		}
		if left := time.Until(due); left > 0 {
			return left
		}
		runs, round := e.takeRuns(), e.failedRounds
		e.writes++
		e.tasks.Go(func() { e.written <- written{runs, e.write(ctx, runs), round} })
	}
	return time.Hour
}

func (e *express) takeRuns() []*run {
	n, changes, bytes, company := 0, 0, 0, len(e.ready)
	for _, r := range e.ready {
		if r.company > 0 {
			company = min(company, r.company)
		}
		if n > 0 && (n >= company || changes+len(r.entries) > maxWriteChanges || bytes+r.bytes > maxWriteBytes) {
			break
		}
		n, changes, bytes = n+1, changes+len(r.entries), bytes+r.bytes
		r.ready = false
		e.seal(r)
	}
	runs := slices.Clone(e.ready[:n])
	clear(e.ready[:n])
	e.ready, e.readyChanges = e.ready[n:], e.readyChanges-changes
	return runs
}

func (e *express) finishWrite(w written) error {
	e.writes--
	if w.failure != nil {
		e.retry(w)
		return nil //nolint:nilerr // a failed write is retried, and does not end the lane
	}
	if e.failedRounds > 0 {
		e.failedRounds = 0
		e.ledger.setProblem(&e.ledger.sinkProblem, metadata.Problem{})
	}
	for _, r := range w.runs {
		if err := e.handOver(r); err != nil {
			return err
		}
	}
	e.advance()
	return nil
}

// retry sends the runs of a failed write again in smaller company, so that a
// sick key comes to fail alone, and then holds that key.
func (e *express) retry(w written) {
	f, alone := w.failure, len(w.runs) == 1
	waiting, parts := len(e.ready), 2
	if f.stalled { // each step of the search costs a whole timeout
		parts = 16
	}
	for _, r := range w.runs {
		previous := r.failedAt
		r.company, r.failures, r.failedAt = (len(w.runs)+parts-1)/parts, r.failures+f.weight(), time.Now()
		if alone && e.ledger.hub.outlet.blames(f, r.failures, previous) && e.hold(r, f) {
			return
		}
		e.route(r)
	}
	if f.Class == tideline.BadChange && !alone {
		// Find the bad change first: the position waits for it.
		e.ready = slices.Concat(e.ready[waiting:], e.ready[:waiting])
		return
	}
	e.backOff(w)
}

func (e *express) backOff(w written) {
	// Writes that were out together fail together, and count once.
	if w.round == e.failedRounds {
		e.failedRounds++
	}
	longest := transientBackoff
	if w.failure.Class == tideline.NeedsOperator {
		longest = operatorBackoff
	}
	if until := time.Now().Add(max(wait.Backoff(e.failedRounds, firstBackoff, longest), w.failure.RetryAfter)); until.After(e.notBefore) {
		e.notBefore = until
	}
	if e.failedRounds > 1 || w.failure.stalled || w.failure.RetryAfter > checkpointInterval {
		e.ledger.setProblem(&e.ledger.sinkProblem, w.failure.problem())
	}
}
