package supervisor

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// A Launcher is all that a worker's engine asks of whatever runs its workflows.
type Launcher interface {
	// TaskQueueOf returns that of the detector that began the term, or "" if that is not
	// running here: it was terminated, or belongs to another namespace or cluster.
	TaskQueueOf(context.Context, metadata.Term) (string, error)
	// Owns reports whether the term has such a detector.
	Owns(context.Context, metadata.Term) (bool, error)
	// Running returns those of the workflow IDs that are running.
	Running(ctx context.Context, ids []string) (map[string]bool, error)
	// Wake ends a workflow's wait. One that misses the signal goes on when its timer fires.
	Wake(ctx context.Context, id string)
	// Drain makes sure that the pipeline's drainer runs, and has it admit the keys, if any.
	Drain(ctx context.Context, p *metadata.Pipeline, taskQueue string, keys []protocol.Key) error
	// Pollers returns the workers that have asked a task queue for an activity lately.
	Pollers(ctx context.Context, taskQueue string) ([]Poller, error)
	// EndSilentAttempt ends the activity of a shard that shows no sign of life, if a
	// worker other than self has had it for failoverTimeout, so that its workflow starts
	// the next. It reports whether it did.
	EndSilentAttempt(ctx context.Context, self string, p *metadata.Pipeline, shard int64) (bool, error)
}

// WindDown wakes the children of a pipeline that no longer runs, so that they
// notice, and waits until they have closed or ctx ends. Until then a reader may
// still be recording what it wrote, which a new epoch would refuse.
func WindDown(ctx context.Context, w Launcher, survey *metadata.Survey) {
	const poll, pollsPerSignal = 200 * time.Millisecond, 10
	name := survey.Pipeline.Pipeline
	var ids []string
	for _, p := range survey.Partitions {
		if p.State != metadata.Finished && !survey.Pipeline.NeedsShard(p) {
			ids = append(ids, protocol.PartitionWorkflowID(name, p.ID))
		}
	}
	for shard := int64(protocol.DrainerShard); shard < int64(survey.Pipeline.ShardCount()); shard++ {
		ids = append(ids, protocol.ShardWorkflowID(name, shard))
	}
	for _, key := range survey.Keys {
		ids = append(ids, KeyWorkflowID(name, key))
	}
	ticker := time.NewTicker(poll)
	defer ticker.Stop()
	for polls := 0; len(ids) > 0; polls++ {
		if running, err := w.Running(ctx, ids); err == nil {
			ids = ids[:0]
			for id := range running {
				if ids = append(ids, id); polls%pollsPerSignal == 0 {
					w.Wake(ctx, id)
				}
			}
		}
		if len(ids) > 0 {
			select {
			case <-ticker.C:
			case <-ctx.Done():
				return
			}
		}
	}
}
