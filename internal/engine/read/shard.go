package read

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// linger is how long a shard with no work keeps its workflow, in case more comes.
const linger = 5 * time.Second

// A shard is an attempt that reads partitions and does tasks.
type shard struct {
	*attempt
	lane lane.Lane
	// merged is the lane under `sequencing: transaction`, and otherwise nil.
	merged *lane.Transaction
	// started is closed once the shard has all the partitions that were there before it.
	started chan struct{}

	// readers counts the goroutines of partitions and tasks, and reading those of partitions.
	readers sync.WaitGroup
	reading atomic.Int64
	tasks   tasks

	mu      sync.Mutex
	closing bool
}

// RunShard reads a shard's partitions until it has none, ctx ends, or another worker
// should have the shard. It first finishes what it has begun.
func (r *Runner) RunShard(ctx context.Context, number int64) (protocol.PartitionResult, error) {
	if number < 0 || number >= int64(r.pipeline.ShardCount()) { // its workflow is from other settings
		return protocol.PartitionResult{Outcome: protocol.Halted}, nil
	}
	if r.Balancer.turnsAway(r.pipeline.Term, number) {
		return protocol.PartitionResult{Outcome: protocol.Again}, nil
	}
	a, err := r.lease(ctx, number)
	if err != nil {
		return protocol.PartitionResult{}, err
	}
	sh := &shard{attempt: a, started: make(chan struct{}), tasks: tasks{known: make(map[string]*task)}}
	r.Balancer.join(sh)
	defer r.Balancer.leave(sh)
	defer r.LookForPartitions() // its partitions may now be elsewhere

	owner := checkpoint.Owner{Gained: sh.gain}
	if r.pipeline.IsTransactional() {
		sh.merged = lane.NewTransaction(a.laneConfig(a.stop), a.Before.Applied.Time, r.Queues.Notes)
		sh.lane, owner.Frontier = sh.merged, sh.merged.Frontier
	} else {
		sh.lane = lane.NewKeyed(a.laneConfig(a.stop), r.Way, write.FromStream)
	}
	sh.gain(a.open(owner))
	r.LookForPartitions()
	a.stop(sh.dispatch())

	sh.mu.Lock()
	sh.closing = true
	sh.mu.Unlock()
	sh.record.StopGaining()
	sh.readers.Wait()
	sh.lane.Close()
	return a.close(ctx)
}

// gain starts to read partitions that have become the shard's.
func (sh *shard) gain(partitions []checkpoint.Partition) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	// All are in the lane before any is read, and even if none will be: a merge
	// must not get past a partition that it has not heard from.
	readers := make([]*reader, len(partitions))
	for i, p := range partitions {
		readers[i] = sh.newReader(p)
	}
	if sh.closing {
		return
	}
	sh.reading.Add(int64(len(readers)))
	for _, r := range readers {
		sh.readers.Go(func() {
			err := r.read(sh.ctx)
			sh.reading.Add(-1)
			if err != nil {
				sh.stop(err)
			} else if !sh.pipeline.ReadSpan.End.IsZero() && !sh.Balancer.isReading(sh.Runner) {
				sh.WakeDetector() // it may have been the pipeline's last
			}
		})
	}
}

// dispatch takes up the unassigned work that is the shard's, and returns why it stopped.
func (sh *shard) dispatch() error {
	if err := sh.awaitOverlap(); err != nil {
		return err
	}
	start := sync.OnceFunc(func() {
		if sh.merged != nil {
			sh.merged.Start()
		}
		close(sh.started)
	})
	for busy := time.Now(); ; {
		survey, stale, err := sh.unassigned.get(sh.ctx)
		if err != nil {
			return err
		}
		if err := sh.take(survey); err != nil {
			return err
		}
		start()
		hasTasks, err := sh.startTasks(survey)
		if err != nil {
			return err
		}
		if hasTasks || sh.reading.Load() > 0 || sh.Queues.NeedsParent() {
			busy = time.Now()
		} else if time.Since(busy) >= linger {
			return errIdle
		}
		if sh.Balancer.shouldGiveUp(sh, survey) {
			return errMakeRoom
		}
		select {
		case <-stale:
		case <-sh.ctx.Done():
			return context.Cause(sh.ctx)
		}
	}
}

func (sh *shard) take(survey *metadata.Survey) error {
	var ids []string
	for _, row := range survey.Partitions {
		isOwn := row.State != metadata.Finished && row.SnapshotTable == "" && sh.pipeline.ShardOf(row.ID) == sh.Number
		if isOwn && (row.State != metadata.Created || !sh.Way.ByDetector()) {
			ids = append(ids, row.ID)
		}
	}
	if len(ids) == 0 {
		return nil
	}
	// The worker that announced them may have queued changes of their keys.
	if _, err := sh.Queues.Recount(sh.ctx); err != nil {
		return err
	}
	defer sh.LookForPartitions()
	return sh.record.Take(ids)
}
