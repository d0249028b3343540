package engine

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/engine/read"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file joins the parts of one term of a pipeline, and ends them with it.

const (
	// statePoll is how often a worker looks for a pause, a stop, a restart or an order.
	statePoll = time.Second
	// OrderDelay is how long an order in the notes takes to reach every worker.
	OrderDelay = statePoll + statePoll/2
	// detectorPoll is how often it asks Temporal whether the detector was
	// terminated. With a key workflow's longest sleep it must stay under the
	// 30 s in which children promise to stop. Describing is not a billed action.
	detectorPoll = 6 * time.Second
	// idleLife is how long parts that nothing uses are kept.
	idleLife = time.Minute
	// wakeInterval lets wake-ups that come in a rush share a pass of the detector.
	wakeInterval = 200 * time.Millisecond
)

// errHalted reports that the pipeline is paused, stopped, or not this namespace's to run.
var errHalted = errors.New("the pipeline is not running")

// A pipeline is one worker's part in one term.
type pipeline struct {
	queues *queue.Queues
	runner *read.Runner
	// keep is nil unless the sink keeps a replica.
	keep func(context.Context) error
	// ctx ends when the term does, or the pipeline pauses or stops.
	ctx   context.Context
	end   context.CancelFunc
	notes atomic.Pointer[metadata.Notes]
	wake  chan struct{}

	users sync.WaitGroup
	mu    sync.Mutex
	inUse int
	used  time.Time
}

func (e *Engine) open(ctx context.Context, ref protocol.Ref) error {
	if e.live(ref) != nil {
		return nil
	}
	store, err := e.stores.Get(ctx, ref.Metadata)
	if err != nil {
		return err
	}
	stored, notes, err := store.PipelineWithNotes(ctx, ref.Pipeline)
	if errors.Is(err, metadata.ErrNotFound) || err == nil && stored.State != metadata.Running {
		return errHalted
	} else if err != nil {
		return err
	}
	taskQueue, err := e.config.Launcher.TaskQueueOf(ctx, stored.Term)
	if err != nil || taskQueue == "" {
		return cmp.Or(err, errHalted)
	}
	stored.Settings.Name = ref.Pipeline
	p := &pipeline{used: time.Now(), wake: make(chan struct{}, 1)}
	p.notes.Store(&notes)
	call := Call{Pipeline: stored, Store: store, TaskQueue: taskQueue, Notes: p.currentNotes, Lifetime: e.ctx}
	connection, err := e.config.Connect(ctx, call)
	if err != nil {
		return err
	}

	p.ctx, p.end = context.WithCancel(e.ctx)
	// The parts outlive the term, for as long as their users take to finish what they have begun.
	parts, stopParts := context.WithCancel(context.Background())
	e.assemble(parts, p, call, connection)
	go e.keepWaking(p)
	if interval := time.Duration(stored.Settings.Sink.Watermarks); interval > 0 {
		p.users.Go(func() { p.keepSendingWatermarks(interval) })
	}
	if connection.Attend != nil {
		p.users.Go(func() { connection.Attend(p.ctx) })
	}
	key := name{ref.Metadata, ref.Pipeline}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pipelines[key] = p
	e.watchers.Go(func() {
		e.watch(p)
		e.forget(key, p)
		stopParts()
		p.runner.Close()
		if errors.Join(p.queues.Writer.Close(), connection.Stream.Close()) != nil {
			// A sink's error may quote rows.
			e.config.Logger.Warn("a pipeline's sink or stream did not close cleanly", "pipeline", ref.Pipeline)
		}
		connection.Close()
	})
	return nil
}

