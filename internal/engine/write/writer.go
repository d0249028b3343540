// Package write is the only caller of a pipeline's sink on a worker.
//
// It owns all pacing, blame and search. It fills each write from all partitions at the
// moment that a slot frees, finds the pace that the sink can take, and tells a sick sink
// from a bad table, key or change. Lanes and queues submit runs, and get verdicts back.
//
// A run's changes go in their order, and never in two writes at once. No write starts once
// the worker's leases are about to end.
package write

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/telemetry"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// Config is what a writer is made with.
type Config struct {
	Settings tideline.Pipeline
	// Serial allows one write at a time.
	Serial bool
	// Open is called when the sink is first needed, and again if it fails.
	Open func(context.Context) (tideline.Sink, error)
	// Decide, if not nil, has the last word on the changes of each write. Its
	// error counts as the sink's.
	Decide func(context.Context, []tideline.Change) ([]tideline.Change, error)
	// HeldKeys, if not nil, counts a table's keys that any worker has held. It must not wait.
	HeldKeys func(table string) int
	Metrics  telemetry.Pipeline
	Logger   *slog.Logger
}

// A Writer is safe for concurrent use.
type Writer struct {
	*Sink
	ctx     context.Context
	cancel  context.CancelFunc
	flusher *flusher

	mu     sync.Mutex
	policy *policy
	timer  *time.Timer
	wakeAt time.Time
	// No write starts after startBy, unless that is zero. endBy is when the leases end.
	startBy, endBy time.Time
	// failingSince is when the policy's failure began; slowedAt is the last SlowDown.
	failingSince, failedAt, slowedAt time.Time
	slowed                           *Failure
}

// New returns a writer. The caller must close it.
func New(config Config) *Writer {
	timeout := time.Duration(config.Settings.Sink.Timeout)
	deadLetters := config.Settings.OnBadChange == tideline.DeadLetter
	w := &Writer{Sink: newSink(config), policy: newPolicy(timeout, deadLetters, config.Serial)}
	if config.HeldKeys != nil {
		w.policy.heldKeys = config.HeldKeys
	}
	w.ctx, w.cancel = context.WithCancel(context.Background())
	w.flusher = &flusher{
		sink:     w.Sink,
		interval: time.Duration(config.Settings.Sink.FlushInterval),
		begun:    make(chan struct{}, 1),
	}
	go w.flusher.keepFlushing(w.ctx)
	w.timer = time.AfterFunc(time.Hour, func() { w.update(func(time.Time) { w.wakeAt = time.Time{} }) })
	return w
}

// Close ends the writes that are out, and closes the sink.
func (w *Writer) Close() error {
	w.cancel()
	w.timer.Stop()
	return w.close()
}

// A Client submits runs, and gets them back with their verdicts.
type Client struct {
	writer  *Writer
	settled func([]*Run)
	ctx     context.Context
	cancel  context.CancelFunc
}

// NewClient returns a client, which is withdrawn when ctx ends. settled is called on a
// goroutine of the writer's, perhaps on several at once, and never from within Submit.
// What it is told was sent is durable only once a [Writer.Receipt] says so.
func (w *Writer) NewClient(ctx context.Context, settled func([]*Run)) *Client {
	c := &Client{writer: w, settled: settled}
	c.ctx, c.cancel = context.WithCancel(ctx)
	return c
}

func isWithdrawn(r *Run) bool { return r.client.ctx.Err() != nil }

// Permit says until when writes may start, and by when they must be over. Zero is always.
func (w *Writer) Permit(startBy, endBy time.Time) {
	w.update(func(time.Time) {
		w.startBy, w.endBy = startBy, endBy
		w.policy.remove(isWithdrawn)
	})
}

// whileLeased ends a write with the leases. Whoever takes them over would otherwise
// write beside it, which only `sequencing: transaction` promises not to.
func (w *Writer) whileLeased(ctx context.Context, cancel context.CancelFunc) {
	for {
		w.mu.Lock()
		left := time.Until(w.endBy)
		w.mu.Unlock()
		if left <= 0 || wait.Sleep(ctx, left) != nil {
			break
		}
	}
	cancel()
}

