package activity

import (
	"context"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// runPoll is how often an activity whose heartbeats are few asks after its
	// workflow, which is not billed. It returns if that has been ended, or has
	// this many events, at about seven for each key whose workflow it has started.
	runPoll   = 5 * time.Second
	runEvents = 3000
)

// untilWorkerStops returns a context that also ends when the worker is told to stop.
func untilWorkerStops(ctx context.Context) (context.Context, context.CancelFunc) {
	reading, stop := context.WithCancel(ctx)
	go func() {
		select {
		case <-activity.GetWorkerStopChannel(ctx):
			stop()
		case <-reading.Done():
		}
	}()
	return reading, stop
}

// handOverPartition ends a ReadPartition of an earlier release. The detector's supervision
// gives its partition to a shard, which goes on from the stored position.
func (a *activities) handOverPartition(
	ctx context.Context, in protocol.PartitionInput,
) (protocol.PartitionResult, error) {
	a.workflows.Wake(ctx, in.Pipeline)
	return protocol.PartitionResult{Outcome: protocol.Halted, Detail: "a shard reads the partition now"}, nil
}

func (a *activities) runShard(ctx context.Context, in protocol.ShardInput) (protocol.PartitionResult, error) {
	ctx, stop := untilWorkerStops(ctx)
	defer stop()
	return a.engine.RunShard(a.whileRunHasRoom(ctx), in)
}

// whileRunHasRoom returns a context that also ends when the activity's workflow
// has closed, or should continue as new.
func (a *activities) whileRunHasRoom(ctx context.Context) context.Context {
	own := activity.GetInfo(ctx).WorkflowExecution
	ctx, stop := context.WithCancel(ctx)
	go func() {
		defer stop()
		for wait.Sleep(ctx, runPoll) == nil {
			run, err := a.client.DescribeWorkflow(ctx, own.ID, own.RunID)
			if err != nil {
				continue
			}
			if info := run.RawResponse.GetWorkflowExecutionInfo(); info.GetCloseTime() != nil ||
				info.GetHistoryLength() >= runEvents {
				return
			}
		}
	}()
	return ctx
}

func (a *activities) applyQueue(ctx context.Context, in protocol.ApplyInput) (protocol.KeyResult, error) {
	result, err := a.engine.ApplyQueue(ctx, in)
	if result.Outcome == protocol.Blocked {
		// Benign keeps it out of the log, where the writer sums such failures up.
		return result, temporal.NewApplicationErrorWithOptions(result.Detail,
			protocol.ErrorWriteFailed, temporal.ApplicationErrorOptions{
				NonRetryable: true, Details: []any{result}, Category: temporal.ApplicationErrorCategoryBenign,
			})
	}
	return result, err
}
