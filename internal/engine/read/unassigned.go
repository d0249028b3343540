package read

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const (
	// unassignedPoll is how long a partition that another worker has announced or
	// scheduled may wait for its shard to notice.
	unassignedPoll = 500 * time.Millisecond
	// lonePoll takes its place while no other worker could do either.
	lonePoll = 4 * time.Second
)

// unassigned is the partitions that no shard has, and the shards' rows, in one read for
// all of a worker's shards.
type unassigned struct {
	runner  *Runner
	reading *semaphore.Weighted

	mu sync.Mutex
	// latest is good until fresh ends.
	latest *metadata.Survey
	fresh  context.Context
	expire context.CancelFunc
}

func newUnassigned(r *Runner) *unassigned {
	u := &unassigned{runner: r, reading: semaphore.NewWeighted(1)}
	u.fresh, u.expire = context.WithCancel(context.Background())
	u.expire()
	return u
}

// get returns a recent survey, which must not be changed. stale is closed when another is due.
func (u *unassigned) get(ctx context.Context) (survey *metadata.Survey, stale <-chan struct{}, err error) {
	if err := u.reading.Acquire(ctx, 1); err != nil {
		return nil, nil, err
	}
	defer u.reading.Release(1)
	if u.fresh.Err() == nil {
		return u.latest, u.fresh.Done(), nil
	}
	u.mu.Lock()
	u.fresh, u.expire = context.WithCancel(context.Background())
	u.mu.Unlock()

	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, checkpoint.CommitTimeout)
	defer cancel()
	u.latest, err = u.runner.store.Reading(ctx, u.runner.pipeline)
	if err != nil {
		u.expire()
		return nil, nil, err
	}
	poll, elsewhere := lonePoll, 0
	if len(u.latest.Partitions) > 0 {
		poll = unassignedPoll
	}
	for _, shard := range u.latest.Shards {
		if isOwn := shard.Worker == u.runner.Worker && shard.Lease != 0; !isOwn && shard.Partitions > 0 {
			poll = unassignedPoll
			elsewhere += int(shard.Partitions)
		}
	}
	u.runner.committer.CountElsewhere(elsewhere)
	// Thousands of a snapshot's chunks take a while to read, so that is done less often.
	time.AfterFunc(max(poll, 5*time.Since(began)), u.expire)
	return u.latest, u.fresh.Done(), nil
}

// invalidate says that this worker has left, taken or finished unassigned partitions.
func (u *unassigned) invalidate() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.expire()
}
