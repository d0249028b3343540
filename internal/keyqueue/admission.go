package keyqueue

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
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

	// When nothing succeeds, sick keys look like an outage, and could keep all the
	// room for ever. A few make way; only a few, or an outage would pile up
	// workflows. A held table's next key is tried as seldom.
	suspectFailures = 3
	suspectBurst    = 8
	suspectInterval = 10 * time.Second

	// Outside `workflow`, a failing key's workflow is only its page and its timer,
	// so when many fail at once most get theirs later, from the detector. In a flood,
	// which is so many keys held within floodTime, all do but the first few.
	failingBurst    = 20
	failingInterval = 500 * time.Millisecond
	firstHeld       = 5
	floodKeys       = 50
	floodTime       = 300 * time.Millisecond
	// drainerReminder is how often a drainer that should be running is called again.
	drainerReminder = 3 * time.Second
)

// A ticket is a key that waits for a workflow.
type ticket struct {
	protocol.Key
	// parent is a pointer so that tickets can be told apart by it.
	parent *Admit
}

// admission caps the healthy key workflows that a worker has open. Past about
// twenty, a Temporal server gains nothing and some keys starve. A key leaves when
// its queue is empty or it is held.
type admission struct {
	queues *Queues
	wake   chan struct{}

	mu sync.Mutex
	// waiting has each table's keys, oldest first, and tables their order of turns.
	waiting   map[string][]ticket
	tables    []string
	isWaiting map[string]bool
	inFlight  map[string]bool
	// startsBy has, for each key, when its recent starts will have been paid for.
	startsBy  map[string]time.Time
	nextProbe map[string]time.Time
	suspicion *rate.Limiter

	// forDrainer is not nil if the drainer is to be called.
	forDrainer    []protocol.Key
	drainerCalled time.Time
	failing       *rate.Limiter
	// justHeld has the keys that were held since heldAt, and may be the start of a flood.
	justHeld        []protocol.Key
	heldAt, floodAt time.Time
}

func newAdmission(q *Queues) *admission {
	return &admission{
		queues: q, wake: make(chan struct{}, 1), waiting: make(map[string][]ticket), isWaiting: make(map[string]bool),
		inFlight: make(map[string]bool), startsBy: make(map[string]time.Time), nextProbe: make(map[string]time.Time),
		suspicion: rate.NewLimiter(rate.Every(suspectInterval), suspectBurst), failing: rate.NewLimiter(rate.Every(failingInterval), failingBurst),
	}
}

// Waiting counts a table's keys that wait for workflows on this worker.
func (q *Queues) Waiting(table string) int {
	q.admission.mu.Lock()
	defer q.admission.mu.Unlock()
	return len(q.admission.waiting[table])
}

// Idle reports whether no key that this worker has admitted, or is to, is left.
func (q *Queues) Idle() bool {
	q.admission.mu.Lock()
	defer q.admission.mu.Unlock()
	return len(q.admission.inFlight)+len(q.admission.isWaiting) == 0
}

// add takes keys in. One whose queue is new is not in flight, whatever was thought.
func (a *admission) add(keys []metadata.Key, parent Admit, isNew bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, key := range keys {
		if key.IsTable() {
			a.wantDrainer()
			continue
		}
		if isNew {
			delete(a.inFlight, key.Hash)
		}
		if a.isWaiting[key.Hash] || a.inFlight[key.Hash] {
			continue
		}
		if len(a.waiting[key.Table]) == 0 {
			a.tables = append(a.tables, key.Table)
		}
		a.isWaiting[key.Hash] = true
		a.waiting[key.Table] = append(a.waiting[key.Table], ticket{protocol.Key{Table: key.Table, Hash: key.Hash}, &parent})
	}
	wait.Nudge(a.wake)
}

// callDrainer is for queues that were begun outside `workflow`.
func (a *admission) callDrainer(begun []metadata.Key) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, key := range begun {
		switch a.wantDrainer(); {
		case key.IsTable() || key.ErrorClass == "":
		case key.Held:
			if len(a.justHeld) == 0 {
				a.heldAt = time.Now()
			}
			if a.justHeld = append(a.justHeld, protocol.Key{Table: key.Table, Hash: key.Hash}); len(a.justHeld) <= a.atOnce() {
				a.admitFailing(a.justHeld[len(a.justHeld)-1])
			}
		default:
			a.admitFailing(protocol.Key{Table: key.Table, Hash: key.Hash})
		}
	}
	wait.Nudge(a.wake)
}

// atOnce is how many of justHeld do not wait to see whether a flood follows.
func (a *admission) atOnce() int {
	if a.heldAt.Sub(a.floodAt) < floodTime {
		return 0
	}
	return firstHeld
}

