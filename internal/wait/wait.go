// Package wait paces retries and polls, and ends waits early.
package wait

import (
	"context"
	"time"
)

// Sleep waits for d, or until ctx ends. Workflows use timers instead.
func Sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Backoff returns first, doubled for each failure after the first, up to most.
func Backoff(failures int, first, most time.Duration) time.Duration {
	return min(first<<min(max(failures-1, 0), 20), most)
}

// Nudge wakes whoever waits on a channel with room for one value, unless a wake-up is pending.
func Nudge(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}
