package drain

import (
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// Up to this many failing keys are left to their own workflows.
	fewFailing = 20
	// Of more, one is tried in each interval, and after each try that moves a key,
	// this many times as many.
	probeInterval = time.Second
	probeGrowth   = 16
)

func (d *drainer) applyHealthy(keys []metadata.Key) error {
	all := 0
	for len(keys) > 0 && d.ctx.Err() == nil {
		taken, moved, err := d.session.Queues.ReleaseAll(d.finishing, keys, false)
		if err != nil {
			return err
		}
		keys, all = keys[taken:], all+moved
	}
	if all == 0 { // their workflows have them
		_ = wait.Sleep(d.ctx, poll)
	}
	return nil
}

// A retrier decides when keys that fail are tried again in bulk.
type retrier struct {
	mu sync.Mutex
	// ordered is true after an operator's order, and hurried after a sign that the cause is mended.
	ordered, hurried bool
	last             time.Time
}

func (r *retrier) order() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ordered = true
}

func (r *retrier) hurry() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hurried = true
}

func failing(keys []metadata.Key) []metadata.Key {
	return slices.DeleteFunc(slices.Clone(keys), func(key metadata.Key) bool { return key.IsTable() || !key.Held && key.Failures == 0 })
}

func statusesOf(keys []metadata.Key) []metadata.KeyStatus {
	statuses := make([]metadata.KeyStatus, len(keys))
	for i, key := range keys {
		statuses[i] = key.KeyStatus
	}
	return statuses
}

func (r *retrier) isDue(keys []metadata.Key) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	sick, heldTables := failing(keys), metadata.HeldTables(statusesOf(keys))
	if len(sick) == 0 {
		r.ordered, r.hurried = false, false
	}
	// Supervision gives a held table's keys no workflows, and the table's queue waits for them.
	unattended := len(sick) > fewFailing || slices.ContainsFunc(sick, func(key metadata.Key) bool {
		_, held := heldTables[key.Table]
		return held
	})
	return r.ordered || r.hurried || unattended && time.Since(r.last) > probeInterval
}

// begin returns what the round is to do, and takes that as done.
func (r *retrier) begin() (ordered, hurried bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	ordered, hurried = r.ordered, r.hurried
	r.ordered, r.hurried, r.last = false, false, time.Now()
	return ordered, hurried
}

// retryFailing tries first the keys that have waited longest since their last try.
func (d *drainer) retryFailing(keys []metadata.Key) error {
	keys = failing(keys)
	slices.SortFunc(keys, func(a, b metadata.Key) int { return a.VisitedAt.Compare(b.VisitedAt) })
	n := 1
	ordered, hurried := d.retrier.begin()
	if hurried {
		n = probeGrowth
	}
	for len(keys) > 0 && d.ctx.Err() == nil {
		if ordered {
			n = len(keys)
		}
		taken, moved, err := d.session.Queues.ReleaseAll(d.finishing, keys[:min(n, len(keys))], ordered)
		if err != nil || moved == 0 && !ordered {
			return err
		}
		keys, n = keys[taken:], moved*probeGrowth
	}
	return nil
}
