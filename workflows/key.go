package workflows

import (
	"errors"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	firstRetry = 250 * time.Millisecond
	// sink.timeout bounds each write, and heartbeats detect a dead worker.
	applyTimeout = 24 * time.Hour
)

type key struct {
	protocol.KeyInput
	wake, retry, skip workflow.ReceiveChannel
	errors            int
	// ordered is true from an operator's signal until the next attempt.
	ordered bool
}

// sequenceKey applies one key's stored queue, oldest first, until it is empty.
// Its workflow ID makes it the only one to do so.
func sequenceKey(ctx workflow.Context, in protocol.KeyInput) (protocol.KeyResult, error) {
	k := &key{
		KeyInput: in,
		wake:     workflow.GetSignalChannel(ctx, protocol.SignalWake),
		retry:    workflow.GetSignalChannel(ctx, protocol.SignalRetry),
		skip:     workflow.GetSignalChannel(ctx, protocol.SignalSkip),
	}
	if err := workflow.SetQueryHandler(ctx, protocol.QueryStatus,
		func() (protocol.KeyResult, error) { return k.Last, nil }); err != nil {
		return k.Last, err
	}
	err := k.run(ctx)
	return k.Last, err
}

func (k *key) run(ctx workflow.Context) error {
	for {
		workflow.SetCurrentDetails(ctx, describeKey(k.KeyInput))
		if historyIsLong(ctx) {
			k.receiveOrders() // signals do not carry over, but what they asked for does
			return workflow.NewContinueAsNewError(ctx, protocol.SequenceKey, k.KeyInput)
		}
		pause, err := k.apply(ctx)
		if err != nil {
			return err
		}
		workflow.SetCurrentDetails(ctx, describeKey(k.KeyInput))
		closing := k.Last.Outcome == protocol.Finished || k.Last.Outcome == protocol.Halted
		// A wake-up that came during the activity can mean a queue made since.
		if closing && !pending(k.wake) {
			drain(k.retry)
			drain(k.skip)
			return nil
		}
		if pause > 0 {
			if _, err := sleep(ctx, pause, "Wait before trying the change again", k.wake, k.retry, k.skip); err != nil {
				return err
			}
		}
	}
}

// apply runs the activity once, and returns how long to wait before the next.
func (k *key) apply(ctx workflow.Context) (pause time.Duration, err error) {
	k.receiveOrders()
	input := protocol.ApplyInput{Ref: k.Ref, Key: k.Key, Idle: !k.Skipping && workflow.Now(ctx).Before(k.NotBefore)}
	input.Ordered, k.ordered = k.ordered || k.Skipping, false
	if k.Skipping {
		input.Skip = k.Last.Head
	}
	options := workflow.ActivityOptions{
		Summary:             "Write the row's oldest changes",
		StartToCloseTimeout: applyTimeout,
		HeartbeatTimeout:    time.Duration(k.Failover),
		// Retries are timers, which an operator's signal can cut short.
		RetryPolicy: &temporal.RetryPolicy{MaximumAttempts: 1},
	}
	if k.Last.Held {
		options.TaskQueue = protocol.RetryQueue(workflow.GetInfo(ctx).TaskQueueName)
	}
	var result protocol.KeyResult
	err = offerActivity(ctx, options, protocol.ApplyQueue, input).Get(ctx, &result)
	// A write that failed is a failed activity, for the UI to show, and still has a result.
	if failure, ok := errors.AsType[*temporal.ApplicationError](err); ok &&
		failure.Type() == protocol.ErrorWriteFailed {
		err = failure.Details(&result)
	}
	if ctx.Err() != nil {
		return 0, ctx.Err()
	}
	if err != nil {
		k.errors++
		k.Last.Outcome, k.Last.Detail = protocol.Blocked, cause(err)
		return wait.Backoff(k.errors, firstRetry, longestSleep), nil
	}
	now := workflow.Now(ctx)
	if result.Outcome == protocol.Waiting {
		return min(k.NotBefore.Sub(now), longestSleep), nil
	}
	result.Applied += k.Last.Applied
	k.Last = result
	k.errors = 0
	k.NotBefore = now.Add(time.Duration(result.RetryAfter))
	if result.Outcome != protocol.Blocked {
		k.Skipping = false
		if input.Skip != 0 { // a second signal for the same change must not take the next
			drain(k.skip)
		}
		return 0, nil
	}
	// A skip that came before this run knew the failing change can name it now.
	k.Skipping = k.Skipping && input.Skip == 0
	if k.Skipping {
		return 0, nil
	}
	return min(max(time.Duration(max(result.Pause, result.RetryAfter)), firstRetry), longestSleep), nil
}

func (k *key) receiveOrders() {
	drain(k.wake)
	if drain(k.retry) > 0 {
		k.NotBefore, k.ordered = time.Time{}, true
	}
	k.Skipping = drain(k.skip) > 0 || k.Skipping
}
