package webhook

import (
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
)

const (
	// defaultPatience is the default of sink.timeout.
	defaultPatience = 30 * time.Second
	// maxConflicts bounds memory. Forgetting one only makes it wait again.
	maxConflicts = 100_000
)

// conflicts tells the two meanings of 409 apart. A receiver answers it to a
// repeat of a request that it is still working on, which passes, and to a change
// that it refuses, which does not.
type conflicts struct {
	// patience is how long a request can be in progress.
	patience time.Duration

	mu sync.Mutex
	// since has, by change ID, when its request first got 409.
	since map[string]time.Time
}

// lastsTooLong records a 409, and reports whether it has lasted too long to be a repeat.
func (c *conflicts) lastsTooLong(changes []tideline.Change) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.since == nil || len(c.since) > maxConflicts {
		c.since = make(map[string]time.Time)
	}
	now, lastsTooLong := time.Now(), true
	for i := range changes {
		first, ok := c.since[changes[i].ID]
		if !ok {
			first, c.since[changes[i].ID] = now, now
		}
		lastsTooLong = lastsTooLong && now.Sub(first) >= c.patience
	}
	return lastsTooLong
}

func (c *conflicts) forget(changes []tideline.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := 0; i < len(changes) && len(c.since) > 0; i++ {
		delete(c.since, changes[i].ID)
	}
}
