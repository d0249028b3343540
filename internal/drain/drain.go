// Package drain empties a pipeline's stored queues in bulk. One worker at a time
// does so, under a lease like a shard's.
//
// Tables' queues are always its work. Under `sequencing: workflow` it deals their
// changes out to the keys' queues, as those have room. In the other settings it
// writes them to the sink, and applies the keys' queues too.
package drain

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/session"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// poll is how often the drainer looks for queues, and linger how long it goes
	// on looking once there are none.
	poll   = 500 * time.Millisecond
	linger = 5 * time.Second
	// A healthy key that nothing has visited for this long may have no workflow.
	neglect = 3 * time.Second
	// manyFailing keys take about as long to read as a poll lasts.
	manyFailing = 500
)

var errIdle = errors.New("there are no queues")

type drainer struct {
	session *session.Session
	admit   keyqueue.Admit
	// When ctx ends, nothing more is begun. finishing ends a little later.
	ctx, finishing context.Context
	stop           context.CancelCauseFunc

	jobs sync.WaitGroup
	// done has a value after a job has ended.
	done chan struct{}
	mu   sync.Mutex
	// busy has the names of the jobs that run.
	busy map[string]bool

	retrier retrier
}

// Run drains until there are no queues, or ctx ends. It first finishes what it
// has begun. admit starts keys' workflows.
func Run(ctx context.Context, s *session.Session, admit keyqueue.Admit) (protocol.PartitionResult, error) {
	leasing, cancel := context.WithTimeout(ctx, checkpoint.CommitTimeout)
	defer cancel()
	lease, _, _, err := s.Store.LeaseShard(leasing, s.Pipeline, metadata.DrainerShard, s.Worker)
	if err != nil {
		return protocol.PartitionResult{}, err
	}
	d := &drainer{session: s, admit: admit, done: make(chan struct{}, 1), busy: make(map[string]bool)}
	d.ctx, d.stop = context.WithCancelCause(ctx)
	defer d.stop(nil)
	var abandon context.CancelFunc
	d.finishing, abandon = context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	record := s.Committer.OpenShard(lease, nil, d)

	d.stop(d.dispatch())
	cause, grace := context.Cause(d.ctx), lane.DrainTimeout
	if errors.Is(cause, metadata.ErrLeaseLost) || errors.Is(cause, metadata.ErrSuperseded) {
		grace = 0
	}
	defer time.AfterFunc(grace, abandon).Stop()
	d.jobs.Wait()
	record.StopGaining()
	_, err = record.Close()
	switch {
	case errors.Is(cause, errIdle):
		return protocol.PartitionResult{Outcome: protocol.Finished}, err
	case ctx.Err() != nil, errors.Is(cause, metadata.ErrLeaseLost):
		return protocol.PartitionResult{Outcome: protocol.Again}, nil
	default:
		return protocol.PartitionResult{}, cause
	}
}

// Gained implements [checkpoint.Holder]. The drainer has no partitions.
func (*drainer) Gained([]checkpoint.Partition) {}

// Applied implements [checkpoint.Holder].
func (*drainer) Applied() time.Time { return time.Time{} }

// Awaited implements [checkpoint.Holder].
func (*drainer) Awaited() string { return "" }

// Lost implements [checkpoint.Holder].
func (d *drainer) Lost(err error) { d.stop(err) }

// dispatch starts a job for each kind of work there is, and returns why it stopped.
func (d *drainer) dispatch() error {
	s := d.session
	ticker := time.NewTicker(poll)
	defer ticker.Stop()
	for busy, had, first := time.Now(), false, true; ; first = false {
		keys, err := s.Queues.Recount(d.ctx)
		if err != nil {
			return err
		}
		// An order may have come while there was no drainer to hear it.
		if first && slices.ContainsFunc(failing(keys), func(key metadata.Key) bool { return key.VisitedAt.Before(s.Notes().RetryAt) }) {
			d.retrier.order()
		}
		if d.startJobs(keys) {
			busy = time.Now()
		} else if time.Since(busy) > linger {
			return errIdle
		}
		if had && len(keys) == 0 && !s.Pipeline.ReadSpan.End.IsZero() {
			s.WakeDetector()
		}
		// Thousands of held keys take a while to read, and are not in a hurry.
		had = len(keys) > 0
		ticker.Reset(poll + time.Duration(len(keys))*time.Millisecond/2)
		done := d.done
		if len(failing(keys)) > manyFailing { // a probe that has ended is no reason to read them all again
			done = nil
		}
		select {
		case <-ticker.C:
		case <-done:
		case <-s.Queues.Retries():
			d.retrier.order()
		case <-s.Queues.Recovered():
			d.retrier.hurry()
		case <-d.ctx.Done():
			return context.Cause(d.ctx)
		}
	}
}

// startJobs reports whether there is work, now or later.
func (d *drainer) startJobs(keys []metadata.Key) (work bool) {
	s := d.session
	for _, key := range keys {
		if key.IsTable() && s.Pipeline.IsSharded() {
			work = true
			d.start("table "+key.Table, func() error { return d.writeTable(key.Table) })
		} else if key.IsTable() {
			work = true
			d.start("table "+key.Table, func() error { return d.dealTable(key.Table) })
		}
	}
	if !s.Pipeline.IsSharded() {
		neglected := keyqueue.Neglected(keys, time.Now().Add(-neglect))
		s.Queues.Adopt(neglected, d.admit)
		return work || len(neglected) > 0
	}
	// Keys that fail have a job of their own, as the sink may hang on them.
	if healthy := keyqueue.Neglected(keys, time.Now().Add(time.Hour)); len(healthy) > 0 {
		d.start("healthy keys", func() error { return d.applyHealthy(healthy) })
	}
	if d.retrier.isDue(keys) {
		d.start("failing keys", func() error { return d.retryFailing(keys) })
	}
	return len(keys) > 0
}

// start runs a job, unless one of its name is running. Its error ends the drainer.
func (d *drainer) start(name string, job func() error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.busy[name] {
		return
	}
	d.busy[name] = true
	d.jobs.Go(func() {
		if err := job(); err != nil {
			d.stop(err)
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.busy, name)
		wait.Nudge(d.done)
	})
}
