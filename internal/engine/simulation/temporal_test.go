package simulation

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file stands in for Temporal's server: it keeps one run for each workflow ID,
// and gives activities to workers, times them out and loses their results.

// longPoll is how long a poll that a silent worker has left open can swallow a task.
const longPoll = time.Minute

var errTimeout = errors.New("the activity timed out")

type temporal struct {
	world *world

	mu      sync.Mutex
	runs    map[string]*run
	workers []*worker
}

// A run is a workflow that is running.
type run struct {
	id string
	// owner is a detector's first run ID.
	owner string
	// ref is a child's input.
	ref protocol.Ref
	// ctx ends when the run is terminated, and closed once it is over.
	ctx       context.Context
	terminate context.CancelFunc
	closed    chan struct{}
	// signalled has a value after any signal.
	signalled chan struct{}
	// historyIsLong has a value once the run should continue as new.
	historyIsLong chan struct{}

	// The server's lock guards the rest.
	signals map[string]bool
	attempt *attempt
}

// An attempt is an activity that a worker has taken.
type attempt struct {
	worker  *worker
	started time.Time
	// ended has a value if another worker has completed it.
	ended chan struct{}
}

func (t *temporal) join(w *worker) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.workers = append(t.workers, w)
}

// leave reports whether the worker was still polling.
func (t *temporal) leave(w *worker) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	polled := slices.Contains(t.workers, w)
	t.workers = slices.DeleteFunc(t.workers, func(other *worker) bool { return other == w })
	return polled
}

func (t *temporal) polling() []*worker {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.workers)
}

func (t *temporal) find(id string) *run {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.runs[id]
}

func (t *temporal) running() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Sorted(maps.Keys(t.runs))
}

// ensure starts a workflow, or wakes the one that has the ID. body returns once it
// would close, and runs again if a wake-up has come meanwhile.
func (t *temporal) ensure(id, owner string, ref protocol.Ref, body func(*run)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r := t.runs[id]; r != nil {
		r.signals[protocol.SignalWake] = true
		wait.Nudge(r.signalled)
		return
	}
	r := &run{
		id: id, owner: owner, ref: ref, signals: make(map[string]bool),
		closed: make(chan struct{}), signalled: make(chan struct{}, 1), historyIsLong: make(chan struct{}, 1),
	}
	r.ctx, r.terminate = context.WithCancel(t.world.ctx)
	t.runs[id] = r
	t.world.background.Go(func() {
		defer close(r.closed)
		defer r.terminate()
		body(r)
		for !t.close(r) {
			body(r)
		}
	})
}

func (t *temporal) close(r *run) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r.signals[protocol.SignalWake] && r.ctx.Err() == nil {
		return false
	}
	delete(t.runs, r.id)
	return true
}

func (t *temporal) signal(id, name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r := t.runs[id]; r != nil {
		r.signals[name] = true
		wait.Nudge(r.signalled)
	}
}

// receive reports whether a signal has come since the last call.
func (t *temporal) receive(r *run, name string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	came := r.signals[name]
	delete(r.signals, name)
	return came
}

// sleep is a timer that any signal cuts short.
func (r *run) sleep(d time.Duration) {
	select {
	case <-time.After(d):
	case <-r.signalled:
	case <-r.ctx.Done():
	}
}

// An activity is given the context of its attempt, which ends some time after the server has given it up.
type activity[Out any] func(context.Context, *worker) (Out, error)

func (t *temporal) assign(r *run) (*attempt, error) {
	for pause := roundTrip; wait.Sleep(r.ctx, t.world.dice.upTo(pause)) == nil; pause = 5 * time.Second {
		t.mu.Lock()
		if len(t.workers) > 0 {
			w := pick(t.world.dice, t.workers...)
			silence := w.link.silence()
			polls := silence == 0 || silence < longPoll && t.world.dice.oneIn(4)
			if polls {
				a := &attempt{worker: w, started: time.Now(), ended: make(chan struct{}, 1)}
				r.attempt = a
				w.activities.Add(1)
				t.mu.Unlock()
				return a, nil
			}
		}
		t.mu.Unlock()
	}
	return nil, r.ctx.Err()
}

type outcome[Out any] struct {
	out Out
	err error
}

// execute makes one attempt at an activity.
func execute[Out any](t *temporal, r *run, heartbeatTimeout time.Duration, do activity[Out]) (out Out, err error) {
	a, err := t.assign(r)
	if err != nil {
		return out, err
	}
	ctx, abandon := context.WithCancel(t.world.ctx)
	done := make(chan outcome[Out], 1)
	go perform(ctx, a.worker, do, done)
	defer func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		r.attempt = nil
	}()
	// The worker learns from its next heartbeat that the server has given the attempt up.
	abandonSoon := func() {
		t.world.background.Go(func() {
			defer abandon()
			_ = wait.Sleep(ctx, t.world.dice.upTo(heartbeatTimeout))
			_ = a.worker.link.pass(ctx, toTemporal)
		})
	}
	var unheard <-chan time.Time
	for look := time.NewTicker(heartbeatTimeout / 2); ; {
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
		case <-r.ctx.Done():
			abandonSoon()
			return out, r.ctx.Err()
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
	if w.link.pass(ctx, toTemporal) == nil {
		o.out, o.err = do(ctx, w)
	}
	lost := w.world.lostResults.Load() > 0 && w.world.dice.oneIn(10)
	if w.link.pass(ctx, toTemporal) != nil || lost {
		o = outcome[Out]{err: errTimeout}
	}
	done <- o
}
