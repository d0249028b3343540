// Package workflows has Tideline's workflows. DetectPartitions runs a pipeline.
// It starts a few ReadShard, which read all partitions, and DrainQueues, which empties
// queues in bulk. They start a SequenceKey for each row key that is to have one. A
// replica also gets an AuditReplica.
//
// The code is deterministic, and its histories are replayed by later releases:
// change the commands that it issues only under workflow.GetVersion.
package workflows

import (
	"errors"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// Register registers the workflows. The same worker needs the activities too.
func Register(w worker.WorkflowRegistry) {
	w.RegisterWorkflowWithOptions(detectPartitions, workflow.RegisterOptions{Name: protocol.DetectPartitions})
	w.RegisterWorkflowWithOptions(readPartition, workflow.RegisterOptions{Name: protocol.ReadPartition})
	w.RegisterWorkflowWithOptions(readShard, workflow.RegisterOptions{Name: protocol.ReadShard})
	w.RegisterWorkflowWithOptions(drainQueues, workflow.RegisterOptions{Name: protocol.DrainQueues})
	w.RegisterWorkflowWithOptions(auditReplica, workflow.RegisterOptions{Name: protocol.AuditReplica})
	w.RegisterWorkflowWithOptions(sequenceKey, workflow.RegisterOptions{Name: protocol.SequenceKey})
}

const (
	// maxEvents is the history length at which a run makes way for the next.
	// Temporal's limit is 51,200; a short history replays quickly.
	maxEvents = 2000
	// longestSleep keeps a child looking often enough to stop within 30 s of
	// its detector's termination.
	longestSleep = 20 * time.Second
)

func historyIsLong(ctx workflow.Context) bool {
	info := workflow.GetInfo(ctx)
	return info.GetCurrentHistoryLength() >= maxEvents || info.GetContinueAsNewSuggested()
}

// sleep waits for d, or until a signal is pending on one of the channels. It
// receives nothing, and reports whether the timer fired.
func sleep(
	ctx workflow.Context, d time.Duration, summary string, signals ...workflow.ReceiveChannel,
) (fired bool, err error) {
	if pending(signals...) {
		return false, ctx.Err()
	}
	timing, cancel := workflow.WithCancel(ctx)
	defer cancel()
	timer := workflow.NewTimerWithOptions(timing, d, workflow.TimerOptions{Summary: summary})
	err = workflow.Await(ctx, func() bool { return timer.IsReady() || pending(signals...) })
	if err == nil {
		err = ctx.Err() // a cancelled timer is ready too
	}
	return timer.IsReady(), err
}

func pending(signals ...workflow.ReceiveChannel) bool {
	for _, signal := range signals {
		if signal.Len() > 0 {
			return true
		}
	}
	return false
}

// drain receives the pending signals, whatever their payloads, and counts them.
func drain(signal workflow.ReceiveChannel) (n int) {
	for signal.ReceiveAsync(nil) {
		n++
	}
	return n
}

// cause returns an activity's own error text, without the SDK's wrapping.
func cause(err error) string {
	if failure, ok := errors.AsType[*temporal.ApplicationError](err); ok {
		return failure.Message()
	}
	if _, ok := errors.AsType[*temporal.TimeoutError](err); ok {
		return "its worker stopped answering"
	}
	return err.Error()
}