// Submit hands runs over. It does not keep the slice.
func (c *Client) Submit(runs ...*Run) {
	for _, r := range runs {
		r.client = c
	}
	c.writer.update(func(now time.Time) {
		if c.ctx.Err() == nil {
			c.writer.policy.submit(runs, now)
		}
	})
}

// Withdraw drops the client's runs. Those in a write may still reach the sink.
func (c *Client) Withdraw() {
	c.cancel()
	c.writer.update(func(time.Time) { c.writer.policy.remove(isWithdrawn) })
}

// IsStuck reports whether none of the client's runs is in a write, and there is
// little hope that one will be delivered within the time.
func (c *Client) IsStuck(within time.Duration) bool {
	c.writer.mu.Lock()
	defer c.writer.mu.Unlock()
	p, owns := c.writer.policy, func(r *Run) bool { return r.client == c }
	if slices.ContainsFunc(p.inFlight, func(w *write) bool { return slices.ContainsFunc(w.runs, owns) }) {
		return false
	}
	for _, t := range p.tables {
		if slices.ContainsFunc(t.waiting, owns) {
			return true
		}
	}
	return p.setbacks > 1 && p.failure != nil && !p.failure.SlowDown || time.Until(p.notBefore()) > within
}

// Write returns once each run has its verdict, and what was sent is durable. After an
// error the runs must not be read.
func (w *Writer) Write(ctx context.Context, runs ...*Run) error {
	settled := make(chan int, len(runs))
	client := w.NewClient(ctx, func(runs []*Run) { settled <- len(runs) })
	defer client.cancel()
	client.Submit(runs...)
	for left := len(runs); left > 0; {
		select {
		case n := <-settled:
			left -= n
		case <-ctx.Done():
			client.Withdraw()
			return context.Cause(ctx)
		}
	}
	if slices.ContainsFunc(runs, func(r *Run) bool { return r.Sent > 0 }) {
		return w.Receipt().Wait(ctx)
	}
	return nil
}

// update changes the policy's state, and does what follows from that.
func (w *Writer) update(change func(now time.Time)) {
	if settled := w.step(change); len(settled) > 0 {
		go giveBack(settled)
	}
}

func (w *Writer) step(change func(now time.Time)) (settled []*Run) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Now()
	change(now)
	for w.ctx.Err() == nil && (w.startBy.IsZero() || now.Before(w.startBy)) {
		next, at := w.policy.next(now)
		if next == nil {
			if !at.IsZero() && (w.wakeAt.IsZero() || at.Before(w.wakeAt)) {
				w.wakeAt = at
				w.timer.Reset(at.Sub(now))
			}
			break
		}
		go w.perform(next)
	}
	settled, w.policy.settled = w.policy.settled, nil
	return settled
}

func giveBack(runs []*Run) {
	for len(runs) > 0 {
		client := runs[0].client
		own := make([]*Run, 0, len(runs))
		runs = slices.DeleteFunc(runs, func(r *Run) bool {
			if r.client == client {
				own = append(own, r)
			}
			return r.client == client
		})
		client.settled(own)
	}
}

var batches = sync.Pool{New: func() any { return new([]tideline.Change) }}

func (w *Writer) perform(next *write) {
	batch := batches.Get().(*[]tideline.Change)
	*batch = slices.Grow((*batch)[:0], next.changes)
	for _, r := range next.runs {
		for _, c := range r.Changes[r.Sent : r.Sent+r.sending] {
			*batch = append(*batch, c.Change)
		}
	}
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	if next.isOfTransactions() {
		go w.whileLeased(ctx, cancel)
		// A client that has withdrawn is about to give its lease up.
		defer context.AfterFunc(next.runs[0].client.ctx, cancel)()
	}
	f := w.call(ctx, *batch)
	if len(*batch) <= MaxChanges { // only a transaction has more, and its list may be huge
		clear(*batch)
		batches.Put(batch)
	}
	giveBack(w.step(func(now time.Time) {
		before := w.policy.failure
		w.policy.finish(next, f, now)
		if f != nil && w.policy.failure == f {
			w.failedAt = now
			if before == nil {
				w.failingSince = now
			}
			if f.SlowDown {
				w.slowed, w.slowedAt = f, now
			}
		}
	}))
}

