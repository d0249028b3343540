package read

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// These end an attempt that has not failed.
var (
	errIdle     = errors.New("the shard has no work")
	errMakeRoom = errors.New("another worker has fewer shards")
)

// An attempt is the time for which this worker has a shard's lease, or the drainer's.
type attempt struct {
	*Runner
	metadata.LeasedShard
	askedAt time.Time
	record  *checkpoint.Shard

	// When ctx ends, nothing more is begun. When leased does, nothing more may be written.
	ctx, leased context.Context
	stop        context.CancelCauseFunc
	endLease    context.CancelFunc
	// removeParent keeps further keys' workflows from being the children of the shard's.
	removeParent func()
}

// lease returns an attempt, which the caller must open and close.
func (r *Runner) lease(ctx context.Context, number int64) (*attempt, error) {
	a := &attempt{Runner: r, askedAt: time.Now()}
	leasing, cancel := context.WithTimeout(ctx, checkpoint.CommitTimeout)
	defer cancel()
	var err error
	a.LeasedShard, err = r.store.LeaseShard(leasing, r.pipeline, number, r.Worker)
	if err != nil {
		return nil, err
	}
	// Whoever had the partitions before may have queued changes of their keys, and can now
	// queue no more. This comes before their positions open any gate on this worker.
	if _, err := r.Queues.Recount(leasing); err != nil {
		return nil, err
	}
	a.ctx, a.stop = context.WithCancelCause(ctx)
	a.leased, a.endLease = context.WithCancel(context.Background())
	return a, nil
}

// open has the lease renewed, and returns the shard's partitions.
func (a *attempt) open(owner checkpoint.Owner) (partitions []checkpoint.Partition) {
	owner.Lost = func(err error) {
		a.stop(err)
		a.endLease()
	}
	a.record, partitions = a.committer.OpenShard(a.LeasedShard, a.askedAt, owner)
	a.removeParent = a.Queues.AddParent(protocol.ShardWorkflowID(a.pipeline.Pipeline, a.Number))
	return partitions
}

// awaitOverlap returns once the attempt before this one can no longer be writing. Even one
// that is told to stop waits, as its successor would not once it had given up the lease.
func (a *attempt) awaitOverlap() error {
	_ = wait.Sleep(a.leased, a.Overlap) // the attempt has been stopped by then
	return context.Cause(a.ctx)
}

func (a *attempt) laneConfig(fail func(error)) lane.Config {
	return lane.Config{
		Queues: a.Queues, Buffer: a.buffer, Leased: a.leased, Fail: fail,
		Append: func(entries []metadata.Entry, marks map[*checkpoint.Ledger]checkpoint.Mark) error {
			return a.record.Append(entries, marks)
		},
	}
}

// close gives up the lease of an attempt that has been stopped, and returns the result of
// its activity, whose context is ctx.
func (a *attempt) close(ctx context.Context) (protocol.PartitionResult, error) {
	defer a.endLease()
	a.removeParent()
	a.record.StopGaining()
	left, err := a.record.Close()
	again := protocol.PartitionResult{Outcome: protocol.Again}
	switch cause := context.Cause(a.ctx); {
	case errors.Is(cause, metadata.ErrSuperseded):
		return again, cause
	case ctx.Err() != nil, errors.Is(cause, errMakeRoom), errors.Is(cause, metadata.ErrLeaseLost):
		return again, nil
	case errors.Is(cause, errIdle) && left > 0:
		return again, nil
	case errors.Is(cause, errIdle):
		return protocol.PartitionResult{Outcome: protocol.Finished}, err
	default:
		return protocol.PartitionResult{}, cause
	}
}
