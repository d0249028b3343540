package partition

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/session"
)

// A Host is the reader's view of the workflow and the worker that run it.
type Host interface {
	// Admit has a workflow started for each key.
	Admit(ctx context.Context, keys []protocol.Key) error
	// Yield is closed when the reader should make way, for another partition or
	// for its workflow to continue as new.
	Yield() <-chan struct{}
}

var errYield = &Interruption{Outcome: protocol.Again}

// Read is one attempt of a partition that has a workflow to itself. It reads until
// the partition ends, must wait, or ctx ends; in the last case its outcome is Again.
func Read(ctx context.Context, s *session.Session, host Host, id string) (protocol.PartitionResult, error) {
	row, err := s.Store.Partition(ctx, s.Pipeline.Pipeline, id)
	result := protocol.PartitionResult{Outcome: protocol.Finished, Watermark: row.Watermark, Changes: row.Changes}
	switch {
	case errors.Is(err, metadata.ErrNotFound), row.State == metadata.Finished:
		return result, nil
	case err != nil:
		return protocol.PartitionResult{}, err
	case s.Pipeline.NeedsShard(row.PartitionStatus): // its workflow is from other settings, or from version 1
		result.Outcome = protocol.Halted
		return result, nil
	}
	// No need to linger for parents: the last to finish wakes the workflow.
	g, what := startGate(s.Pipeline, row)
	patience := time.Duration(0)
	if s.Pipeline.Emulated && id != metadata.RootID {
		patience = BriefWait
	}
	if err = pass(ctx, s, g, what, patience); err == nil {
		err = attempt(ctx, s, host, id, &result)
	}
	if stop, ok := errors.AsType[*Interruption](err); ok {
		result.Outcome, result.Detail, err = stop.Outcome, stop.Hint, nil
	} else if err != nil && ctx.Err() != nil || errors.Is(err, metadata.ErrLeaseLost) {
		result.Outcome, err = protocol.Again, nil
	}
	return result, err
}

func attempt(ctx context.Context, s *session.Session, host Host, id string, result *protocol.PartitionResult) error {
	row, lease, err := s.Store.Lease(ctx, s.Pipeline, id)
	if err != nil || row.State == metadata.Finished {
		return err
	}
	defer CountAsRead(ctx, s, row)()
	reading, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	ledger := s.Committer.Open(row, lease, stop)
	defer s.Committer.Drop(ledger)
	defer func() { result.Watermark, result.Changes = ledger.Mark().Position.Time, ledger.Mark().Changes }()

	queues := lane.NewWorkflow(s.Buffer, s.Queues, host.Admit, stop)
	r := NewReader(s, row, ledger, queues.Open(ledger), BriefWait)
	go func() {
		r.AwaitEndOfTurn(reading, host.Yield())
		stop(errYield)
	}()
	if err = adopt(reading, s, row, host.Admit); err == nil {
		err = r.Follow(reading)
	}
	if err != nil && reading.Err() != nil {
		err = context.Cause(reading)
	}
	if queues.Close(); err != nil {
		return release(ctx, ledger, err)
	}
	receipt, err := r.Finish()
	// The detector is woken for new partitions anyway, but not for the last to finish.
	result.Wake, result.DetectorKnows = receipt.Existing[:min(len(receipt.Existing), mostWoken)], !receipt.First || s.Pipeline.ReadSpan.End.IsZero()
	return err
}

// mostWoken bounds a result. The other partitions find their gates open at their next look.
const mostWoken = 100

// release gives up the lease of a partition that was stopped by cause, which it returns.
func release(ctx context.Context, ledger *checkpoint.Ledger, cause error) error {
	if errors.Is(cause, metadata.ErrLeaseLost) || errors.Is(cause, metadata.ErrSuperseded) {
		return cause
	}
	if _, ok := errors.AsType[*Interruption](cause); !ok && ctx.Err() == nil {
		ledger.SetProblem(metadata.Problem{Hint: "handing changes over failed, and is being retried: " + cause.Error()})
	}
	if err := ledger.Release(); err != nil {
		return err
	}
	return cause
}

// adopt admits the keys that an earlier lease queued and may not have admitted.
func adopt(ctx context.Context, s *session.Session, row metadata.Partition, parent keyqueue.Admit) error {
	if row.Changes == 0 {
		return nil
	}
	keys, err := s.Queues.Recount(ctx)
	keys = slices.DeleteFunc(keys, func(key metadata.Key) bool { return key.PartitionID != row.ID })
	s.Queues.Adopt(keyqueue.Neglected(keys, time.Now()), parent)
	return err
}

// CountAsRead has the metrics count a partition as active until done is called.
// row is as it was before its lease.
func CountAsRead(ctx context.Context, s *session.Session, row metadata.Partition) (done func()) {
	if !row.RunningAt.Valid && row.ID != metadata.RootID {
		s.Metrics.Started(ctx, len(metadata.PartitionIDs(row.ParentTokens)), row.CreatedAt, row.ScheduledAt.Time)
	}
	return s.Metrics.Reading(ctx)
}
