package delivery

import (
	"context"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
)

// With 11 columns each, this many checkpoints and a page of announcements stay
// under Spanner's 80,000 mutations. Seen lists are bounded apart.
const (
	maxGroup     = 500
	maxGroupSeen = 1 << 20
)

// A committer merges the checkpoints that wait at the same time into one
// commit, so that a thousand partitions do not make a thousand transactions.
type committer struct {
	store    *metadata.Store
	pipeline *metadata.Pipeline

	mu      sync.Mutex
	waiting []pendingCheckpoint
	running bool
}

type pendingCheckpoint struct {
	metadata.Checkpoint
	done chan receipt
}

type receipt struct {
	metadata.Receipt
	// follows is true if the commit finished another partition first.
	follows bool
}

// commit waits for company before it begins a commit, if none is under way.
func (c *committer) commit(checkpoint metadata.Checkpoint, company time.Duration) receipt {
	done := make(chan receipt, 1)
	c.mu.Lock()
	c.waiting = append(c.waiting, pendingCheckpoint{checkpoint, done})
	if !c.running {
		c.running = true
		time.AfterFunc(company, c.run)
	}
	c.mu.Unlock()
	return <-done
}

func (c *committer) run() {
	for group := c.take(); len(group) > 0; group = c.take() {
		checkpoints := make([]metadata.Checkpoint, len(group))
		for i, pending := range group {
			checkpoints[i] = pending.Checkpoint
		}
		ctx, cancel := context.WithTimeout(context.Background(), commitTimeout)
		receipts, err := c.store.Checkpoint(ctx, c.pipeline, checkpoints)
		cancel()
		finished := false
		for i, pending := range group {
			if err != nil {
				pending.done <- receipt{Receipt: metadata.Receipt{Err: err}}
				continue
			}
			pending.done <- receipt{receipts[i], finished}
			finished = finished || pending.Finish && receipts[i].Err == nil
		}
	}
}

func (c *committer) take() []pendingCheckpoint {
	c.mu.Lock()
	defer c.mu.Unlock()
	n, announced, seen := 0, 0, 0
	for ; n < min(len(c.waiting), maxGroup) && announced < metadata.PageSize && seen < maxGroupSeen; n++ {
		announced += len(c.waiting[n].Announce)
		seen += len(c.waiting[n].Position.Seen)
	}
	group := c.waiting[:n:n]
	c.waiting, c.running = c.waiting[n:], n > 0
	return group
}