func (a *admission) admitFailing(keys ...protocol.Key) {
	for _, key := range keys {
		if a.failing.Allow() {
			a.forDrainer = append(a.forDrainer, key)
		}
	}
}

func (a *admission) wantDrainer() {
	if a.forDrainer == nil && time.Since(a.drainerCalled) > drainerReminder {
		a.forDrainer = []protocol.Key{}
	}
}

func (a *admission) leave(hash string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.inFlight, hash)
	wait.Nudge(a.wake)
}

// run leaves to supervision what it fails to send.
func (a *admission) run(ctx context.Context) {
	recheck := time.NewTicker(admissionRecheck)
	defer recheck.Stop()
	for {
		patient := true
		select {
		case <-a.wake:
		case <-recheck.C:
			a.recheck(ctx)
			patient = false
		case <-ctx.Done():
			return
		}
		byParent, forDrainer := a.take(time.Now(), patient)
		for parent, keys := range byParent {
			if (*parent)(ctx, keys) != nil {
				forDrainer = append(forDrainer, keys...)
			}
		}
		if forDrainer != nil && a.queues.Drain(ctx, forDrainer) != nil {
			for _, key := range forDrainer {
				a.leave(key.Hash)
			}
		}
	}
}

// take picks the keys to admit now, a key of each table in turn. While patient it
// waits for half the cap, since each admission costs its parent a signal and two
// tasks however many keys it carries.
func (a *admission) take(now time.Time, patient bool) (byParent map[*Admit][]protocol.Key, forDrainer []protocol.Key) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.justHeld) > 0 && now.Sub(a.heldAt) >= floodTime {
		if len(a.justHeld) >= floodKeys {
			a.floodAt = now
		} else {
			a.admitFailing(a.justHeld[min(a.atOnce(), len(a.justHeld)):]...)
		}
		a.justHeld = nil
	}
	if forDrainer, a.forDrainer = a.forDrainer, nil; forDrainer != nil {
		a.drainerCalled = now
	}
	limit := a.queues.Pipeline.Settings.Limits.KeysInFlight
	room := limit - len(a.inFlight)
	if patient && room < min(len(a.isWaiting), (limit+1)/2) || a.queues.atHeldLimit() {
		return nil, forDrainer
	}
	byParent = make(map[*Admit][]protocol.Key)
	for passed := 0; room > 0 && passed < len(a.tables); {
		table := a.tables[0]
		a.tables = a.tables[1:]
		if t, ok := a.takeFrom(table, now); ok {
			byParent[t.parent], room, passed = append(byParent[t.parent], t.Key), room-1, 0
		} else {
			passed++
		}
		if len(a.waiting[table]) > 0 {
			a.tables = append(a.tables, table)
		} else {
			delete(a.waiting, table)
		}
	}
	return byParent, forDrainer
}

func (a *admission) takeFrom(table string, now time.Time) (ticket, bool) {
	waiting := a.waiting[table]
	i := slices.IndexFunc(waiting, func(t ticket) bool { return a.startsBy[t.Hash].Sub(now) < startBurst*startInterval })
	if !a.queues.isTableHeld(table) {
		a.nextProbe[table] = now.Add(suspectInterval)
	} else if i = -1; !a.nextProbe[table].After(now) {
		i, a.nextProbe[table] = len(waiting)-1, now.Add(suspectInterval)
	}
	if i < 0 {
		return ticket{}, false
	}
	t := waiting[i]
	a.waiting[table], a.inFlight[t.Hash] = slices.Delete(waiting, i, i+1), true
	a.startsBy[t.Hash] = slices.MaxFunc([]time.Time{a.startsBy[t.Hash], now}, time.Time.Compare).Add(startInterval)
	delete(a.isWaiting, t.Hash)
	return t, true
}

func (a *admission) recheck(ctx context.Context) {
	a.mu.Lock()
	maps.DeleteFunc(a.startsBy, func(_ string, paid time.Time) bool { return time.Since(paid) > 0 })
	hashes := slices.Collect(maps.Keys(a.inFlight))
	crowded := len(hashes) > 0 && len(hashes)+len(a.isWaiting) > a.queues.Pipeline.Settings.Limits.KeysInFlight
	a.mu.Unlock()
	if !crowded {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	queued, err := a.queues.Store.KeyStatuses(ctx, a.queues.Pipeline.Pipeline, hashes)
	if err != nil {
		return
	}
	for _, hash := range hashes {
		key, ok := queued[hash]
		if !ok || key.Held || key.ErrorClass == metadata.TableRefused || key.Failures >= suspectFailures && a.suspicion.Allow() {
			a.leave(hash)
		}
	}
}
