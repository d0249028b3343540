package simulation

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// temporal stands in for Temporal's server. It keeps one run for each workflow ID, and their signals.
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
	// Only a detector has use for these. uncancelled ends with ctx, or on a request to cancel.
	// began is closed once it has its epoch.
	uncancelled context.Context
	cancel      context.CancelFunc
	began       chan struct{}

	// The server's lock guards the rest.
	signals map[string]bool
	attempt *attempt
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
func (t *temporal) ensure(id, owner string, ref protocol.Ref, body func(*run)) *run {
	t.mu.Lock()
	defer t.mu.Unlock()
	if r := t.runs[id]; r != nil {
		r.signals[protocol.SignalWake] = true
		wait.Nudge(r.signalled)
		return r
	}
	r := &run{
		id: id, owner: owner, ref: ref, signals: make(map[string]bool),
		closed: make(chan struct{}), signalled: make(chan struct{}, 1), began: make(chan struct{}),
	}
	r.ctx, r.terminate = context.WithCancel(t.world.ctx)
	r.uncancelled, r.cancel = context.WithCancel(r.ctx)
	t.runs[id] = r
	t.world.background.Go(func() {
		defer close(r.closed)
		defer r.terminate()
		body(r)
		for !t.close(r) {
			body(r)
		}
	})
	return r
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

func (t *temporal) isPending(r *run, names []string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.ContainsFunc(names, func(name string) bool { return r.signals[name] })
}

// sleep is a timer that any of some signals cuts short.
func (t *temporal) sleep(ctx context.Context, r *run, d time.Duration, signals ...string) {
	fired := time.After(d)
	for !t.isPending(r, signals) {
		select {
		case <-r.signalled:
		case <-fired:
			return
		case <-ctx.Done():
			return
		}
	}
}
