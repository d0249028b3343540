package delivery

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// How old the count of held keys and queued bytes may be, while the pipeline is
// at a limit, while it merely has queues, and while it has none.
const (
	recountAtLimit = 250 * time.Millisecond
	recountQueued  = 2 * time.Second
	recountIdle    = 5 * time.Second
)

// pressure knows how near a pipeline is to its limits. It adds this worker's
// own doings at once and learns the other workers' by recounting, so several
// workers together can overshoot a limit by what they do in that time.
type pressure struct {
	store    *metadata.Store
	pipeline string
	limits   tideline.Limits
	// foreign lists the keys whose queues no reader began: repairs and redrives.
	foreign atomic.Pointer[[]rowcodec.RowID]

	mu      sync.Mutex
	held    int
	bytes   int64
	counted time.Time
	// reserved counts keys about to be held, which a recount cannot see yet.
	reserved int
	// additions detects an addition during a recount.
	additions int
}

func (p *pressure) add(held int, bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.held, p.bytes = p.held+held, p.bytes+bytes
	p.additions++
}

// reserve takes room for one more held key, if there is any.
func (p *pressure) reserve() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.held+p.reserved >= p.limits.HeldKeys {
		return false
	}
	p.reserved++
	return true
}

func (p *pressure) unreserve(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reserved -= n
}

// wait returns once the pipeline is within both limits.
func (p *pressure) wait(ctx context.Context) error { return p.waitFor(ctx, true) }

// waitForHeld returns once another key could be held.
func (p *pressure) waitForHeld(ctx context.Context) error { return p.waitFor(ctx, false) }

func (p *pressure) waitFor(ctx context.Context, bytesToo bool) error {
	for {
		if err := p.refresh(ctx); err != nil {
			return err
		}
		p.mu.Lock()
		full := p.held >= p.limits.HeldKeys || bytesToo && p.bytes >= p.limits.QueuedBytes
		p.mu.Unlock()
		if !full {
			return nil
		}
		if err := wait.Sleep(ctx, recountAtLimit); err != nil {
			return err
		}
	}
}

// refresh recounts if the count is old.
func (p *pressure) refresh(ctx context.Context) error {
	p.mu.Lock()
	maxAge := recountIdle
	if p.held >= p.limits.HeldKeys || p.bytes >= p.limits.QueuedBytes {
		maxAge = recountAtLimit
	} else if p.held > 0 || p.bytes > 0 {
		maxAge = recountQueued
	}
	if time.Since(p.counted) < maxAge {
		p.mu.Unlock()
		return nil
	}
	p.counted = time.Now() // others go on with the old count meanwhile
	p.mu.Unlock()
	_, err := p.recount(ctx)
	return err
}

// recount reads the keys that have queues, by a strong read.
func (p *pressure) recount(ctx context.Context) ([]metadata.Key, error) {
	p.mu.Lock()
	before := p.additions
	p.mu.Unlock()
	keys, err := p.store.Keys(ctx, p.pipeline)
	if err != nil {
		return nil, err
	}
	held, bytes := 0, int64(0)
	var foreign []rowcodec.RowID
	for _, key := range keys {
		if bytes += key.QueuedBytes; key.Held {
			held++
		}
		if key.PartitionID == "" {
			foreign = append(foreign, rowcodec.RowOf(key.Table, key.KeyJSON))
		}
	}
	p.foreign.Store(&foreign)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.additions != before {
		held, bytes = max(held, p.held), max(bytes, p.bytes)
	}
	p.held, p.bytes = held, bytes
	return keys, nil
}
