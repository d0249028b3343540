package keeper

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file keeps the pipeline's row in the target's progress table. Its mark only grows,
// so one that has gone back shows a restore, or a failover to a standby that was behind.

const (
	// beatInterval is how far back a restore must go to be sure to show.
	beatInterval = 2 * time.Second
	// refusedPause spares Spanner's admin quota a schema change that is refused each time.
	refusedPause = time.Minute
)

const restored = "the replica was restored to an earlier state"

func (k *keeper) keepBeating(ctx context.Context) {
	for wait.Sleep(ctx, beatInterval) == nil {
		beating, cancel := context.WithTimeout(ctx, callTimeout)
		k.logFailure("mark the replica", k.beat(beating))
		cancel()
	}
}

// beat returns nil if the target keeps no mark, or may not.
func (k *keeper) beat(ctx context.Context) error {
	if k.tracker == nil {
		return nil
	}
	if err := k.beating.Acquire(ctx, 1); err != nil {
		return err
	}
	defer k.beating.Release(1)
	if time.Since(k.refusedAt) < refusedPause {
		return nil
	}
	p, notes, err := k.Store.PipelineWithNotes(ctx, k.name)
	if err != nil || p.Term != k.Pipeline.Term {
		return err
	}
	var through time.Time
	if p.Watermark.After(p.SnapshotAt) && p.DeadLetters == 0 && !notes.ReplicaIsOwed() && !k.isRestored {
		through = p.Watermark.Add(-time.Nanosecond).Truncate(time.Microsecond)
	}
	k.mu.Lock()
	last := k.upkeep.Mark
	k.mu.Unlock()

	found, err := k.tracker.Beat(ctx, last, through)
	if err != nil {
		return k.noteUnmarked(err)
	}
	k.isRestored = k.isRestored || found < last
	if k.isRestored {
		if err := k.owe(ctx, func(b *drift.Baseline, now time.Time) { b.OweAll(restored, now) }); err != nil {
			return err
		}
		k.Logger.Warn(restored + ", so all its tables are copied again")
		k.isRestored = false
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.upkeep.Mark, k.unmarked = found+1, ""
	return nil
}

// noteUnmarked returns only an error that passes by itself.
func (k *keeper) noteUnmarked(err error) error {
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	classed := sink.Classify(err)
	if classed.Class == tideline.Transient {
		return err
	}
	k.refusedAt = time.Now()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.unmarked = classed.Hint
	return nil
}

// owe adds to what the replica is owed, as of the source's present time.
func (k *keeper) owe(ctx context.Context, add func(b *drift.Baseline, now time.Time)) error {
	now, err := k.Source.Now(ctx)
	if err != nil {
		return err
	}
	return drift.Update(ctx, k.Store, k.Pipeline.Term, func(b *drift.Baseline) { add(b, now.UTC()) })
}
