package simulation

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file has the loops of the detector's descendants, as package workflows has them, without
// histories. Their own tests and the replay test hold the real ones.

const (
	longestSleep        = 20 * time.Second
	leastShardHeartbeat = time.Minute
	firstWait           = 500 * time.Millisecond
	lastWait            = 5 * time.Second
	firstRetry          = 250 * time.Millisecond
)

func (t *temporal) startChildren(ref protocol.Ref, work protocol.Orphans) {
	for _, key := range work.Keys {
		k := &keyWorkflow{temporal: t, key: key}
		t.ensure(protocol.KeyWorkflowID(ref.Pipeline, key), "", ref, k.sequence)
	}
	for _, shard := range work.Shards {
		t.ensure(protocol.ShardWorkflowID(ref.Pipeline, shard), "", ref, func(r *run) { t.readShard(r, shard) })
	}
}

// readShard is ReadShard, and for the drainer's shard DrainQueues.
func (t *temporal) readShard(r *run, shard int64) {
	var excuse atomic.Pointer[protocol.Excuse] // of the last offer
	read := func(ctx context.Context, w *worker) (protocol.PartitionResult, error) {
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		defer context.AfterFunc(w.running, stop)()
		result, err := w.engine.RunShard(ctx, protocol.ShardInput{Ref: r.ref, Shard: shard, Excuse: excuse.Swap(nil)})
		excuse.Store(excuseOf(err))
		return result, err
	}
	heartbeatTimeout := max(time.Duration(r.ref.Failover), leastShardHeartbeat)
	var before protocol.Outcome
	for setbacks := 0; r.ctx.Err() == nil; {
		t.receive(r, protocol.SignalWake)
		excuse.Store(nil)
		began := time.Now()
		result, err := execute(r.ctx, t, r, heartbeatTimeout, read)
		switch {
		case errors.Is(err, errTimeout), r.ctx.Err() != nil: // another worker takes over at once
			result.Outcome = protocol.Again
		case excuseOf(err) != nil:
			result.Outcome = protocol.Waiting
		case err != nil:
			result = protocol.PartitionResult{Outcome: protocol.Blocked, Detail: err.Error()}
		}
		setbacks++
		if time.Since(began) > longestSleep || result.Outcome != before {
			setbacks = 1
		}
		before = result.Outcome
		switch result.Outcome {
		case protocol.Finished, protocol.Halted:
			return
		case protocol.Waiting:
			t.sleep(r.ctx, r, wait.Backoff(setbacks, firstWait, lastWait), protocol.SignalWake)
		case protocol.Blocked:
			t.world.trace.add("Temporal", "%s is blocked: %s", r.id, result.Detail)
			t.sleep(r.ctx, r, wait.Backoff(setbacks, time.Second, longestSleep), protocol.SignalWake)
		}
	}
}

// A keyWorkflow is one execution of SequenceKey.
type keyWorkflow struct {
	*temporal
	key       protocol.Key
	last      protocol.KeyResult
	notBefore time.Time
	skipping  bool
	failures  int
}

func (k *keyWorkflow) sequence(r *run) {
	for r.ctx.Err() == nil {
		pause := k.apply(r)
		if k.last.Outcome == protocol.Finished || k.last.Outcome == protocol.Halted {
			return
		}
		if pause > 0 {
			k.sleep(r.ctx, r, pause, protocol.SignalWake, protocol.SignalRetry, protocol.SignalSkip)
		}
	}
}

func (k *keyWorkflow) receiveOrders(r *run) protocol.ApplyInput {
	k.receive(r, protocol.SignalWake)
	retry := k.receive(r, protocol.SignalRetry)
	if retry {
		k.notBefore = time.Time{}
	}
	k.skipping = k.receive(r, protocol.SignalSkip) || k.skipping
	in := protocol.ApplyInput{
		Ref: r.ref, Key: k.key, Idle: !k.skipping && time.Now().Before(k.notBefore), Ordered: retry || k.skipping,
	}
	if k.skipping {
		in.Skip = k.last.Head
	}
	return in
}

// apply runs the activity once, and returns how long to wait before the next.
func (k *keyWorkflow) apply(r *run) (pause time.Duration) {
	in := k.receiveOrders(r)
	apply := func(ctx context.Context, w *worker) (protocol.KeyResult, error) { return w.engine.ApplyQueue(ctx, in) }
	result, err := execute(r.ctx, k.temporal, r, time.Duration(r.ref.Failover), apply)
	if err != nil {
		k.failures++
		k.last.Outcome = protocol.Blocked
		return wait.Backoff(k.failures, firstRetry, longestSleep)
	}
	if result.Outcome == protocol.Waiting {
		return min(time.Until(k.notBefore), longestSleep)
	}
	k.last = result
	k.failures = 0
	k.notBefore = time.Now().Add(time.Duration(result.RetryAfter))
	if result.Outcome != protocol.Blocked {
		k.skipping = false
		if in.Skip != 0 { // a second signal for the same change must not take the next
			k.receive(r, protocol.SignalSkip)
		}
		return 0
	}
	// A skip that came before this run knew the failing change can name it now.
	k.skipping = k.skipping && in.Skip == 0
	if k.skipping {
		return 0
	}
	return min(max(time.Duration(result.Pause), time.Duration(result.RetryAfter), firstRetry), longestSleep)
}