// HoldTable takes up a hold that an earlier writer began.
func (w *Writer) HoldTable(name string, problem metadata.Problem) {
	w.update(func(now time.Time) {
		w.policy.holdTable(name, &Failure{
			SinkError: &tideline.SinkError{
				Class: tideline.NeedsOperator,
				Hint:  problem.Hint,
				Err:   stored(problem.Error),
			},
		}, now)
	})
}

type stored string

func (s stored) Error() string { return string(s) }

// IsPaused reports whether the writer is backing off.
func (w *Writer) IsPaused() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return time.Now().Before(w.policy.notBefore())
}

// HeldTable returns why a table is held, or nil if it is not.
func (w *Writer) HeldTable(name string) *Failure {
	w.mu.Lock()
	defer w.mu.Unlock()
	if t := w.policy.tables[name]; t != nil {
		return t.failure
	}
	return nil
}

// ReleaseTable lets a held table's changes go again.
func (w *Writer) ReleaseTable(name string) { w.update(func(time.Time) { w.policy.releaseTable(name) }) }

// RetryNow obeys an operator, who knows better than the back-off.
func (w *Writer) RetryNow() {
	w.update(func(time.Time) {
		w.policy.paused = time.Time{}
		for name := range w.policy.tables {
			w.policy.releaseTable(name)
		}
	})
}

const (
	// A sink that only limits the rate is in trouble once nothing has passed for this long.
	slowedPatience = 3 * time.Second
	// How long a failure is spoken of after its last sign.
	slowedMemory  = 15 * time.Second
	failureMemory = 45 * time.Second
)

// Trouble says how the sink fails as a whole. Its Hint is empty if it does not.
func (w *Writer) Trouble() metadata.Trouble {
	if trouble := w.trouble(); trouble.Hint != "" {
		return trouble
	}
	if trouble := w.flusher.currentTrouble(); trouble.Hint != "" {
		return trouble
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	p, now := w.policy, time.Now()
	f, resumes := p.failure, p.notBefore()
	waiting := len(p.parts)+len(p.fresh)+len(p.inFlight) > 0
	stands := f != nil && (waiting || now.Before(latest(resumes, w.failedAt).Add(failureMemory)))
	switch {
	case stands && f.SlowDown && latest(now, resumes).Sub(w.failingSince) >= slowedPatience,
		stands && !f.SlowDown && (p.setbacks > 1 || f.TimedOut || f.RetryAfter > slowedPatience):
		return metadata.Trouble{Problem: Describe("writes to the sink fail", f), Since: w.failingSince}
	case p.refusal != nil && now.Before(w.lastFailure().Add(failureMemory)):
		return metadata.Trouble{Problem: Describe(fmt.Sprintf(
			"the sink has accepted nothing since it refused %d changes in a row, so no more become dead letters; "+
				"check its settings and secrets, then run `tideline keys retry %s --all`",
			MostLettersInARow, w.name), p.refusal)}
	case now.Before(w.slowedAt.Add(slowedMemory)):
		return metadata.Trouble{
			Problem: Describe("the sink limits the rate, so writes are fewer and larger", w.slowed),
			Slowed:  true,
		}
	case w.makingTables.Load():
		return metadata.Trouble{Problem: metadata.Problem{Hint: metadata.MakingTables}, Slowed: true}
	default:
		return metadata.Trouble{}
	}
}

// Describe returns a failure as a problem of the whole sink.
func Describe(what string, f *Failure) metadata.Problem {
	problem := f.Problem()
	problem.Hint = what + ": " + f.Hint
	if f.RetryAfter > 0 {
		problem.Hint += fmt.Sprintf(" (its Retry-After of %s is obeyed)", f.RetryAfter.Round(time.Millisecond))
	}
	return problem
}
