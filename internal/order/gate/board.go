package gate

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	firstLook = 20 * time.Millisecond
	lastLook  = 500 * time.Millisecond
	// mostPublished bounds what the board remembers of partitions that are no longer
	// open. The metadata database has the rest.
	mostPublished = 10_000
)

// A Lookout reads what a worker cannot know by itself.
type Lookout interface {
	// Progress returns that of those of the partitions that have a row.
	Progress(ctx context.Context, ids []string) (map[string]Progress, error)
	ReadPosition(ctx context.Context) (time.Time, error)
	// BeforePassing is called before gates open on what was read. The other
	// workers may have queued changes of the keys that come through them.
	BeforePassing(ctx context.Context) error
}

// A Board is where a worker's partitions wait at their gates. A partition on the
// same worker opens a gate at once. For the others, one read serves all gates.
type Board struct {
	lookout Lookout
	look    chan struct{}

	mu sync.Mutex
	// open counts the ledgers of partitions that this worker is reading.
	open      map[string]int
	published map[string]Progress
	waiters   map[*waiter]bool
	// watchers has the waiters by the partitions that they wait for.
	watchers map[string][]*waiter
}

type waiter struct {
	// The gate's On has the partitions that still keep it shut.
	Gate
	passed chan struct{}
	// looked is closed after the first look that included the waiter, and err is the last look's.
	looked chan struct{}
	err    error
}

// NewBoard returns a board that works until ctx ends.
func NewBoard(ctx context.Context, lookout Lookout) *Board {
	b := &Board{
		lookout: lookout, look: make(chan struct{}, 1), open: make(map[string]int),
		published: make(map[string]Progress), waiters: make(map[*waiter]bool), watchers: make(map[string][]*waiter),
	}
	go b.keepLooking(ctx)
	return b
}

// Opened says that this worker reads a partition from its stored position, and
// will publish its progress.
func (b *Board) Opened(id string, from position.Position) {
	b.mu.Lock()
	b.open[id]++
	b.mu.Unlock()
	b.Publish(id, Progress{Position: from})
}

// Closed undoes Opened.
func (b *Board) Closed(id string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.open[id]--
	if b.open[id] <= 0 {
		delete(b.open, id)
	}
}

// Publish takes in progress that this worker has committed.
func (b *Board) Publish(id string, progress Progress) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.published) >= len(b.open)+mostPublished {
		maps.DeleteFunc(b.published, func(id string, _ Progress) bool { return b.open[id] == 0 })
	}
	progress.Position.Seen = nil
	b.published[id] = progress
	for _, w := range slices.Clone(b.watchers[id]) {
		b.narrow(w, w.Waiting(b.published, time.Time{}))
	}
	if progress.Finished && len(b.watchers[Everyone]) > 0 {
		b.lookSoon()
	}
}

func (b *Board) narrow(w *waiter, shut []string) {
	if !b.waiters[w] {
		return
	}
	for _, id := range w.On {
		if slices.Contains(shut, id) {
			continue
		}
		b.watchers[id] = slices.DeleteFunc(b.watchers[id], func(other *waiter) bool { return other == w })
		if len(b.watchers[id]) == 0 {
			delete(b.watchers, id)
		}
	}
	w.On = shut
	if len(shut) == 0 {
		delete(b.waiters, w)
		close(w.passed)
	}
}

func (b *Board) lookSoon() { wait.Nudge(b.look) }

// Wait returns once the gate is open. If patience ends first, it returns the
// partitions that keep the gate shut; it always looks once.
func (b *Board) Wait(ctx context.Context, g Gate, patience time.Duration) (shut []string, err error) {
	w := &waiter{Gate: g, passed: make(chan struct{}), looked: make(chan struct{})}
	b.mu.Lock()
	w.On = g.Waiting(b.published, time.Time{})
	if len(w.On) == 0 {
		b.mu.Unlock()
		return nil, nil
	}
	b.waiters[w] = true
	for _, id := range w.On {
		b.watchers[id] = append(b.watchers[id], w)
	}
	b.mu.Unlock()
	b.lookSoon()

	impatient := time.NewTimer(patience)
	defer impatient.Stop()
	select {
	case <-w.passed:
	case <-ctx.Done():
	case <-impatient.C:
		select {
		case <-w.passed:
		case <-w.looked:
		case <-ctx.Done():
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	shut = w.On
	if len(shut) == 0 {
		return nil, nil
	}
	b.narrow(w, nil)
	if ctx.Err() != nil {
		return shut, context.Cause(ctx)
	}
	return shut, w.err
}

func (b *Board) keepLooking(ctx context.Context) {
	timer := time.NewTimer(lastLook)
	defer timer.Stop()
	for looks := 1; ; looks++ {
		select {
		case <-b.look:
			looks = 1
		case <-timer.C:
		case <-ctx.Done():
			return
		}
		began := time.Now()
		b.lookOnce(ctx)
		took := time.Since(began)
		// With many gates, looking must leave time for reading.
		if wait.Sleep(ctx, min(2*took, lastLook)) != nil {
			return
		}
		timer.Reset(wait.Backoff(looks, firstLook, lastLook))
	}
}

func (b *Board) lookOnce(ctx context.Context) {
	b.mu.Lock()
	gates := make(map[*waiter]Gate, len(b.waiters))
	remote := make(map[string]bool)
	for w := range b.waiters {
		gates[w] = w.Gate
		for _, id := range w.On {
			if b.open[id] == 0 {
				remote[id] = true
			}
		}
	}
	b.mu.Unlock()

	cleared, err := b.read(ctx, gates, remote)

	b.mu.Lock()
	defer b.mu.Unlock()
	for w := range gates {
		w.err = err
		if err == nil {
			b.narrow(w, slices.DeleteFunc(slices.Clone(w.On), func(id string) bool {
				return slices.Contains(cleared[w], id)
			}))
		}
		select {
		case <-w.looked:
		default:
			close(w.looked)
		}
	}
}

// read returns, for each gate, the remote partitions that no longer keep it shut.
func (b *Board) read(
	ctx context.Context, gates map[*waiter]Gate, remote map[string]bool,
) (map[*waiter][]string, error) {
	if len(remote) == 0 {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	known, err := b.lookout.Progress(ctx, slices.Collect(maps.Keys(remote)))
	var readPosition time.Time
	if err == nil && len(known) < len(remote) {
		readPosition, err = b.lookout.ReadPosition(ctx)
	}
	if err != nil {
		return nil, err
	}
	cleared := make(map[*waiter][]string)
	for w, g := range gates {
		shut := g.Waiting(known, readPosition)
		for _, id := range g.On {
			if remote[id] && !slices.Contains(shut, id) {
				cleared[w] = append(cleared[w], id)
			}
		}
	}
	if len(cleared) == 0 {
		return nil, nil
	}
	return cleared, b.lookout.BeforePassing(ctx)
}
