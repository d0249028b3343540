package queue

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// How old an index may be while the pipeline is at a limit, while it merely has
// queues, and while it has none.
const (
	recountAtLimit = 500 * time.Millisecond
	recountQueued  = 2 * time.Second
	recountIdle    = 5 * time.Second
)

// countTimeout ends a read that Spanner's client would retry for ever.
const countTimeout = 20 * time.Second

// An Index knows which queues there are, and how near the pipeline is to its
// limits. Each of this worker's commits tells it every queue that was touched, and
// it learns of the rest by recounting. It forgets a queue only in a recount, which
// shows in the same snapshot where that queue's changes may have gone.
type Index struct {
	store    *metadata.Store
	pipeline *metadata.Pipeline
	counting *semaphore.Weighted
	// any and full spare a healthy stream the lock.
	any, full atomic.Bool

	mu sync.Mutex
	// queues has a table's queue under the table's name alone.
	queues map[rowcodec.RowID]metadata.KeyStatus
	// refused has the tables that the sink takes nothing of, each with whether it is the
	// queue of one of its keys that says so.
	refused map[string]bool
	// heldKeys counts by table those that are held, by themselves or with their table.
	heldKeys  map[string]int
	held      int
	bytes     int64
	countedAt time.Time
	// noted has the queues that were noted since the present recount began.
	noted []metadata.Key
	// room is closed when the pipeline is within its limits again.
	room chan struct{}
}

func newIndex(store *metadata.Store, pipeline *metadata.Pipeline) *Index {
	return &Index{
		store:    store,
		pipeline: pipeline,
		counting: semaphore.NewWeighted(1),
		queues:   make(map[rowcodec.RowID]metadata.KeyStatus),
		room:     make(chan struct{}),
	}
}

// Any reports whether there may be a queue.
func (c *Index) Any() bool { return c.any.Load() }

// Behind reports whether a change's table and its key may have queues, which
// the change must then follow.
func (c *Index) Behind(change *rowcodec.Change) (table, key bool) {
	if !c.any.Load() {
		return false, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	_, table = c.queues[rowcodec.RowID(change.Table)]
	_, key = c.queues[change.Row]
	return table, key
}

func (c *Index) isTableRefused(table string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, refused := c.refused[table]
	return refused
}

// hasRefusedKey reports whether one of a table's keys is probing it. Its queue waits for that.
func (c *Index) hasRefusedKey(table string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.refused[table]
}

// HeldKeys counts a table's keys that are held.
func (c *Index) HeldKeys(table string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.heldKeys[table]
}

func (c *Index) atHeldLimit() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.held >= c.pipeline.Settings.Limits.HeldKeys
}

// WaitForRoom returns once the pipeline is within its limits. This wait is what pauses reading.
func (c *Index) WaitForRoom(ctx context.Context) error {
	for c.full.Load() {
		c.mu.Lock()
		room, full := c.room, c.full.Load()
		c.mu.Unlock()
		if !full {
			break
		}
		select {
		case <-room:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// note takes in a commit of this worker's.
func (c *Index) note(touched metadata.Touched, entries []metadata.Entry) {
	if len(touched.Begun)+len(touched.Extended) == 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, entry := range entries {
		for _, item := range entry.Items {
			c.bytes += int64(len(item.Data))
		}
	}
	keys := slices.Concat(touched.Begun, touched.Extended)
	for _, key := range keys {
		c.queues[rowcodec.RowOf(key.Table, key.KeyJSON)] = key.KeyStatus
	}
	c.noted = append(c.noted, keys...)
	c.sumUp()
}

func (c *Index) sumUp() {
	c.held = 0
	c.refused = make(map[string]bool)
	c.heldKeys = make(map[string]int)
	for _, key := range c.queues {
		if key.ErrorClass == metadata.TableRefused {
			c.refused[key.Table] = c.refused[key.Table] || !key.IsTable()
		}
		if key.Held || key.ErrorClass == metadata.TableRefused {
			c.heldKeys[key.Table]++
		}
	}
	for table, n := range c.heldKeys {
		if _, refused := c.refused[table]; !refused { // a held table counts as one thing
			c.held += n
		}
	}
	limits := c.pipeline.Settings.Limits
	c.any.Store(len(c.queues) > 0)
	full := c.held >= limits.HeldKeys || c.bytes >= limits.QueuedBytes
	if c.full.Swap(full) && !full {
		close(c.room)
		c.room = make(chan struct{})
	}
}

// Recount reads the queues, by a strong read, and returns them.
func (c *Index) Recount(ctx context.Context) ([]metadata.Key, error) {
	if err := c.counting.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer c.counting.Release(1)
	c.mu.Lock()
	c.noted = nil
	before := c.bytes
	c.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	keys, err := c.store.Keys(ctx, c.pipeline.Pipeline)
	if err == nil && c.any.Load() { // a queue that has gone with its pipeline was never delivered
		err = c.store.CheckTerm(ctx, c.pipeline.Term)
	}
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queues = make(map[rowcodec.RowID]metadata.KeyStatus, len(keys))
	c.bytes = c.bytes - before
	c.countedAt = time.Now()
	for _, key := range keys {
		c.queues[rowcodec.RowOf(key.Table, key.KeyJSON)] = key.KeyStatus
		c.bytes += key.QueuedBytes
	}
	for _, key := range c.noted {
		c.queues[rowcodec.RowOf(key.Table, key.KeyJSON)] = key.KeyStatus
	}
	c.sumUp()
	return keys, nil
}

func (c *Index) keepCounting(ctx context.Context) {
	for wait.Sleep(ctx, recountAtLimit) == nil {
		maxAge := recountIdle
		if c.full.Load() {
			maxAge = recountAtLimit
		} else if c.any.Load() {
			maxAge = recountQueued
		}
		c.mu.Lock()
		due := time.Since(c.countedAt) >= maxAge
		c.mu.Unlock()
		if due {
			_, _ = c.Recount(ctx) // an outage shows in the commits
		}
	}
}
