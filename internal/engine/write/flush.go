package write

import (
	"context"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is sink.flushInterval. A write that has succeeded is then only accepted.
// Whoever would record it takes a receipt, and records it once that is stored.

const (
	// A flush that something waits for begins once no write has come for a lull, since
	// it would otherwise cut files short for little gain. It waits at most this part of the interval.
	lull        = 100 * time.Millisecond
	hurriedPart = 6
	// flushTimeout is for all that an interval has gathered, so sink.timeout does not bound it.
	flushTimeout = 15 * time.Minute
)

// A Receipt stands for all that the sink had accepted when it was taken. Receipts are stored
// in the order of their taking. A nil Receipt is stored.
type Receipt struct {
	stored chan struct{}
	due    time.Time
	// hurried has a value if something waits for it, and forced if that has little time.
	hurried, forced chan struct{}
}

// IsStored reports whether the changes are durable.
func (r *Receipt) IsStored() bool {
	if r == nil {
		return true
	}
	select {
	case <-r.stored:
		return true
	default:
		return false
	}
}

// Stored is closed once the changes are durable.
func (r *Receipt) Stored() <-chan struct{} { return r.stored }

// Hurry has the changes stored well before the interval is over.
func (r *Receipt) Hurry() {
	if r != nil {
		wait.Nudge(r.hurried)
	}
}

// Force has the changes stored now.
func (r *Receipt) Force() {
	if r != nil {
		wait.Nudge(r.forced)
	}
}

// Wait hurries the changes, and returns nil once they are durable.
func (r *Receipt) Wait(ctx context.Context) error {
	if r == nil {
		return nil
	}
	r.Hurry()
	select {
	case <-r.stored:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// A flusher has the sink store what it has accepted, one receipt at a time.
type flusher struct {
	sink     *Sink
	interval time.Duration
	// begun has a value when there is a new open receipt.
	begun chan struct{}

	mu sync.Mutex
	// open is the receipt that the next flush stands for, or nil. takenAt is when it was last taken.
	open    *Receipt
	takenAt time.Time
	trouble metadata.Trouble
}

// Receipt returns one for the writes that have succeeded so far.
func (w *Writer) Receipt() *Receipt {
	f := w.flusher
	if f.interval == 0 {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.takenAt = time.Now()
	if f.open == nil {
		f.open = &Receipt{
			stored:  make(chan struct{}),
			due:     f.takenAt.Add(f.interval),
			hurried: make(chan struct{}, 1),
			forced:  make(chan struct{}, 1),
		}
		wait.Nudge(f.begun)
	}
	return f.open
}

func (f *flusher) keepFlushing(ctx context.Context) {
	for {
		select {
		case <-f.begun:
		case <-ctx.Done():
			return
		}
		f.mu.Lock()
		r := f.open
		f.mu.Unlock()
		f.awaitTurn(ctx, r)
		f.mu.Lock()
		f.open = nil
		f.mu.Unlock()
		if f.flush(ctx) != nil {
			return
		}
		close(r.stored)
	}
}

// awaitTurn returns when the receipt's flush is to begin.
func (f *flusher) awaitTurn(ctx context.Context, r *Receipt) {
	due, hurried := r.due, false
	for {
		next := due
		if hurried {
			f.mu.Lock()
			next = soonest(due, f.takenAt.Add(lull))
			f.mu.Unlock()
		}
		if !next.After(time.Now()) {
			return
		}
		select {
		case <-time.After(time.Until(next)):
		case <-r.hurried:
			hurried = true
			due = soonest(due, time.Now().Add(f.interval/hurriedPart))
		case <-r.forced:
			return
		case <-ctx.Done():
			return
		}
	}
}

// flush goes on trying until it succeeds or ctx ends.
func (f *flusher) flush(ctx context.Context) error {
	began := time.Now()
	for failures := 1; ctx.Err() == nil; failures++ {
		limited, cancel := context.WithTimeout(ctx, flushTimeout)
		err := f.sink.guard(limited, flushIfBuffered)
		cancel()
		if err == nil {
			f.setTrouble(metadata.Trouble{})
			return nil
		}
		if ctx.Err() == nil {
			failure := &Failure{SinkError: sink.Classify(err)}
			f.sink.metrics.SinkError(ctx, failure.Class)
			f.sink.journal.failed(failure)
			problem := Describe("the sink cannot store what it has", failure)
			f.setTrouble(metadata.Trouble{Problem: problem, Since: began})
			_ = wait.Sleep(ctx, max(wait.Backoff(failures, firstProbe, operatorBackoff), failure.RetryAfter))
		}
	}
	return ctx.Err()
}

func flushIfBuffered(ctx context.Context, opened tideline.Sink) error {
	if buffered, ok := opened.(tideline.BufferedSink); ok {
		return buffered.Flush(ctx)
	}
	return nil
}

func (f *flusher) setTrouble(trouble metadata.Trouble) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.trouble = trouble
}

func (f *flusher) currentTrouble() metadata.Trouble {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.trouble
}
