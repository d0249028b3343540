package reader

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/delivery"
	"github.com/tideline-cdc/tideline/internal/gate"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// briefWait is how long a gate is waited for in the activity's slot. A
	// longer wait is the workflow's.
	briefWait = 2 * time.Second
	firstLook = 10 * time.Millisecond
	lastLook  = 200 * time.Millisecond
)

// passStartGate returns nil if the partition may begin. One that has had a
// lease has passed already, and its parents' rows may be gone since.
func (l *lease) passStartGate(ctx context.Context) error {
	switch {
	case l.partition.RunningAt.Valid:
		return nil
	case l.partition.ID == metadata.RootID:
		// Its parents are the snapshot's tasks, which announce further ones.
		if l.SnapshotAt.IsZero() {
			return nil
		}
		return l.await(ctx, 0, "the snapshot's chunks", l.unfinished(metadata.PartitionStatus.IsUnfinishedSnapshot))
	case l.Emulated:
		return l.await(ctx, briefWait, "earlier partitions", l.unfinished(startedBefore(l.partition.StartTimestamp)))
	default:
		// No need to linger: the last parent to finish wakes the workflow.
		parents := gate.Gate{At: l.partition.StartTimestamp, On: metadata.PartitionIDs(l.partition.ParentTokens), Until: gate.Finished}
		return l.await(ctx, 0, "its parents", l.shut(parents))
	}
}

// A look returns the partitions that are waited for.
type look func(context.Context) ([]string, error)

func (l *lease) shut(g gate.Gate) look {
	return func(ctx context.Context) ([]string, error) {
		if len(g.On) == 0 {
			return nil, nil
		}
		known, err := l.Store.Progress(ctx, l.Term.Pipeline, g.On)
		return g.Waiting(known, l.Leg.Start), err
	}
}

func (l *lease) unfinished(counts func(metadata.PartitionStatus) bool) look {
	return func(ctx context.Context) (ids []string, err error) {
		partitions, err := l.Store.Unfinished(ctx, l.Term.Pipeline)
		for _, p := range partitions {
			if counts(p) {
				ids = append(ids, p.ID)
			}
		}
		return ids, err
	}
}

func (l *lease) await(ctx context.Context, patience time.Duration, what string, look look) error {
	began := time.Now()
	for looks := 1; ; looks++ {
		ids, err := look(ctx)
		if err != nil || len(ids) == 0 || !gatesHold {
			return err
		}
		if time.Since(began) >= patience {
			return waiting("waiting for %s: %d, among them %s", what, len(ids), strings.Join(ids[:min(len(ids), 3)], ", "))
		}
		if err := wait.Sleep(ctx, wait.Backoff(looks, firstLook, lastLook)); err != nil {
			return err
		}
	}
}

// move publishes this partition's side of a move, and then waits until the
// sources of a move-in have handed over everything before it. Publishing first
// is what lets two partitions swap keys.
func (s *scan) move(ctx context.Context, r *changestream.Record) error {
	for _, destination := range metadata.PartitionIDs(r.MoveOut) {
		s.mark.Position.MoveOut(r.Time, destination)
	}
	if err := s.send(ctx); err != nil {
		return err
	}
	if err := s.publish(ctx); err != nil {
		return err
	}
	sources := metadata.PartitionIDs(r.MoveIn)
	s.moveIns = slices.Compact(slices.Sorted(slices.Values(append(s.moveIns, sources...))))
	return s.passMove(ctx, gate.Gate{At: r.Time, On: sources, Until: gate.Reached(r.Time)})
}

// passMoveIns waits until the position may leave the time of its move-ins. By
// now every record at that time has been read, and every move-out published.
func (f *follower) passMoveIns(ctx context.Context) error {
	if len(f.moveIns) == 0 {
		return nil
	}
	if err := f.flush(ctx); err != nil {
		return err
	}
	at := f.mark.Position.Time
	if err := f.passMove(ctx, gate.Gate{At: at, On: f.moveIns, Until: gate.MovedOut(at, f.partition.ID)}); err != nil {
		return err
	}
	f.moveIns = nil
	return nil
}

func (l *lease) passMove(ctx context.Context, g gate.Gate) error {
	if len(g.On) == 0 {
		return nil
	}
	if err := l.await(ctx, briefWait, "the partitions that keys move in from", l.shut(g)); err != nil {
		return err
	}
	return l.push(ctx, &delivery.Segment{Reload: true})
}
