package read

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/gate"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// This file is where a partition waits for those that had its keys before. Under
// `sequencing: transaction` the merge orders the partitions, so only a snapshot is waited for.

const (
	// forever is the patience of a reader that keeps no other from a slot, and briefly that of one that may.
	forever = 100 * 365 * 24 * time.Hour
	briefly = 2 * time.Second
)

// passStartGate returns nil once the partition may begin, however long that takes.
func (r *reader) passStartGate(ctx context.Context) error {
	p, row := r.shard.pipeline, r.row
	everyone := gate.Gate{At: row.StartTimestamp, On: []string{gate.Everyone}, Until: gate.Finished}
	if row.ID != metadata.RootID && r.shard.merged == nil {
		if err := r.passIfUngated(ctx, r.Position.Time, forever); err != nil {
			return err
		}
	}
	switch {
	case row.Changes > 0: // it has passed
		return nil
	case row.ID == metadata.RootID && p.SnapshotAt.IsZero():
		return nil
	case row.ID == metadata.RootID: // the snapshot's tasks stand just before it, and announce further ones
		return r.pass(ctx, everyone, "the snapshot", forever)
	case r.shard.merged != nil:
		return nil
	case p.Emulated:
		// Google's emulator sends all data to one live partition, and moves that role between
		// unrelated lineages. So a partition waits until every other has reached its start.
		return r.pass(ctx, everyone, gate.Everyone, forever)
	default:
		parents := gate.Gate{At: row.StartTimestamp, On: metadata.PartitionIDs(row.ParentTokens), Until: gate.Finished}
		return r.pass(ctx, parents, "its parents", forever)
	}
}

// Move waits until the sources of a move-in have handed over everything before it. It first
// has its own progress committed, which is what lets two partitions swap keys.
func (r *reader) Move(ctx context.Context, record *stream.Record) error {
	for _, destination := range metadata.PartitionIDs(record.MoveOut) {
		r.Position.MoveOut(record.Time, destination)
	}
	if r.shard.merged != nil {
		return nil
	}
	sources := metadata.PartitionIDs(record.MoveIn)
	r.movesIn = slices.Compact(slices.Sorted(slices.Values(slices.Concat(r.movesIn, sources))))
	r.send()
	if err := r.feed.Flush(ctx); err != nil {
		return err
	}
	if err := r.ledger.Commit(); err != nil {
		return err
	}
	return r.passMove(ctx, gate.Gate{At: record.Time, On: sources, Until: gate.Reached(record.Time)})
}

// Leave keeps the position at the time of its move-ins until each source has made its
// matching move-out. By now every record at that time has been read.
func (r *reader) Leave(ctx context.Context) error {
	// A merge can stop between any two commit times, and the position must follow it that far.
	if r.shard.merged != nil {
		r.send()
	}
	if len(r.movesIn) == 0 {
		return nil
	}
	r.send()
	if err := r.feed.Flush(ctx); err != nil {
		return err
	}
	at := r.Position.Time
	if err := r.passMove(ctx, gate.Gate{At: at, On: r.movesIn, Until: gate.MovedOut(at, r.row.ID)}); err != nil {
		return err
	}
	r.movesIn = nil
	return nil
}

func (r *reader) passMove(ctx context.Context, g gate.Gate) error {
	const named = 3
	if len(g.On) == 0 {
		return nil
	}
	what := "the partitions that keys move in from (" + strings.Join(g.On[:min(len(g.On), named)], ", ") + ")"
	patience := forever
	if r.takesTurns() {
		patience = briefly
	}
	if err := r.passIfUngated(ctx, g.At, patience); err != nil {
		return err
	}
	return r.pass(ctx, g, what, patience)
}

// passIfUngated waits for all partitions to reach a time, if one of them may have been read past it
// under `sequencing: transaction`. That one's position would open gates that it has not passed itself.
func (r *reader) passIfUngated(ctx context.Context, at time.Time, patience time.Duration) error {
	if !at.Before(r.shard.pipeline.UngatedBefore) {
		return nil
	}
	everyone := gate.Gate{At: at, On: []string{gate.Everyone}, Until: gate.Finished}
	return r.pass(ctx, everyone, gate.Everyone, patience)
}

func (r *reader) pass(ctx context.Context, g gate.Gate, what string, patience time.Duration) error {
	if len(g.On) == 0 || !hasGates {
		return nil
	}
	r.ledger.SetWait(what)
	defer r.ledger.SetWait("")
	shut, err := r.shard.gates.Wait(ctx, g, patience)
	if err == nil && len(shut) > 0 {
		return errTurnIsOver
	}
	return err
}
