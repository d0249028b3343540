package read

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file spreads shards over workers. Temporal gives a shard's activity to
// whichever worker asks first, so one that has more than its share gives a shard
// up, and turns it away until another has taken it.

const (
	// balanceInterval is how often a worker looks for others that have fewer shards.
	balanceInterval = 2 * time.Second
	// A shard that has been turned away this often, or for this long, has found
	// nobody else, and is taken back.
	mostRefusals = 8
	refusalTime  = 5 * time.Second
)

// A Balancer knows one worker's shards, of all pipelines.
type Balancer struct {
	// slots is nil unless the user has bounded the partitions that are read at
	// once. waiting counts those that wait for one.
	slots   *semaphore.Weighted
	waiting atomic.Int64

	mu      sync.Mutex
	running map[*Runner][]*shard
	givenUp map[place]*handover
	looked  map[*Runner]time.Time
	// Temporal lists a dead worker for minutes. After a sign that one has died,
	// only those count that have polled since trustFrom.
	trustFrom time.Time
}

type place struct {
	term   metadata.Term
	number int64
}

type handover struct {
	at       time.Time
	refusals int
}

// NewBalancer returns that of a worker that reads at most slots partitions at once, or any
// number if that is zero.
func NewBalancer(slots int) *Balancer {
	b := &Balancer{
		running: make(map[*Runner][]*shard), givenUp: make(map[place]*handover), looked: make(map[*Runner]time.Time),
	}
	if slots > 0 {
		b.slots = semaphore.NewWeighted(int64(slots))
	}
	return b
}

// turnsAway reports whether the worker has just given the shard up.
func (b *Balancer) turnsAway(term metadata.Term, number int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	maps.DeleteFunc(b.givenUp, func(_ place, h *handover) bool { return time.Since(h.at) > refusalTime })
	h := b.givenUp[place{term, number}]
	if h == nil {
		return false
	}
	h.refusals++
	if h.refusals > mostRefusals {
		b.trustFrom = time.Now()
		delete(b.givenUp, place{term, number})
	}
	return h.refusals <= mostRefusals
}

// TakeBack has the worker no longer turn a shard away.
func (b *Balancer) TakeBack(term metadata.Term, number int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.givenUp, place{term, number})
}

func (b *Balancer) join(sh *shard) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.running[sh.Runner] = append(b.running[sh.Runner], sh)
	if sh.Before.Lease != 0 && sh.Before.Worker != sh.Worker {
		b.trustFrom = time.Now()
	}
}

func (b *Balancer) leave(sh *shard) {
	b.mu.Lock()
	defer b.mu.Unlock()
	r := sh.Runner
	if errors.Is(context.Cause(sh.ctx), errMakeRoom) {
		b.givenUp[place{r.pipeline.Term, sh.Number}] = &handover{at: time.Now()}
	}
	b.running[r] = slices.DeleteFunc(b.running[r], func(other *shard) bool { return other == sh })
	if len(b.running[r]) == 0 {
		delete(b.running, r)
		delete(b.looked, r)
	}
}

// isReading reports whether any of a runner's shards has a partition to read.
func (b *Balancer) isReading(r *Runner) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.ContainsFunc(b.running[r], func(sh *shard) bool { return sh.reading.Load() > 0 })
}

// shouldGiveUp spares a shard that is copying, as its chunks would begin again.
func (b *Balancer) shouldGiveUp(sh *shard, survey *metadata.Survey) bool {
	b.mu.Lock()
	own, trustFrom := len(b.running[sh.Runner]), b.trustFrom
	due := own > 1 && time.Since(b.looked[sh.Runner]) >= balanceInterval && sh.reading.Load() > 0 && !sh.tasks.busy()
	if due {
		b.looked[sh.Runner] = time.Now()
	}
	b.mu.Unlock()
	if !due {
		return false
	}
	counts := make(map[string]int)
	for _, shard := range survey.Shards {
		if shard.Lease != 0 && shard.Number != metadata.DrainerShard {
			counts[shard.Worker]++
		}
	}
	hasFewer := func(worker string) bool { return worker != sh.Worker && counts[worker] < own-1 }
	return slices.ContainsFunc(sh.Peers(sh.ctx, trustFrom), hasFewer)
}
