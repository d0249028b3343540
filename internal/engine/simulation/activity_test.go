package simulation

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file gives activities to workers, times them out and loses their results.

// longPoll is how long a poll that a silent worker has left open can swallow a task.
const longPoll = time.Minute

var errTimeout = errors.New("the activity timed out")

// An attempt is an activity that a worker has taken.
type attempt struct {
	worker  *worker
	started time.Time
	// ended has a value if another worker has completed it.
	ended chan struct{}
}

// An activity is given the context of its attempt, which ends some time after the server has given it up.
type activity[Out any] func(context.Context, *worker) (Out, error)

func (t *temporal) assign(ctx context.Context, r *run) (*attempt, error) {
	for pause := roundTrip; wait.Sleep(ctx, t.world.dice.upTo(pause)) == nil; pause = 5 * time.Second {
		a := t.offer(r)
		if a != nil {
			return a, nil
		}
	}
	return nil, ctx.Err()
}

// offer returns nil if the worker that it has picked does not poll.
func (t *temporal) offer(r *run) *attempt {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.workers) == 0 {
		return nil
	}
	w := pick(t.world.dice, t.workers...)
	silence := w.link.silence()
	polls := silence == 0 || silence < longPoll && t.world.dice.oneIn(4)
	if !polls {
		return nil
	}
	w.activities.Add(1)
	r.attempt = &attempt{worker: w, started: time.Now(), ended: make(chan struct{}, 1)}
	return r.attempt
}

type outcome[Out any] struct {
	out Out
	err error
}

// execute offers an activity until a worker gives no excuse, or too many have.
func execute[Out any](
	ctx context.Context, t *temporal, r *run, heartbeatTimeout time.Duration, do activity[Out],
) (out Out, err error) {
	for range protocol.MostOffers {
		out, err = attemptOnce(ctx, t, r, heartbeatTimeout, do)
		if excuseOf(err) == nil {
			break
		}
	}
	return out, err
}

func excuseOf(err error) *protocol.Excuse {
	excuse, _ := errors.AsType[*protocol.Excuse](err)
	return excuse
}

// attemptOnce makes one attempt at an activity, and waits for it until ctx ends.
func attemptOnce[Out any](
	ctx context.Context, t *temporal, r *run, heartbeatTimeout time.Duration, do activity[Out],
) (out Out, err error) {
	a, err := t.assign(ctx, r)
	if err != nil {
		return out, err
	}
	attempting, abandon := context.WithCancel(t.world.ctx)
	done := make(chan outcome[Out], 1)
	go perform(attempting, a.worker, do, done)
	defer func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		r.attempt = nil
	}()
	// The worker learns from its next heartbeat that the server has given the attempt up.
	abandonSoon := func() {
		t.world.background.Go(func() {
			defer abandon()
			_ = wait.Sleep(attempting, t.world.dice.upTo(heartbeatTimeout))
			_ = a.worker.link.pass(attempting, toTemporal)
		})
	}
	var unheard <-chan time.Time
	look := time.NewTicker(heartbeatTimeout / 2)
	defer look.Stop()
	for {
		select {
		case o := <-done:
			abandon()
			if !errors.Is(o.err, errTimeout) {
				return o.out, o.err
			}
			unheard = time.After(heartbeatTimeout)
			continue
		case <-unheard:
		case <-look.C:
			if a.worker.link.silence() < heartbeatTimeout {
				continue
			}
		case <-a.ended:
		case <-ctx.Done():
			abandonSoon()
			return out, ctx.Err()
		}
		abandonSoon()
		t.world.trace.count(attemptTimeout)
		t.world.trace.add("Temporal", "gives up %s's attempt for %s", a.worker.name, r.id)
		return out, errTimeout
	}
}

// perform is the worker's side of an attempt. A result that is lost is errTimeout.
func perform[Out any](ctx context.Context, w *worker, do activity[Out], done chan<- outcome[Out]) {
	defer w.activities.Done()
	o := outcome[Out]{err: errTimeout}
	unreached := w.link.pass(ctx, toTemporal)
	if unreached == nil {
		o.out, o.err = do(ctx, w)
	}
	lost := w.world.lostResults.Load() > 0 && w.world.dice.oneIn(10)
	unreached = w.link.pass(ctx, toTemporal)
	if unreached != nil || lost {
		o = outcome[Out]{err: errTimeout}
	}
	done <- o
}
