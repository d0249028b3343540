package queue

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is the drainer, which applies in bulk every queue that has no workflow.

const (
	// drainPoll is how often the drainer looks for queues, and drainLinger how long it
	// goes on looking once it has none.
	drainPoll   = 500 * time.Millisecond
	drainLinger = 5 * time.Second

	// The oldest failing keys go to workflows of their own, which are their pages in the
	// Temporal UI. Each costs two actions every 20 s, so there is a limit, and they go a few at a time.
	mostKeyPages  = 200
	keyPagesATime = 20
	// Of the other failing keys, one is tried in each interval. After each try that moves
	// a key, this many times as many are.
	probeInterval = time.Second
	probeGrowth   = 16
)

// A drainer is one attempt at draining. It runs a job for each table's queue, one for the
// healthy keys, and one for those that fail, as the sink may hang on them.
type drainer struct {
	*Queues
	// When ctx ends, nothing more is begun. finishing ends a little later.
	ctx, finishing context.Context
	stop           context.CancelCauseFunc

	jobs sync.WaitGroup
	// done has a value after a job has ended.
	done chan struct{}
	// running has the names of the jobs that run.
	running sync.Map
}

// Drain returns nil once it has had no queue for a while, and otherwise why it stopped.
// Nothing is begun once ctx has ended. What was begun goes on until finishing does.
func (q *Queues) Drain(ctx, finishing context.Context) error {
	d := &drainer{Queues: q, finishing: finishing, done: make(chan struct{}, 1)}
	d.ctx, d.stop = context.WithCancelCause(ctx)
	defer d.jobs.Wait()
	defer d.stop(nil)

	for busy := time.Now(); time.Since(busy) < drainLinger; {
		keys, err := q.Recount(d.ctx)
		if err != nil {
			return cmp.Or(context.Cause(d.ctx), err)
		}
		if d.startJobs(keys) || q.NeedsParent() {
			busy = time.Now()
		}
		// Thousands of keys take a while to read, which must leave time for applying them.
		if wait.Sleep(d.ctx, time.Duration(len(keys))*time.Millisecond/2) != nil {
			return context.Cause(d.ctx)
		}
		select {
		case <-time.After(drainPoll):
		case <-d.done:
		case <-d.ctx.Done():
			return context.Cause(d.ctx)
		}
	}
	return nil
}

// startJobs reports whether any of the queues is the drainer's.
func (d *drainer) startJobs(keys []metadata.Key) bool {
	slices.SortFunc(keys, func(a, b metadata.Key) int { return metadata.OldestFirst(a.KeyStatus, b.KeyStatus) })
	var healthy, failing []metadata.Key
	pages := 0
	for _, key := range keys {
		switch {
		case d.Pipeline.HasWorkflow(key.KeyStatus):
			pages++
		case key.IsTable():
			d.start("table "+key.Table, func() error { return d.drainTable(key.Table) })
		case key.IsFailing():
			failing = append(failing, key)
		default:
			healthy = append(healthy, key)
		}
	}
	if len(healthy) > 0 {
		d.start("healthy keys", func() error { return d.applyHealthy(healthy) })
	}
	if len(failing) > 0 {
		d.start("failing keys", func() error { return d.attendFailing(failing, mostKeyPages-pages) })
	}
	return pages < len(keys)
}

// start runs a job, unless one of its name is running. Its error ends the drainer.
func (d *drainer) start(name string, job func() error) {
	if _, running := d.running.LoadOrStore(name, true); running {
		return
	}
	d.jobs.Go(func() {
		if err := job(); err != nil {
			d.stop(err)
		}
		d.running.Delete(name)
		wait.Nudge(d.done)
	})
}

func (d *drainer) applyHealthy(keys []metadata.Key) error {
	for len(keys) > 0 && d.ctx.Err() == nil {
		taken, _, err := d.applyLeading(keys, func(key metadata.Key) bool { return !key.IsFailing() })
		if err != nil {
			return err
		}
		keys = keys[taken:]
	}
	return nil
}

// attendFailing obeys an operator's order to try keys again, gives some of the keys to
// workflows as far as there is room, and probes with the rest.
func (d *drainer) attendFailing(keys []metadata.Key, room int) error {
	orderedAt := d.Notes().RetryAt
	isOrdered := func(key metadata.Key) bool { return key.VisitedAt.Before(orderedAt) }
	if slices.ContainsFunc(keys, isOrdered) {
		return d.retry(keys, len(keys), isOrdered)
	}

	var paged, rest []metadata.Key
	for _, key := range keys {
		if len(paged) < min(room, keyPagesATime) && !d.isTableRefused(key.Table) { // a held table is one thing
			paged = append(paged, key)
		} else if isDue(key) {
			rest = append(rest, key)
		}
	}
	if len(paged) > 0 {
		if err := d.Store.GiveToWorkflows(d.ctx, d.Pipeline.Term, paged); err != nil {
			return err
		}
	}
	for _, key := range paged {
		d.tryAdmit(key.KeyStatus)
	}

	slices.SortFunc(rest, func(a, b metadata.Key) int { return a.VisitedAt.Compare(b.VisitedAt) })
	if err := d.retry(rest, 1, isDue); err != nil {
		return err
	}
	_ = wait.Sleep(d.ctx, probeInterval) // the drainer sees a stop
	return nil
}

func isDue(key metadata.Key) bool { return time.Now().After(key.NotBefore.Time) }

// retry tries n of the keys, and goes on with more for as long as that moves some. If n
// is all of them, it tries all.
func (d *drainer) retry(keys []metadata.Key, n int, wanted func(metadata.Key) bool) error {
	for len(keys) > 0 && n > 0 && d.ctx.Err() == nil {
		taken, moved, err := d.applyLeading(keys[:min(n, len(keys))], func(key metadata.Key) bool {
			return key.IsFailing() && wanted(key)
		})
		if err != nil {
			return err
		}
		keys, n = keys[taken:], n-taken+moved*probeGrowth
	}
	return nil
}

// applyLeading applies as many of the leading keys as fit one commit, and returns how many
// that was and how many of them moved on. It reads them anew, and leaves out those that
// are not wanted, since another job may have had them meanwhile.
func (d *drainer) applyLeading(keys []metadata.Key, wanted func(metadata.Key) bool) (taken, moved int, err error) {
	for bytes := int64(0); taken < min(len(keys), commitChanges); taken++ {
		bytes += keys[taken].QueuedBytes
		if taken > 0 && bytes > write.MaxBytes {
			break
		}
	}
	keys, err = d.Store.KeysOf(d.ctx, d.Pipeline.Term, metadata.HashesOf(keys[:taken]))
	var attempts []*attempt
	for _, key := range keys {
		if wanted(key) && !d.Pipeline.HasWorkflow(key.KeyStatus) {
			attempts = append(attempts, &attempt{key: key})
		}
	}
	if err != nil || len(attempts) == 0 {
		return taken, 0, err
	}
	_, err = d.apply(d.finishing, attempts)
	attempts = slices.DeleteFunc(attempts, func(a *attempt) bool { return len(a.Done) == 0 })
	return taken, len(attempts), err
}
