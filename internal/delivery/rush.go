package delivery

import (
	"sync"
	"time"
)

const (
	// rushRate is how many partitions may finish in a second, each at once.
	rushRate = 10
	// rushTick is how often they finish beyond that, all together.
	rushTick = 500 * time.Millisecond
)

// A rush notices that many partitions are finishing. Each commit that finishes
// some costs the detector a signal, and a group to mark and claim, so then it
// is quicker for all if they wait for each other.
type rush struct {
	mu              sync.Mutex
	second          time.Time
	count, previous int
}

// delay counts a partition that is finishing, and returns how long it should wait.
func (r *rush) delay(now time.Time) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch second := now.Truncate(time.Second); second.Sub(r.second) {
	case 0:
	case time.Second:
		r.second, r.count, r.previous = second, 0, r.count
	default:
		r.second, r.count, r.previous = second, 0, 0
	}
	if r.count++; max(r.count, r.previous) <= rushRate {
		return 0
	}
	return now.Truncate(rushTick).Add(rushTick).Sub(now)
}
