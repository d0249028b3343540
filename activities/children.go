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

	"github.com/tideline-cdc/tideline/internal/drain"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/partition"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/reshape"
	"github.com/tideline-cdc/tideline/internal/session"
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

func (a *activities) acquire(ctx context.Context, ref protocol.Ref) (*session.Session, error) {
	opening, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	s, err := a.pool.Acquire(opening, ref)
	if err == nil {
		a.monitor.Watch(ref, activity.GetInfo(ctx).Namespace)
	}
	return s, err
}

// read runs a reader's activity until it returns, the session ends or the worker stops.
func (a *activities) read(ctx context.Context, ref protocol.Ref, run func(context.Context, *session.Session) (protocol.PartitionResult, error)) (protocol.PartitionResult, error) {
	s, err := a.acquire(ctx, ref)
	if refusal, refused := errors.AsType[reshape.KeyError](err); refused {
		// Another worker may have the key, and a wait is tried again sooner than a failure.
		return protocol.PartitionResult{Outcome: protocol.Waiting, Detail: refusal.Error()}, nil
	} else if errors.Is(err, session.ErrHalted) {
		return protocol.PartitionResult{Outcome: protocol.Halted}, nil
	} else if err != nil {
		return protocol.PartitionResult{}, err
	}
	defer s.Release()
	reading, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(s.Context(), stop)()
	go func() {
		select {
		case <-activity.GetWorkerStopChannel(ctx):
			stop()
		case <-reading.Done():
		}
	}()
	result, err := run(reading, s)
	if errors.Is(err, metadata.ErrSuperseded) { // the next attempt serves the new term
		s.End()
	}
	if err != nil && (reading.Err() != nil || s.Context().Err() != nil) {
		return protocol.PartitionResult{Outcome: protocol.Again}, nil
	}
	return result, err
}

func (a *activities) streamPartition(ctx context.Context, in protocol.PartitionInput) (protocol.PartitionResult, error) {
	return a.read(ctx, in.Ref, func(ctx context.Context, s *session.Session) (protocol.PartitionResult, error) {
		a.reading.Add(1)
		defer a.reading.Add(-1)
		h := newHost(a.client, activity.GetInfo(ctx).WorkflowExecution)
		defer h.close()
		go func() {
			for wait.Sleep(ctx, partition.TurnLength) == nil {
				if a.reading.Load() >= a.readSlots {
					h.makeWay()
				}
			}
		}()
		return partition.Read(ctx, s, h, in.Partition)
	})
}

func (a *activities) streamShard(ctx context.Context, in protocol.ShardInput) (protocol.PartitionResult, error) {
	return a.read(ctx, in.Ref, func(ctx context.Context, s *session.Session) (protocol.PartitionResult, error) {
		setPosition(ctx, func() time.Time { return s.Unclaimed.Floor(in.Shard) })
		return a.shards.Run(a.whileRunHasRoom(ctx), s, in.Shard)
	})
}

func (a *activities) applyQueues(ctx context.Context, in protocol.ShardInput) (protocol.PartitionResult, error) {
	return a.read(ctx, in.Ref, func(ctx context.Context, s *session.Session) (protocol.PartitionResult, error) {
		h := newHost(a.client, activity.GetInfo(ctx).WorkflowExecution)
		defer h.close()
		return drain.Run(a.whileRunHasRoom(ctx), s, h.Admit)
	})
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

func (h *host) makeWay() { h.yielding.Do(func() { close(h.yield) }) }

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
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	for page := range slices.Chunk(keys, supervisor.KeysPerSignal) {
		if err := h.client.SignalWorkflow(ctx, h.workflow.ID, h.workflow.RunID, protocol.SignalAdmit, page); err != nil {
			return err
		}
	}
	if h.admitted += len(keys); h.admitted >= keysPerRead {
		h.makeWay()
	}
	return nil
}

func (a *activities) applyQueue(ctx context.Context, in protocol.ApplyInput) (protocol.KeyResult, error) {
	s, err := a.acquire(ctx, in.Ref)
	if errors.Is(err, session.ErrHalted) {
		return protocol.KeyResult{Outcome: protocol.Halted}, nil
	} else if err != nil {
		return protocol.KeyResult{}, err
	}
	defer s.Release()
	if in.Idle {
		return protocol.KeyResult{Outcome: protocol.Waiting}, nil
	}
	// A write under way when the pipeline stops gets the time that a reader's does.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.Context(), func() { time.AfterFunc(lane.DrainTimeout, cancel) })()
	result, err := s.Queues.Release(ctx, in)
	if errors.Is(err, metadata.ErrSuperseded) {
		s.End()
	}
	switch {
	case err != nil && s.Context().Err() != nil:
		return protocol.KeyResult{Outcome: protocol.Again}, nil // the next attempt finds out why the session ended
	case result.Outcome == protocol.Finished && s.MayBeDone():
		s.WakeDetector()
	case result.Outcome == protocol.Blocked:
		// Benign keeps it out of the log, where the writer sums such failures up.
		return result, temporal.NewApplicationErrorWithOptions(result.Detail, protocol.ErrorWriteFailed, temporal.ApplicationErrorOptions{
			NonRetryable: true, Details: []any{result}, Category: temporal.ApplicationErrorCategoryBenign,
		})
	}
	return result, err
}