func (e *Engine) assemble(ctx context.Context, p *pipeline, call Call, c Connection) {
	stored, store := call.Pipeline, call.Store
	metrics := e.config.Metrics.Pipeline(stored.Pipeline)
	wakeDetector := func() { wait.Nudge(p.wake) }
	hooks := sink.Hooks{
		ReadAhead: func(ctx context.Context, at time.Time) error { return store.NoteReadAhead(ctx, stored.Term, at) },
		Watermark: func() time.Time { return p.currentNotes().Sent.Through },
		Remember: func(ctx context.Context, name, value string) (string, error) {
			return store.Remember(ctx, stored.Term, name, value)
		},
	}
	if c.Keep != nil {
		p.keep = func(ctx context.Context) error { return c.Keep(ctx, hooks, wakeDetector) }
	}
	writer := write.New(write.Config{
		Settings: stored.Settings, Serial: stored.IsTransactional(), Decide: c.Decide,
		Open:     func(ctx context.Context) (tideline.Sink, error) { return c.OpenSink(ctx, hooks) },
		HeldKeys: func(table string) int { return p.queues.HeldKeys(table) },
		Metrics:  metrics, Logger: e.config.Logger.With("pipeline", stored.Pipeline),
	})
	p.queues = queue.New(ctx, queue.Config{
		Pipeline: stored, Store: store, Source: c.Source, Writer: writer,
		Admit: e.config.Launcher.Admit, WakeDetector: wakeDetector, Notes: p.currentNotes,
	})
	p.runner = read.NewRunner(ctx, read.Config{
		Worker: e.config.Worker, Balancer: e.balancer, WakeDetector: wakeDetector, Metrics: metrics,
		Peers: func(ctx context.Context, since time.Time) []string {
			shardQueue := protocol.ShardQueue(call.TaskQueue)
			return p.withoutExcused(e.peers.of(ctx, e.config.Launcher.Pollers, shardQueue, since))
		},
		Stream: c.Stream, Shape: c.Shape, Source: c.Source, KeepsRows: c.KeepsRows, IsKept: c.Keep != nil,
		Queues: p.queues, Way: lane.NewWay(p.queues, p.currentNotes),
	})
}

// currentNotes returns the pipeline's notes, as they were a moment ago.
func (p *pipeline) currentNotes() metadata.Notes { return *p.notes.Load() }

func (e *Engine) keepWaking(p *pipeline) {
	for {
		select {
		case <-p.wake:
			e.config.Launcher.Wake(p.ctx, p.queues.Pipeline.Pipeline)
			_ = wait.Sleep(p.ctx, wakeInterval) // the next turn sees the end
		case <-p.ctx.Done():
			return
		}
	}
}

// watch returns once the term has ended here. If it cannot tell whether the pipeline
// runs it assumes so: leases and epochs, not this, keep changes safe.
func (e *Engine) watch(p *pipeline) {
	term := p.queues.Pipeline.Term
	for polls := 1; wait.Sleep(p.ctx, statePoll) == nil; polls++ {
		ctx, cancel := context.WithTimeout(p.ctx, detectorPoll)
		now, notes, err := p.queues.Store.PipelineWithNotes(ctx, term.Pipeline)
		over := errors.Is(err, metadata.ErrNotFound) ||
			err == nil && (now.Term != term || now.State != metadata.Running)
		if !over && polls%int(detectorPoll/statePoll) == 0 {
			taskQueue, err := e.config.Launcher.TaskQueueOf(ctx, term)
			over = err == nil && taskQueue == ""
		}
		cancel()
		if err == nil {
			before := p.notes.Swap(&notes)
			if !before.RetryAt.Equal(notes.RetryAt) || before.Ruling != notes.Ruling {
				p.queues.Writer.RetryNow()
			}
		}
		p.mu.Lock()
		if over || p.inUse == 0 && time.Since(p.used) > idleLife {
			p.end()
		}
		p.mu.Unlock()
	}
}

// forget returns once a pipeline whose term has ended has no user left.
func (e *Engine) forget(key name, p *pipeline) {
	e.mu.Lock()
	if e.pipelines[key] == p {
		delete(e.pipelines, key)
	}
	e.mu.Unlock()
	p.retain() // which fails, but first waits out one that began before the end
	p.users.Wait()
}

func (p *pipeline) retain() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return false
	}
	p.inUse++
	p.users.Add(1)
	return true
}

func (p *pipeline) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inUse--
	p.used = time.Now()
	p.users.Done()
}
