package stream

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/frontier"
	"github.com/tideline-cdc/tideline/internal/order/position"
	follow "github.com/tideline-cdc/tideline/internal/stream"
)

// A follower hands one partition's records to the merge. It implements [follow.Consumer].
type follower struct {
	follow.Follower
	merger    *merger
	partition *frontier.Partition
	resumed   chan struct{}
}

func (m *merger) newFollower(partition *frontier.Partition, start time.Time, emulated bool) *follower {
	f := &follower{merger: m, partition: partition, resumed: make(chan struct{}, 1)}
	f.Follower = follow.Follower{
		Source: m.client, Token: partition.ID, Start: start, Span: m.span,
		Position: position.Position{Time: start},
		// A change waits for one from every partition.
		Heartbeat: follow.LeastHeartbeat,
	}
	if emulated {
		f.Emulator = &follow.Emulator{Now: m.now, Lag: follow.MergeLag}
	}
	return f
}

func (f *follower) Reserve(ctx context.Context, _ int) error {
	f.merger.mu.Lock()
	paused := f.merger.merge.Pause(f.partition)
	f.merger.mu.Unlock()
	if !paused {
		return nil
	}
	select {
	case <-f.resumed:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Leave and Move have nothing to wait for: the merge orders the partitions.
func (*follower) Leave(context.Context) error                { return nil }
func (*follower) Move(context.Context, *follow.Record) error { return nil }

func (f *follower) Data(_ context.Context, r *follow.Record) error {
	f.merger.mu.Lock()
	defer f.merger.mu.Unlock()
	return f.merger.merge.Append(f.partition, r.Time, r.Transaction, r.Changes)
}

func (f *follower) Announce(ctx context.Context, partitions []follow.Partition, start time.Time, _ bool) error {
	f.merger.mu.Lock()
	defer f.merger.mu.Unlock()
	for _, p := range partitions {
		f.merger.follow(ctx, p.Token, start, f.Emulated())
	}
	return nil
}

func (f *follower) Consumed([]follow.Record) {
	f.merger.mu.Lock()
	defer f.merger.mu.Unlock()
	f.merger.merge.Advance(f.partition, f.Position.Time)
	f.merger.wake()
}

func (f *follower) Trouble(err error) {
	if err != nil {
		at := f.Position.Time.Format(time.RFC3339Nano)
		f.merger.warnSeldom("Reading waits at %s, and Tideline keeps trying: %v", at, err)
	}
}
