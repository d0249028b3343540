// Package engine is one worker's part in its pipelines: the work of every activity. It
// imports neither Temporal nor a client of Google's.
//
// It owns the parts that a pipeline's activities share on this worker, and joins them:
//
//	stream → read → lane → write → sink
//	                  ↘ queue ↗
//
// Its [Config] gives it all that lies outside: the store, the stream and the sink, and a
// launcher of workflows. Package activities calls it for Temporal, and the simulation for
// its stand-in.
//
// Any method may be called twice, late, or on several workers at once. Epochs and
// leases in the store, and not the caller, keep changes safe.
package engine

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/tideline-cdc/tideline/internal/control/monitor"
	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/engine/read"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/telemetry"
)

// StepTimeout ends a call that Spanner's client would retry for ever, so that
// the detector can report an outage.
const StepTimeout = 20 * time.Second

// Config is what an engine is made with.
type Config struct {
	// Worker is this worker's identity in Temporal.
	Worker    string
	Launcher  supervisor.Launcher
	OpenStore OpenStore
	// Connect is called for each term of a pipeline. Its error keeps the worker out of it.
	Connect func(context.Context, Call) (Connection, error)
	// NewReviewer returns what compares one pipeline's settings with its source's schema.
	NewReviewer func() monitor.Reviewer
	// ReadSlots is how many partitions the worker reads at once, or zero for any number.
	ReadSlots int
	Metrics   *telemetry.Metrics
	Logger    *slog.Logger
}

// An Engine is safe for concurrent use.
type Engine struct {
	config   Config
	stores   *Stores
	monitor  *monitor.Monitor
	balancer *read.Balancer
	peers    peers

	ctx      context.Context
	cancel   context.CancelFunc
	watchers sync.WaitGroup
	opening  singleflight.Group

	mu        sync.Mutex
	pipelines map[name]*pipeline
}

type name struct{ metadata, pipeline string }

// New returns an engine. The caller must close it.
func New(config Config) *Engine {
	e := &Engine{config: config, balancer: read.NewBalancer(config.ReadSlots), pipelines: make(map[name]*pipeline)}
	e.peers.queues = make(map[string]*look)
	e.ctx, e.cancel = context.WithCancel(context.Background())
	e.stores = newStores(e.ctx, config.OpenStore, config.Logger)
	e.monitor = monitor.New(monitor.Config{
		Worker: config.Worker, Launcher: config.Launcher, Store: e.stores.Get, Report: e.report,
		NewReviewer: config.NewReviewer, Logger: config.Logger,
	})
	return e
}

// Close waits for the calls that are under way, and closes the sinks.
func (e *Engine) Close() {
	e.monitor.Close()
	e.cancel()
	e.watchers.Wait()
	e.stores.close()
}

// Monitor has the last status of each pipeline that the worker serves, or lately did.
func (e *Engine) Monitor() *monitor.Monitor { return e.monitor }

// Stores opens the worker's metadata databases.
func (e *Engine) Stores() *Stores { return e.stores }

// Began takes note of an epoch that this worker has begun, and returns what its detector needs.
func (e *Engine) Began(p *metadata.Pipeline) protocol.Began {
	ref := protocol.Ref{
		Pipeline: p.Pipeline,
		Metadata: p.Settings.Metadata.Database,
		Failover: p.Settings.FailoverTimeout,
	}
	e.end(ref)
	return protocol.Began{
		Term:           protocol.Term{Ref: ref, Epoch: p.Epoch, Owner: p.Owner},
		ResumeDuration: p.Settings.ResumeDuration, Cursor: p.Cursor,
	}
}

// live returns nil unless this worker takes part in the pipeline.
func (e *Engine) live(ref protocol.Ref) *pipeline {
	e.mu.Lock()
	defer e.mu.Unlock()
	if p := e.pipelines[name{ref.Metadata, ref.Pipeline}]; p != nil && p.ctx.Err() == nil {
		return p
	}
	return nil
}

// end ends this worker's part in a pipeline's term now. Other workers find out within [OrderDelay].
func (e *Engine) end(ref protocol.Ref) {
	if p := e.live(ref); p != nil {
		p.end()
	}
}

func (e *Engine) report(ref protocol.Ref) monitor.Report {
	if p := e.live(ref); p != nil {
		return monitor.Report{Trouble: p.queues.Writer.Trouble(), Bulk: p.runner.Way.Sign()}
	}
	return monitor.Report{}
}

// acquire returns this worker's part in a pipeline, errHalted or an excuse. The caller must release it.
func (e *Engine) acquire(ctx context.Context, ref protocol.Ref) (*pipeline, error) {
	if err := e.checkFit(ref); err != nil {
		return nil, err
	}
	p, err := e.join(ctx, ref)
	if errors.Is(err, errHalted) {
		return nil, err
	}
	e.monitor.Watch(ref)
	if err != nil {
		return nil, e.excuse(err)
	}
	return p, nil
}

func (e *Engine) join(ctx context.Context, ref protocol.Ref) (*pipeline, error) {
	ctx, cancel := context.WithTimeout(ctx, StepTimeout)
	defer cancel()
	for e.ctx.Err() == nil {
		p := e.live(ref)
		if p != nil && p.retain() {
			return p, nil
		}
		// Callers that arrive together share one opening.
		opened := e.opening.DoChan(ref.Metadata+"/"+ref.Pipeline, func() (any, error) { return nil, e.open(ctx, ref) })
		select {
		case result := <-opened:
			if result.Err != nil {
				return nil, result.Err
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return nil, errors.New("the worker is shutting down")
}
