package queue

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// MostWaiting is how many of one table's keys wait for workflows on a worker.
	// Past that, its changes wait in the table's queue, in bulk.
	MostWaiting = 100
	// admissionRecheck is how long keys wait for others to leave before the
	// metadata database is asked about those that other workers are applying.
	admissionRecheck = 400 * time.Millisecond
	// Temporal Cloud starts a workflow ID once a second, with a burst, and keeps
	// the starter waiting. A key that comes more often waits here instead, alone.
	startInterval = time.Second
	startBurst    = 2
)

// admission is the one budget of key workflows: limits.keysInFlight on each worker. Past
// about twenty, a Temporal server gains nothing and some keys starve. A key leaves when its
// queue is empty, or the writer has found it to be sick. What fails to start here, or has
// no parent, the detector's supervision starts.
type admission struct {
	queues *Queues
	wake   chan struct{}

	mu sync.Mutex
	// parents are the workflows whose activities run on this worker.
	parents []string
	// waiting has each table's keys, oldest first, and tables their order of turns.
	waiting   map[string][]metadata.KeyStatus
	tables    []string
	isWaiting map[string]bool
	inFlight  map[string]bool
	// startLimit keeps each key under that rate. It has the time at which the key could
	// again make a whole burst of starts.
	startLimit map[string]time.Time
}

func newAdmission(q *Queues) *admission {
	return &admission{
		queues: q, wake: make(chan struct{}, 1), waiting: make(map[string][]metadata.KeyStatus),
		isWaiting: make(map[string]bool), inFlight: make(map[string]bool), startLimit: make(map[string]time.Time),
	}
}

// makesWay reports whether a failing key no longer counts against the budget.
func makesWay(held bool, class tideline.ErrorClass) bool {
	return held || class == metadata.TableRefused || class == metadata.Suspected
}

// AddParent lets a workflow be the parent of keys' workflows, until remove is called.
func (a *admission) AddParent(workflowID string) (remove func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.parents = append(a.parents, workflowID)
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		i := slices.Index(a.parents, workflowID)
		a.parents = slices.Delete(a.parents, i, i+1)
	}
}

// Waiting counts a table's keys that wait for workflows on this worker.
func (a *admission) Waiting(table string) int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.waiting[table])
}

// NeedsParent reports whether any key waits for a workflow on this worker.
func (a *admission) NeedsParent() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.isWaiting) > 0
}

// tryAdmit takes in a key whose queue has just become its workflow's.
func (a *admission) tryAdmit(key metadata.KeyStatus) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.inFlight, key.Hash) // that was an earlier queue
	if a.isWaiting[key.Hash] {
		return
	}
	if len(a.waiting[key.Table]) == 0 {
		a.tables = append(a.tables, key.Table)
	}
	a.isWaiting[key.Hash] = true
	a.waiting[key.Table] = append(a.waiting[key.Table], key)
	wait.Nudge(a.wake)
}

func (a *admission) leave(hash string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.inFlight, hash)
	wait.Nudge(a.wake)
}

func (a *admission) keepAdmitting(ctx context.Context) {
	for {
		var recheck <-chan time.Time
		if a.NeedsParent() {
			recheck = time.After(admissionRecheck)
		}
		patient := true
		select {
		case <-a.wake:
		case <-recheck:
			a.recheck(ctx)
			patient = false
		case <-ctx.Done():
			return
		}
		parent, keys := a.take(time.Now(), patient)
		if len(keys) > 0 && a.queues.Admit(ctx, parent, keys) != nil {
			for _, key := range keys {
				a.leave(key.Hash)
			}
		}
	}
}

// take picks the keys to admit now, a key of each table in turn. While patient it
// waits for half the budget, since each admission costs its parent a signal and two
// tasks however many keys it carries.
func (a *admission) take(now time.Time, patient bool) (parent string, keys []protocol.Key) {
	a.mu.Lock()
	defer a.mu.Unlock()
	limit := a.queues.Pipeline.Settings.Limits.KeysInFlight
	room := limit - len(a.inFlight)
	if len(a.parents) == 0 || patient && room < min(len(a.isWaiting), (limit+1)/2) {
		return "", nil
	}
	maps.DeleteFunc(a.startLimit, func(_ string, free time.Time) bool { return free.Before(now) })
	onlyFailing := a.queues.atHeldLimit()
	mayStart := func(key metadata.KeyStatus) bool {
		return a.startLimit[key.Hash].Sub(now) < startBurst*startInterval && (key.IsFailing() || !onlyFailing)
	}
	for passed := 0; len(keys) < room && passed < len(a.tables); {
		table := a.tables[0]
		a.tables = a.tables[1:]
		passed++
		if i := slices.IndexFunc(a.waiting[table], mayStart); i >= 0 {
			keys, passed = append(keys, a.start(table, i, now)), 0
		}
		if len(a.waiting[table]) > 0 {
			a.tables = append(a.tables, table)
		} else {
			delete(a.waiting, table)
		}
	}
	return a.parents[0], keys
}

func (a *admission) start(table string, i int, now time.Time) protocol.Key {
	key := a.waiting[table][i]
	a.waiting[table] = slices.Delete(a.waiting[table], i, i+1)
	delete(a.isWaiting, key.Hash)
	a.inFlight[key.Hash] = true
	a.startLimit[key.Hash] = cmp.Or(a.startLimit[key.Hash], now).Add(startInterval)
	return key.WorkflowKey()
}

// recheck finds the keys that have left on other workers.
func (a *admission) recheck(ctx context.Context) {
	a.mu.Lock()
	hashes := slices.Collect(maps.Keys(a.inFlight))
	a.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	queued, err := a.queues.Store.KeyStatuses(ctx, a.queues.Pipeline.Pipeline, hashes)
	if err != nil {
		return
	}
	for _, hash := range hashes {
		if key, ok := queued[hash]; !ok || makesWay(key.Held, key.ErrorClass) {
			a.leave(hash)
		}
	}
}
