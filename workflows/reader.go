package workflows

import (
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	firstWait = 500 * time.Millisecond
	lastWait  = 5 * time.Second
	// A partition can live for ever. Heartbeats, not this, detect a dead worker.
	readTimeout = 365 * 24 * time.Hour
	// Workers notice a dead one's shards by themselves, so a shard's heartbeats,
	// which are billed, can be few.
	leastShardHeartbeat = time.Minute
	// Nothing else shows that the audit's worker has died.
	auditHeartbeat = 30 * time.Second

	// What an admit signal may carry. Anyone can send one, and a workflow ID or a
	// task that the server refuses would fail the workflow's task for ever.
	maxAdmitted  = 1000
	maxHashBytes = 64
	maxNameBytes = 300
)

// A reader is the loop of ReadShard, DrainQueues and AuditReplica: it runs one
// long activity again and again, and starts the keys' workflows that it asks for.
type reader struct {
	protocol.Ref
	shard int64
	// workflowType and activity get the same input.
	workflowType, activity string
	input                  any
	options                workflow.ActivityOptions
	// busy says what the activity does.
	busy string
	// finish is set only for a ReadPartition.
	finish func()

	wake, admit workflow.ReceiveChannel
	last        protocol.PartitionResult
}

// readShard reads a shard's partitions until it has none or its pipeline halts.
func readShard(ctx workflow.Context, in protocol.ShardInput) (protocol.PartitionResult, error) {
	return (&reader{
		Ref: in.Ref, shard: in.Shard, workflowType: protocol.ReadShard, activity: protocol.StreamShard, input: in,
		busy: "Reading", options: shardOptions(ctx, in, "Stream the shard's partitions"),
	}).serve(ctx)
}

// drainQueues empties queues until there are none or its pipeline halts.
func drainQueues(ctx workflow.Context, in protocol.ShardInput) (protocol.PartitionResult, error) {
	return (&reader{
		Ref: in.Ref, shard: in.Shard, workflowType: protocol.DrainQueues, activity: protocol.ApplyQueues, input: in,
		busy: "Draining", options: shardOptions(ctx, in, "Apply the queues in bulk"),
	}).serve(ctx)
}

// auditReplica looks for damage, orders backfills and compares tables, until its pipeline halts.
func auditReplica(ctx workflow.Context, in protocol.ShardInput) (protocol.PartitionResult, error) {
	options := shardOptions(ctx, in, "Watch, backfill and audit the replica")
	options.HeartbeatTimeout = auditHeartbeat
	return (&reader{
		Ref: in.Ref, shard: in.Shard, workflowType: protocol.AuditReplica, activity: protocol.KeepReplica, input: in,
		busy: "Watching the replica", options: options,
	}).serve(ctx)
}

func shardOptions(ctx workflow.Context, in protocol.ShardInput, summary string) workflow.ActivityOptions {
	return workflow.ActivityOptions{
		Summary: summary, HeartbeatTimeout: max(time.Duration(in.Failover), leastShardHeartbeat),
		TaskQueue: protocol.ShardQueue(workflow.GetInfo(ctx).TaskQueueName),
	}
}

func (p *reader) serve(ctx workflow.Context) (protocol.PartitionResult, error) {
	p.wake = workflow.GetSignalChannel(ctx, protocol.SignalWake)
	p.admit = workflow.GetSignalChannel(ctx, protocol.SignalAdmit)
	// Retries belong to the loop: it can continue as new, and they cannot.
	p.options.StartToCloseTimeout = readTimeout
	p.options.RetryPolicy = &temporal.RetryPolicy{MaximumAttempts: 1}
	if err := workflow.SetQueryHandler(ctx, protocol.QueryStatus,
		func() (protocol.PartitionResult, error) { return p.last, nil }); err != nil {
		return p.last, err
	}
	err := p.run(ctx)
	return p.last, err
}

func (p *reader) run(ctx workflow.Context) error {
	for setbacks := 0; !historyIsLong(ctx); {
		drain(p.wake)
		before, began := p.last, workflow.Now(ctx)
		if err := p.read(ctx); err != nil {
			return err
		}
		// An activity that fails reports no progress, but one that lasted has made some.
		lasted := workflow.Now(ctx).Sub(began) > longestSleep
		setbacks++
		if lasted || p.last.Outcome != before.Outcome {
			setbacks = 1
		}
		var err error
		switch p.last.Outcome {
		case protocol.Finished:
			if p.finish != nil {
				p.finish()
				return nil
			}
			fallthrough
		case protocol.Halted:
			if !pending(p.wake) { // or there may be new work, or the pipeline has just been started again
				return nil
			}
		case protocol.Waiting:
			_, err = sleep(ctx, wait.Backoff(setbacks, firstWait, lastWait),
				"Wait for a worker that can serve the pipeline", p.wake)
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
	return workflow.NewContinueAsNewError(ctx, p.workflowType, p.input)
}

// read runs the activity once. Like an [offer], it offers it again after an excuse.
func (p *reader) read(ctx workflow.Context) error {
	p.report(ctx, protocol.PartitionResult{Outcome: protocol.Again})
	input, result := p.input, p.last
	for offers := 1; ; offers++ {
		read := workflow.ExecuteActivity(workflow.WithActivityOptions(ctx, p.options), p.activity, input)
		if err := p.admitUntil(ctx, read); err != nil {
			return err
		}
		err := read.Get(ctx, &result)
		excuse := excuseOf(err)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case excuse != nil && offers < protocol.MostOffers:
			input = protocol.ShardInput{Ref: p.Ref, Shard: p.shard, Excuse: excuse}
			continue
		case excuse != nil: // a wait is tried again sooner than a failure
			result.Outcome, result.Detail = protocol.Waiting, excuse.Reason
		case err != nil && !temporal.IsTimeoutError(err): // after a timeout, another worker takes over at once
			result.Outcome, result.Detail = protocol.Blocked, cause(err)
		}
		p.report(ctx, result)
		return nil
	}
}

// admitUntil starts the workflows that an activity asks for, until it has returned.
func (p *reader) admitUntil(ctx workflow.Context, activity workflow.Future) error {
	for done := false; !done; {
		if err := workflow.Await(ctx, func() bool { return activity.IsReady() || pending(p.admit) }); err != nil {
			return err
		}
		done = activity.IsReady()
		if err := p.admitKeys(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (p *reader) report(ctx workflow.Context, result protocol.PartitionResult) {
	p.last = result
	workflow.SetCurrentDetails(ctx, describeReader(p.busy, result))
}

// admitKeys is the durable TryAdmit: starting a workflow under the key's ID.
func (p *reader) admitKeys(ctx workflow.Context) error {
	for pending(p.admit) {
		var keys []protocol.Key
		seen := make(map[protocol.Key]bool)
		for page := []protocol.Key(nil); p.admit.ReceiveAsync(&page); page = nil {
			for _, key := range page {
				if !seen[key] && isWellFormed(key) && len(page) <= maxAdmitted {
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

func isWellFormed(key protocol.Key) bool {
	return key.Hash != "" && len(key.Hash) <= maxHashBytes && len(key.Table) <= maxNameBytes
}
