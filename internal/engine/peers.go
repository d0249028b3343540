package engine

import (
	"context"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/control/supervisor"
)

// Temporal Cloud allows a namespace 30 visibility calls a second, and a look at a
// task queue's pollers is one. Each worker waits this long for each worker that there
// is, so that together they make at most two a second.
const (
	lookIntervalPerWorker = 500 * time.Millisecond
	leastLookInterval     = 2 * time.Second
)

// peers knows the workers of each task queue, from one look for all of this worker's pipelines.
type peers struct {
	mu     sync.Mutex
	queues map[string]*look
}

type look struct {
	at      time.Time
	pollers []supervisor.Poller
}

// A describe asks Temporal for a task queue's pollers.
type describe func(ctx context.Context, taskQueue string) ([]supervisor.Poller, error)

// of returns the identities of the workers that have polled a task queue after a time.
func (p *peers) of(ctx context.Context, ask describe, taskQueue string, after time.Time) (identities []string) {
	for _, poller := range p.pollers(ctx, ask, taskQueue) {
		if poller.At.After(after) {
			identities = append(identities, poller.Identity)
		}
	}
	return identities
}

func (p *peers) pollers(ctx context.Context, ask describe, taskQueue string) []supervisor.Poller {
	p.mu.Lock()
	last := p.queues[taskQueue]
	if last == nil {
		last = new(look)
		p.queues[taskQueue] = last
	}
	known := last.pollers
	due := time.Since(last.at) >= max(leastLookInterval, time.Duration(len(known))*lookIntervalPerWorker)
	if due {
		last.at = time.Now()
	}
	p.mu.Unlock()
	if !due {
		return known
	}
	found, err := ask(ctx, taskQueue)
	if err != nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	last.pollers = found
	return found
}
