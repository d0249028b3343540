package reader

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/delivery"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	progressPoll = 100 * time.Millisecond
	// A turn without progress ends after this long, or two heartbeat intervals
	// if that is longer, since its pipeline may be paused at a limit.
	fruitlessTurn = time.Minute
)

// awaitEndOfTurn returns when the reader should make way, or ctx ends. A turn
// that began at the mark must first move it. Otherwise a partition whose first
// heartbeat, or whose way back to the middle of a large transaction, takes
// longer than a turn would never get anywhere.
func (l *lease) awaitEndOfTurn(ctx context.Context, from delivery.Mark) {
	began := time.Now()
	select {
	case <-l.host.Yield():
	case <-ctx.Done():
		return
	}
	moved := func() bool { return from.Position.Before(l.ledger.Mark().Position) }
	if moved() {
		return
	}
	patience := max(fruitlessTurn, 2*time.Duration(l.Settings.Source.HeartbeatInterval))
	for !moved() {
		if time.Since(began) > patience || wait.Sleep(ctx, progressPoll) != nil {
			return
		}
	}
	if len(from.Position.Seen) > 0 && l.ledger.Mark().Changes > from.Changes {
		// As much time for new records as went on skipping old ones.
		_ = wait.Sleep(ctx, time.Since(began))
	}
}
