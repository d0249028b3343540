package tail

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/frontier"
	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// A follower hands one partition's records to the merge. It implements [stream.Consumer].
type follower struct {
	stream.Follower
	tail      *tail
	partition *frontier.Partition
	resumed   chan struct{}
}

func (t *tail) newFollower(partition *frontier.Partition, start time.Time, emulated bool) *follower {
	f := &follower{tail: t, partition: partition, resumed: make(chan struct{}, 1)}
	f.Follower = stream.Follower{
		Source: t.Client, Token: partition.ID, Start: start, Span: stream.Span{Start: t.Start, End: t.End},
		Position: position.Position{Time: start},
		// A change waits for one from every partition.
		Heartbeat: stream.LeastHeartbeat,
	}
	if emulated {
		f.Emulator = &stream.Emulator{Now: t.Now, Lag: stream.MergeLag}
	}
	return f
}

func (f *follower) Reserve(ctx context.Context, _ int) error {
	f.tail.mu.Lock()
	paused := f.tail.merge.Pause(f.partition)
	f.tail.mu.Unlock()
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
func (*follower) Move(context.Context, *stream.Record) error { return nil }

func (f *follower) Data(_ context.Context, r *stream.Record) error {
	f.tail.mu.Lock()
	defer f.tail.mu.Unlock()
	return f.tail.merge.Append(f.partition, r.Time, r.Transaction, r.Changes)
}

func (f *follower) Announce(ctx context.Context, partitions []stream.Partition, start time.Time, _ bool) error {
	f.tail.mu.Lock()
	defer f.tail.mu.Unlock()
	for _, p := range partitions {
		f.tail.follow(ctx, p.Token, start, f.Emulated())
	}
	return nil
}

func (f *follower) Consumed([]stream.Record) {
	f.tail.mu.Lock()
	defer f.tail.mu.Unlock()
	f.tail.merge.Advance(f.partition, f.Position.Time)
	f.tail.wake()
}

func (f *follower) Trouble(err error) {
	if err != nil {
		at := f.Position.Time.Format(time.RFC3339Nano)
		f.tail.warnSeldom("Output waits at %s, and Tideline keeps trying: %v", at, err)
	}
}
