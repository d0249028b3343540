package read

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file has partitions take turns, on a worker whose user has bounded how many are read at once.

const (
	// turnLength is how long a partition reads before it makes way for one that waits.
	turnLength   = 3 * time.Second
	progressPoll = 100 * time.Millisecond
	// A turn without progress ends after this long, or two heartbeat intervals
	// if that is longer, since its pipeline may be paused at a limit.
	fruitlessTurn = time.Minute
)

var errTurnIsOver = errors.New("another partition has its turn")

// takesTurns is false in a merge, which needs all partitions at once.
func (r *reader) takesTurns() bool { return r.shard.Balancer.slots != nil && r.shard.merged == nil }

// inTurn calls read in one of the worker's slots, until others have waited long enough.
func (r *reader) inTurn(ctx context.Context, read func(context.Context) error) error {
	if !r.takesTurns() {
		return read(ctx)
	}
	b := r.shard.Balancer
	b.waiting.Add(1)
	err := b.slots.Acquire(ctx, 1)
	b.waiting.Add(-1)
	if err != nil {
		return err
	}
	defer b.slots.Release(1)
	turn, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	go func() {
		r.awaitEndOfTurn(turn)
		stop(errTurnIsOver)
	}()
	if err := read(turn); err != nil {
		return cmp.Or(context.Cause(turn), err)
	}
	return nil
}

// awaitEndOfTurn returns when another partition waits, or ctx ends. But a turn must first
// move the ledger's mark. Otherwise a partition whose first heartbeat, or whose way back to
// the middle of a large transaction, takes longer than a turn would never get anywhere.
func (r *reader) awaitEndOfTurn(ctx context.Context) {
	began, from := time.Now(), r.ledger.Mark()
	for wanted := false; !wanted; wanted = r.shard.Balancer.waiting.Load() > 0 {
		if wait.Sleep(ctx, turnLength) != nil {
			return
		}
	}
	moved := func() bool { return from.Position.Before(r.ledger.Mark().Position) }
	if moved() {
		return
	}
	for !moved() {
		if time.Since(began) > max(fruitlessTurn, 2*r.Heartbeat) || wait.Sleep(ctx, progressPoll) != nil {
			return
		}
	}
	if len(from.Position.Seen) > 0 && r.ledger.Mark().Changes > from.Changes {
		// As much time for new records as went on skipping old ones.
		_ = wait.Sleep(ctx, time.Since(began))
	}
}
