package activities

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/reader"
	"github.com/tideline-cdc/tideline/internal/session"
)

const (
	// turnLength is how long a partition reads before it makes way, when the
	// worker has no free slot.
	turnLength = 3 * time.Second
	// A read returns after admitting this many keys, at about six events each,
	// so that its workflow can continue as new.
	keysPerRead = 500
	// A read that cannot return yet, such as a snapshot chunk's, leaves keys past
	// this many to supervision, or its workflow's history would have no bound.
	maxKeysPerRead = 3 * keysPerRead
	// keysPerSignal keeps a workflow task's commands far below 4 MB.
	keysPerSignal = 100
)

func (a *activities) acquire(ctx context.Context, ref protocol.Ref) (*session.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	return a.pool.Acquire(ctx, ref)
}

func (a *activities) streamPartition(ctx context.Context, in protocol.PartitionInput) (protocol.PartitionResult, error) {
	s, err := a.acquire(ctx, in.Ref)
	if errors.Is(err, session.ErrHalted) {
		return protocol.PartitionResult{Outcome: protocol.Halted}, nil
	} else if err != nil {
		return protocol.PartitionResult{}, err
	}
	defer s.Release()
	a.reading.Add(1)
	defer a.reading.Add(-1)

	reading, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(s.Context(), stop)()
	h := &host{activities: a, pipeline: in.Pipeline, workflow: activity.GetInfo(ctx).WorkflowExecution, yield: make(chan struct{})}
	go h.watch(reading, stop, activity.GetWorkerStopChannel(ctx))

	result, err := reader.Read(reading, s.Pipeline, h, in.Partition)
	if errors.Is(err, metadata.ErrSuperseded) { // the next attempt serves the new term
		s.End()
		return protocol.PartitionResult{Outcome: protocol.Again}, nil
	}
	return result, err
}

// A host connects a reader to its workflow and its worker.
type host struct {
	*activities
	pipeline string
	workflow workflow.Execution
	admitted atomic.Int64
	yield    chan struct{}
	yielding sync.Once
}

func (h *host) Yield() <-chan struct{} { return h.yield }

func (h *host) makeWay() { h.yielding.Do(func() { close(h.yield) }) }

func (h *host) watch(ctx context.Context, stop func(), workerStops <-chan struct{}) {
	turns := time.NewTicker(turnLength)
	defer turns.Stop()
	for {
		select {
		case <-turns.C:
			if h.reading.Load() >= h.readSlots {
				h.makeWay()
			}
		case <-workerStops:
			stop()
			return
		case <-ctx.Done():
			return
		}
	}
}

func (h *host) Admit(ctx context.Context, keys []protocol.Key) error {
	if h.admitted.Load() >= maxKeysPerRead {
		return nil
	}
	for page := range slices.Chunk(keys, keysPerSignal) {
		if err := h.client.SignalWorkflow(ctx, h.workflow.ID, h.workflow.RunID, protocol.SignalAdmit, page); err != nil {
			return err
		}
	}
	if h.admitted.Add(int64(len(keys))) >= keysPerRead {
		h.makeWay()
	}
	return nil
}

func (h *host) WakeDetector(ctx context.Context) { h.wakeDetector(ctx, h.pipeline) }

func (a *activities) wakeDetector(ctx context.Context, pipeline string) {
	// Without the signal, the detector finds out in its next round.
	_ = a.client.SignalWorkflow(ctx, pipeline, "", protocol.SignalWake, nil)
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
	defer context.AfterFunc(s.Context(), func() { time.AfterFunc(reader.DrainTimeout, cancel) })()
	result, err := s.Hub.Apply(ctx, in.Key.Hash, in.Skip)
	if result.Outcome == protocol.Finished && s.MayBeDone() {
		a.wakeDetector(ctx, in.Pipeline)
	}
	if err != nil && s.Context().Err() != nil {
		result, err = protocol.KeyResult{Outcome: protocol.Again}, nil // the next attempt finds out why the session ended
	}
	return result, err
}
