// Package engine is one worker's part in its pipelines: the work of every activity,
// with nothing of Temporal's programming model in it.
//
// It owns the worker's sessions, shards and monitor. Its [Config] gives it all that
// lies outside: the metadata store, the source with its stream and sink, and a launcher
// of workflows. Package activities calls it for Temporal, and the simulation for its
// stand-in.
//
// Any method may be called twice, late, or on several workers at once. Epochs and
// leases in the store, and not the caller, keep changes safe.
package engine

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/monitor"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/session"
	"github.com/tideline-cdc/tideline/internal/shard"
	"github.com/tideline-cdc/tideline/internal/supervisor"
)

// StepTimeout ends a step that Spanner's client would retry for ever, so that
// the detector can report an outage.
const StepTimeout = 20 * time.Second

// Config is what an engine is made with.
type Config struct {
	session.Config
	// NewReviewer returns what holds one pipeline's settings against its source's schema.
	NewReviewer func() monitor.Reviewer
	// ReadSlots is how many partitions the worker reads at once, or zero for the default.
	ReadSlots int
}

// An Engine is safe for concurrent use.
type Engine struct {
	pool    *session.Pool
	monitor *monitor.Monitor
	shards  *shard.Worker

	// partitionSlots bounds reading, which counts the partitions that have a workflow each.
	partitionSlots int64
	reading        atomic.Int64
}

const defaultPartitionSlots = 2000

// New returns an engine. The caller must close it.
func New(config Config) *Engine {
	pool := session.NewPool(config.Config)
	e := &Engine{
		pool: pool, monitor: monitor.New(pool, config.NewReviewer),
		shards: shard.NewWorker(config.ReadSlots), partitionSlots: int64(config.ReadSlots),
	}
	if e.partitionSlots == 0 {
		e.partitionSlots = defaultPartitionSlots
	}
	return e
}

// Close waits for the calls that are under way, and closes the sinks.
func (e *Engine) Close() {
	e.monitor.Close()
	e.pool.Close()
}

// PartitionSlots is how many calls of [Engine.StreamPartition] should run at once.
func (e *Engine) PartitionSlots() int { return int(e.partitionSlots) }

// Statuses returns the last status of each pipeline that the worker serves, or lately did.
func (e *Engine) Statuses() []protocol.Status { return e.monitor.Statuses() }

// Health answers with those statuses, and 503 if a pipeline runs and is not healthy.
func (e *Engine) Health() http.Handler { return e.monitor }

// Stores opens the worker's metadata databases.
func (e *Engine) Stores() *session.Stores { return e.pool.Stores }

// Began takes note of an epoch that this worker has begun, and returns what its detector needs.
func (e *Engine) Began(p *metadata.Pipeline) protocol.Began {
	ref := supervisor.RefOf(p)
	e.pool.End(ref)
	return protocol.Began{
		Term:           protocol.Term{Ref: ref, Epoch: p.Epoch, Owner: p.Owner},
		ResumeDuration: p.Settings.ResumeDuration, Cursor: p.Cursor,
	}
}

func (e *Engine) acquire(ctx context.Context, ref protocol.Ref) (*session.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, StepTimeout)
	defer cancel()
	s, err := e.pool.Acquire(ctx, ref)
	if err == nil {
		e.monitor.Watch(ref)
	}
	return s, err
}
