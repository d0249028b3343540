package workflows

import (
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	firstGateSleep = 500 * time.Millisecond
	lastGateSleep  = 5 * time.Second
	// A partition can live for ever. Heartbeats, not this, detect a dead worker.
	readTimeout = 365 * 24 * time.Hour
)

type partition struct {
	protocol.PartitionInput
	wake, admit workflow.ReceiveChannel
	last        protocol.PartitionResult
}

// readPartition reads one partition until it ends or its pipeline halts.
func readPartition(ctx workflow.Context, in protocol.PartitionInput) (protocol.PartitionResult, error) {
	p := &partition{
		PartitionInput: in,
		wake:           workflow.GetSignalChannel(ctx, protocol.SignalWake),
		admit:          workflow.GetSignalChannel(ctx, protocol.SignalAdmit),
	}
	if err := workflow.SetQueryHandler(ctx, protocol.QueryStatus, func() (protocol.PartitionResult, error) { return p.last, nil }); err != nil {
		return p.last, err
	}
	err := p.run(ctx)
	return p.last, err
}

func (p *partition) run(ctx workflow.Context) error {
	for setbacks := 0; !historyIsLong(ctx); {
		drain(p.wake)
		before, began := p.last, workflow.Now(ctx)
		if err := p.read(ctx); err != nil {
			return err
		}
		// An activity that fails reports no progress, but one that lasted has made some.
		lasted := workflow.Now(ctx).Sub(began) > longestSleep
		if setbacks++; lasted || p.last.Outcome != before.Outcome || p.last.Watermark.After(before.Watermark) {
			setbacks = 1
		}
		var err error
		switch p.last.Outcome {
		case protocol.Finished:
			p.announceEnd(ctx)
			return nil
		case protocol.Halted:
			if !pending(p.wake) { // or the pipeline may have just been started again
				return nil
			}
		case protocol.Waiting:
			_, err = sleep(ctx, wait.Backoff(setbacks, firstGateSleep, lastGateSleep), "Wait at the gate", p.wake)
		case protocol.Blocked:
			_, err = sleep(ctx, wait.Backoff(setbacks, time.Second, longestSleep), "Wait before reading again", p.wake)
		}
		if err != nil {
			return err
		}
	}
	if err := p.admitKeys(ctx); err != nil {
		return err
	}
	drain(p.wake)
	return workflow.NewContinueAsNewError(ctx, protocol.ReadPartition, p.PartitionInput)
}

// read runs the activity once, and meanwhile starts the workflows that it asks for.
func (p *partition) read(ctx workflow.Context) error {
	p.report(ctx, protocol.PartitionResult{Outcome: protocol.Again, Watermark: p.last.Watermark, Changes: p.last.Changes})
	read := workflow.ExecuteActivity(workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		Summary:             "Stream partition " + p.Partition,
		TaskQueue:           protocol.ReadQueue(workflow.GetInfo(ctx).TaskQueueName),
		StartToCloseTimeout: readTimeout,
		HeartbeatTimeout:    time.Duration(p.Failover),
		// Retries belong to the loop: it can continue as new, and they cannot.
		RetryPolicy: &temporal.RetryPolicy{MaximumAttempts: 1},
	}), protocol.StreamPartition, p.PartitionInput)
	for done := false; !done; {
		if err := workflow.Await(ctx, func() bool { return read.IsReady() || pending(p.admit) }); err != nil {
			return err
		}
		done = read.IsReady()
		if err := p.admitKeys(ctx); err != nil {
			return err
		}
	}
	result := p.last
	switch err := read.Get(ctx, &result); {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil && !temporal.IsTimeoutError(err): // after a timeout, another worker takes over at once
		result.Outcome, result.Detail = protocol.Blocked, cause(err)
	}
	p.report(ctx, result)
	return nil
}

func (p *partition) report(ctx workflow.Context, result protocol.PartitionResult) {
	p.last = result
	workflow.SetCurrentDetails(ctx, describePartition(result))
}

// admitKeys is the durable TryAdmit: starting a workflow under the key's ID.
func (p *partition) admitKeys(ctx workflow.Context) error {
	for pending(p.admit) {
		var keys []protocol.Key
		seen := make(map[protocol.Key]bool)
		for page := []protocol.Key(nil); p.admit.ReceiveAsync(&page); page = nil {
			for _, key := range page {
				if !seen[key] {
					keys, seen[key] = append(keys, key), true
				}
			}
		}
		if err := ensureRunning(ctx, keyChildren(p.Ref, keys)); err != nil {
			return err
		}
	}
	return nil
}

// announceEnd spares the partition's successors the wait for a timer. Those
// that are not running need no signal.
func (p *partition) announceEnd(ctx workflow.Context) {
	var successors []child
	if !p.last.Follows {
		successors = append(successors, child{id: p.Pipeline})
	}
	for _, id := range p.last.Wake {
		successors = append(successors, partitionChild(p.Ref, id))
	}
	wake(ctx, successors)
	drain(p.wake)
}
