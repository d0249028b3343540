// Package read runs a worker's shards: their partitions of the stream, a goroutine each,
// and their tasks of a snapshot.
//
// It owns a shard's life on this worker, from taking its lease to giving it up, and the
// gates that order a key's changes across partitions. The engine calls [Runner.RunShard]
// for each ReadShard workflow, and [Runner.RunDrainer], which is leased in the same way.
//
// A partition is read by one shard, and a shard by the one attempt that has its lease.
// Before an attempt delivers a key that another worker has had, it recounts the queues.
package read

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/order/gate"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/telemetry"
)

// copySlots is how many snapshot chunks of one pipeline a worker reads at once.
const copySlots = 8

// Config is what a runner is made with.
type Config struct {
	// Worker is this worker's identity in Temporal, and Balancer is shared by all its pipelines.
	Worker   string
	Balancer *Balancer
	// Peers returns the workers that have polled for shards since a time.
	Peers        func(ctx context.Context, since time.Time) []string
	WakeDetector func()
	Metrics      telemetry.Pipeline

	Stream stream.Source
	// Shape filters and masks a record's changes. Its error is a [tideline.SinkError].
	Shape  func(context.Context, []rowcodec.Change) ([]rowcodec.Change, error)
	Source snapshot.Source
	// KeepsRows is true if the sink keeps a version of each row, and IsKept if it can be resynced too.
	KeepsRows, IsKept bool

	// Queues also lead to the pipeline, its store and its writer.
	Queues *queue.Queues
	Way    *lane.Way
}

// A Runner runs the shards of one term of a pipeline on one worker.
type Runner struct {
	Config
	pipeline   *metadata.Pipeline
	store      *metadata.Store
	buffer     *lane.Buffer
	gates      *gate.Board
	committer  *checkpoint.Committer
	unassigned *unassigned
	copying    *semaphore.Weighted
}

// NewRunner returns a runner that works until ctx ends. The caller must close it.
func NewRunner(ctx context.Context, config Config) *Runner {
	r := &Runner{
		Config: config, pipeline: config.Queues.Pipeline, store: config.Queues.Store,
		buffer: lane.NewBuffer(config.Queues.Index), copying: semaphore.NewWeighted(copySlots),
	}
	r.gates, r.unassigned = gate.NewBoard(ctx, lookout{r}), newUnassigned(r)
	r.committer = checkpoint.NewCommitter(checkpoint.Config{
		Store: r.store, Pipeline: r.pipeline, Board: r.gates, Appended: config.Queues.Appended,
		ByDetector: config.Way.ByDetector, Permit: config.Queues.Writer.Permit,
		OnUnassigned: func() {
			r.LookForPartitions()
			r.WakeDetector()
		},
	})
	return r
}

// Close stops the commits. No shard may be running.
func (r *Runner) Close() { r.committer.Close() }

// LookForPartitions has the shards look at once for partitions to take.
func (r *Runner) LookForPartitions() { r.unassigned.invalidate() }

// RunDrainer runs [queue.Queues.Drain] under the drainer's lease.
func (r *Runner) RunDrainer(ctx context.Context) (protocol.PartitionResult, error) {
	a, err := r.lease(ctx, metadata.DrainerShard)
	if err != nil {
		return protocol.PartitionResult{}, err
	}
	a.open(checkpoint.Owner{})
	finishing, abandon := context.WithCancel(a.leased)
	defer abandon()
	defer context.AfterFunc(a.ctx, func() { time.AfterFunc(lane.DrainTimeout, abandon) })()
	err = a.awaitOverlap()
	if err == nil {
		err = r.Queues.Drain(a.ctx, finishing)
	}
	a.stop(cmp.Or(err, errIdle))
	return a.close(ctx)
}

// A lookout reads for the gates what other workers have done.
type lookout struct{ *Runner }

func (l lookout) Progress(ctx context.Context, ids []string) (map[string]gate.Progress, error) {
	return l.store.Progress(ctx, l.pipeline.Pipeline, ids)
}

func (l lookout) ReadPosition(ctx context.Context) (time.Time, error) {
	reading, err := l.store.Reading(ctx, l.pipeline)
	return reading.Position(), err
}

func (l lookout) BeforePassing(ctx context.Context) error {
	_, err := l.Queues.Recount(ctx)
	return err
}
