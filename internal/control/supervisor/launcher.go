package supervisor

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// A Launcher is all that a worker's engine asks of whatever runs its workflows.
type Launcher interface {
	// TaskQueueOf returns that of the detector that began the term, or "" if that is not
	// running here: it was terminated, or belongs to another namespace or cluster.
	TaskQueueOf(context.Context, metadata.Term) (string, error)
	// Running returns those of the workflow IDs that are running.
	Running(ctx context.Context, ids []string) (map[string]bool, error)
	// Wake ends a workflow's wait. One that misses the signal goes on when its timer fires.
	Wake(ctx context.Context, id string)
	// Admit has a running workflow start a child for each key, or wake the one that there is.
	Admit(ctx context.Context, parent string, keys []protocol.Key) error
	// Pollers returns the workers that have asked a task queue for an activity lately.
	Pollers(ctx context.Context, taskQueue string) ([]Poller, error)
	// EndSilentAttempt ends the activity of a shard that shows no sign of life, if a
	// worker other than self has had it for failoverTimeout, so that its workflow starts
	// the next. It reports whether it did.
	EndSilentAttempt(ctx context.Context, self string, p *metadata.Pipeline, shard int64) (bool, error)
}

// A Poller is a worker, and when it last asked a task queue for an activity.
type Poller struct {
	Identity string
	At       time.Time
}

// PollerSilence is longer than a worker's long poll of 70 s. Temporal lists a dead
// worker for five minutes.
const PollerSilence = 80 * time.Second

// WindDown wakes the children of a pipeline that no longer runs, so that they
// notice, and waits until they have closed or ctx ends. Until then a reader may
// still be recording what it wrote, which a new epoch would refuse.
func WindDown(ctx context.Context, w Launcher, survey *metadata.Survey) {
	const poll, pollsPerSignal = 200 * time.Millisecond, 10
	name := survey.Pipeline.Pipeline
	var ids []string
	for shard := int64(protocol.AuditShard); shard < int64(survey.Pipeline.ShardCount()); shard++ {
		ids = append(ids, protocol.ShardWorkflowID(name, shard))
	}
	for _, key := range survey.Keys {
		if survey.Pipeline.HasWorkflow(key) {
			ids = append(ids, KeyWorkflowID(name, key))
		}
	}
	for polls := 0; ; polls++ {
		if running, err := w.Running(ctx, ids); err == nil {
			ids = slices.Collect(maps.Keys(running))
		}
		if polls%pollsPerSignal == 0 {
			for _, id := range ids {
				w.Wake(ctx, id)
			}
		}
		if len(ids) == 0 || wait.Sleep(ctx, poll) != nil {
			return
		}
	}
}
