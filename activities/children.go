package activities

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/supervisor"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// A read returns after admitting this many keys, at about six events each,
	// so that its workflow can continue as new.
	keysPerRead = 500
	// One that cannot return yet leaves keys past this many to the drainer, or its
	// workflow's history would have no bound.
	maxKeysPerRead = 3 * keysPerRead
	// runPoll is how often an activity whose heartbeats are few asks after its
	// workflow, which is not billed. It returns if that has been ended, or has
	// this many events: any worker can signal the drainer's.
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

func (a *activities) streamPartition(ctx context.Context, in protocol.PartitionInput) (protocol.PartitionResult, error) {
	ctx, stop := untilWorkerStops(ctx)
	defer stop()
	h := newHost(a.client, activity.GetInfo(ctx).WorkflowExecution)
	defer h.close()
	return a.engine.StreamPartition(ctx, in, h)
}

func (a *activities) streamShard(ctx context.Context, in protocol.ShardInput) (protocol.PartitionResult, error) {
	ctx, stop := untilWorkerStops(ctx)
	defer stop()
	return a.engine.StreamShard(a.whileRunHasRoom(ctx), in, func(floor func() time.Time) { setPosition(ctx, floor) })
}

func (a *activities) applyQueues(ctx context.Context, in protocol.ShardInput) (protocol.PartitionResult, error) {
	ctx, stop := untilWorkerStops(ctx)
	defer stop()
	h := newHost(a.client, activity.GetInfo(ctx).WorkflowExecution)
	defer h.close()
	return a.engine.ApplyQueues(a.whileRunHasRoom(ctx), in, h.Admit)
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
			if info := run.RawResponse.GetWorkflowExecutionInfo(); info.GetCloseTime() != nil || info.GetHistoryLength() >= runEvents {
				return
			}
		}
	}()
	return ctx
}

// A host connects a reader to its workflow.
type host struct {
	client   client.Client
	workflow workflow.Execution
	yield    chan struct{}
	yielding sync.Once

	mu       sync.Mutex
	admitted int
}

func newHost(c client.Client, run workflow.Execution) *host {
	return &host{client: c, workflow: run, yield: make(chan struct{})}
}

func (h *host) Yield() <-chan struct{} { return h.yield }

func (h *host) MakeWay() { h.yielding.Do(func() { close(h.yield) }) }

// close waits for a signal that is on its way. A later one could come too late for the workflow.
func (h *host) close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.admitted = maxKeysPerRead
}

var errNoRoom = errors.New("the workflow admits no more keys")

func (h *host) Admit(ctx context.Context, keys []protocol.Key) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.admitted >= maxKeysPerRead {
		return errNoRoom
	}
	ctx, cancel := context.WithTimeout(ctx, engine.StepTimeout)
	defer cancel()
	for page := range slices.Chunk(keys, supervisor.KeysPerSignal) {
		if err := h.client.SignalWorkflow(ctx, h.workflow.ID, h.workflow.RunID, protocol.SignalAdmit, page); err != nil {
			return err
		}
	}
	if h.admitted += len(keys); h.admitted >= keysPerRead {
		h.MakeWay()
	}
	return nil
}

func (a *activities) applyQueue(ctx context.Context, in protocol.ApplyInput) (protocol.KeyResult, error) {
	result, err := a.engine.ApplyQueue(ctx, in)
	if result.Outcome == protocol.Blocked {
		// Benign keeps it out of the log, where the writer sums such failures up.
		return result, temporal.NewApplicationErrorWithOptions(result.Detail, protocol.ErrorWriteFailed, temporal.ApplicationErrorOptions{
			NonRetryable: true, Details: []any{result}, Category: temporal.ApplicationErrorCategoryBenign,
		})
	}
	return result, err
}
