// Package shard reads many partitions in one activity, a goroutine each, with
// one lease and one row that stands for them all. It also does the tasks of a
// snapshot.
package shard

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/session"
	"github.com/tideline-cdc/tideline/internal/writer"
)

// linger is how long a shard with no work keeps its workflow, in case more comes.
const linger = 5 * time.Second

var (
	errIdle     = errors.New("the shard has no work")
	errMakeRoom = errors.New("another worker has fewer shards")
)

// A shard is one attempt at a shard, under one lease.
type shard struct {
	worker  *Worker
	session *session.Session
	number  int64

	ctx  context.Context
	stop context.CancelCauseFunc
	lane lane.Lane
	// merged is the lane under `sequencing: transaction`, and otherwise nil.
	merged *lane.Transaction
	record *checkpoint.Shard
	// started is closed once the shard has all the partitions that were there before it.
	started chan struct{}

	// readers counts the goroutines of partitions and tasks.
	readers sync.WaitGroup
	reading atomic.Int64
	tasks   tasks

	mu      sync.Mutex
	closing bool
}

// Run reads a shard's partitions until it has none, ctx ends, or another worker
// should have the shard. It first finishes what it has begun.
func (w *Worker) Run(ctx context.Context, s *session.Session, number int64) (protocol.PartitionResult, error) {
	again := protocol.PartitionResult{Outcome: protocol.Again}
	if number < 0 || number >= int64(s.Pipeline.ShardCount()) { // its workflow is from other settings
		return protocol.PartitionResult{Outcome: protocol.Halted}, nil
	}
	sh := &shard{worker: w, session: s, number: number, started: make(chan struct{})}
	sh.tasks.known = make(map[string]*task)
	if !w.join(sh) {
		return again, nil
	}
	defer w.leave(sh)
	sh.ctx, sh.stop = context.WithCancelCause(ctx)
	defer sh.stop(nil)
	if err := sh.open(); err != nil {
		return protocol.PartitionResult{}, err
	}
	sh.stop(sh.dispatch())
	left, err := sh.close()
	switch cause := context.Cause(sh.ctx); {
	case errors.Is(cause, metadata.ErrSuperseded):
		return again, cause
	case ctx.Err() != nil, errors.Is(cause, errMakeRoom), errors.Is(cause, metadata.ErrLeaseLost), errors.Is(cause, errIdle) && left > 0:
		return again, nil
	case errors.Is(cause, errIdle):
		return protocol.PartitionResult{Outcome: protocol.Finished}, err
	default:
		return protocol.PartitionResult{}, cause
	}
}

func (sh *shard) open() error {
	s := sh.session
	ctx, cancel := context.WithTimeout(sh.ctx, checkpoint.CommitTimeout)
	defer cancel()
	lease, before, partitions, err := s.Store.LeaseShard(ctx, s.Pipeline, sh.number, s.Worker)
	if err != nil {
		return err
	}
	if before.Lease != 0 && before.Worker != s.Worker {
		sh.worker.distrust()
	}
	// Whoever had the partitions before may have queued changes of their keys.
	if _, err := s.Queues.Recount(ctx); err != nil {
		return err
	}
	if s.Pipeline.IsTransactional() {
		sh.merged = lane.NewTransaction(s.Queues, before.Applied.Time, s.Notes, sh.stop)
		sh.lane = sh.merged
	} else {
		sh.lane = lane.NewExpress(s.Buffer, s.Queues, writer.FromStream, sh.stop)
	}
	sh.record = s.Committer.OpenShard(lease, partitions, sh)
	s.Unclaimed.Invalidate()
	return nil
}

// close returns how many partitions the shard is left with.
func (sh *shard) close() (left int, err error) {
	sh.mu.Lock()
	sh.closing = true
	sh.mu.Unlock()
	sh.record.StopGaining()
	sh.readers.Wait()
	sh.lane.Close()
	return sh.record.Close()
}

// Gained implements [checkpoint.Holder].
func (sh *shard) Gained(partitions []checkpoint.Partition) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	// All are in the lane before any is read, and even if none will be: a merge
	// must not get past a partition that it has not heard from.
	feeds := make([]lane.Feed, len(partitions))
	for i, p := range partitions {
		feeds[i] = sh.lane.Open(p.Ledger)
	}
	if sh.closing {
		return
	}
	sh.reading.Add(int64(len(partitions)))
	for i, p := range partitions {
		sh.readers.Go(func() {
			err := sh.read(p, feeds[i])
			if sh.reading.Add(-1); err != nil {
				sh.stop(err)
			} else {
				sh.worker.finishedOne(sh.session)
			}
		})
	}
}

// Lost implements [checkpoint.Holder].
func (sh *shard) Lost(err error) { sh.stop(err) }

// Applied implements [checkpoint.Holder].
func (sh *shard) Applied() time.Time {
	if sh.merged == nil {
		return time.Time{}
	}
	return sh.merged.Applied()
}

// Awaited implements [checkpoint.Holder].
func (sh *shard) Awaited() string {
	if sh.merged == nil {
		return ""
	}
	return sh.merged.Awaited()
}

// dispatch takes up the loose partitions that are the shard's, and returns why it stopped.
func (sh *shard) dispatch() error {
	poll := time.NewTicker(session.UnclaimedPoll)
	defer poll.Stop()
	for busy, first := time.Now(), true; ; first = false {
		survey, stale, err := sh.session.Unclaimed.Get(sh.ctx)
		if err != nil {
			return err
		}
		if err := sh.take(survey); err != nil {
			return err
		}
		if first {
			sh.start()
		}
		waiting, err := sh.startTasks(survey)
		if err != nil {
			return err
		}
		if waiting || sh.reading.Load() > 0 {
			busy = time.Now()
		} else if time.Since(busy) > linger {
			return errIdle
		}
		if sh.worker.shouldGiveUp(sh, survey) {
			return errMakeRoom
		}
		select {
		case <-stale:
		case <-poll.C:
		case <-sh.ctx.Done():
			return context.Cause(sh.ctx)
		}
	}
}

func (sh *shard) start() {
	if sh.merged != nil {
		sh.merged.Start()
	}
	close(sh.started)
}

func (sh *shard) take(survey *metadata.Survey) error {
	p := sh.session.Pipeline
	var ids []string
	for _, row := range survey.Partitions {
		if p.IsSharded() && row.State != metadata.Finished && row.SnapshotTable == "" && p.ShardOf(row.ID) == sh.number {
			ids = append(ids, row.ID)
		}
	}
	if len(ids) == 0 {
		return nil
	}
	// The worker that announced them may have queued changes of their keys.
	if _, err := sh.session.Queues.Recount(sh.ctx); err != nil {
		return err
	}
	defer sh.session.Unclaimed.Invalidate()
	return sh.record.Take(ids)
}
