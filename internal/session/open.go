package session

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/gate"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/wait"
	"github.com/tideline-cdc/tideline/internal/writer"
)

// This file is a session's life: it is opened, watched and closed.

const (
	// statePoll is how often a session looks for a pause, a stop, a restart or an order.
	statePoll = time.Second
	// OrderDelay is how long an order in the notes takes to reach every session.
	OrderDelay = statePoll + statePoll/2
	// detectorPoll is how often it asks Temporal whether the detector was
	// terminated. With a key workflow's longest sleep it must stay under the
	// 30 s in which children promise to stop. Describing is not a billed action.
	detectorPoll = 6 * time.Second
	// openTimeout ends what Spanner's client would retry for ever.
	openTimeout = 20 * time.Second
)

func (p *Pool) open(ctx context.Context, key name) error {
	store, err := p.Stores.Get(ctx, key.metadata)
	if err != nil {
		return err
	}
	pipeline, notes, err := store.Glance(ctx, key.pipeline)
	if errors.Is(err, metadata.ErrNotFound) || err == nil && pipeline.State != metadata.Running {
		return ErrHalted
	} else if err != nil {
		return err
	}
	taskQueue, err := p.Workflows.TaskQueueOf(ctx, pipeline.Term)
	if err != nil {
		return err
	} else if taskQueue == "" {
		return ErrHalted
	}
	if err := store.ListStrayKeys(ctx, key.pipeline, notes); err != nil {
		return err
	}
	pipeline.Settings.Name = key.pipeline
	s := &Session{
		Pipeline: pipeline, Worker: p.Worker, TaskQueue: taskQueue, Workflows: p.Workflows, Store: store,
		Metrics: p.Metrics.Pipeline(key.pipeline), used: time.Now(), wakeDetector: make(chan struct{}, 1),
	}
	s.notes.Store(&notes)
	call := Call{Pipeline: pipeline, Store: store, TaskQueue: taskQueue, Notes: s.Notes, Lifetime: p.ctx}
	s.Connection, err = p.Connect(ctx, call)
	if err != nil {
		return err
	}
	s.ctx, s.end = context.WithCancel(p.ctx)
	// Its parts outlive it, for as long as its users take to finish what they have begun.
	parts, stopParts := context.WithCancel(context.Background())
	p.assemble(parts, s)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sessions[key] = s
	go s.keepWaking()
	if s.Attend != nil {
		s.users.Go(func() { s.Attend(s.ctx) })
	}
	p.watchers.Go(func() {
		p.watch(s)
		p.close(key, s, stopParts)
	})
	return nil
}

func (p *Pool) assemble(ctx context.Context, s *Session) {
	pipeline := s.Pipeline
	hooks := sink.Hooks{
		ReadAhead: func(ctx context.Context, at time.Time) error { return s.Store.NoteReadAhead(ctx, pipeline.Term, at) },
		Remember: func(ctx context.Context, name, value string) (string, error) {
			return s.Store.Remember(ctx, pipeline.Term, name, value)
		},
	}
	s.Unclaimed, s.Copying, s.Gates = newUnclaimed(s), semaphore.NewWeighted(copySlots), gate.NewBoard(ctx, lookout{s})
	s.Writer = writer.New(writer.Config{
		Settings: pipeline.Settings, Metrics: s.Metrics, Logger: p.Logger.With("pipeline", pipeline.Pipeline),
		Open:     func(ctx context.Context) (tideline.Sink, error) { return s.OpenSink(ctx, hooks) },
		HeldKeys: func(table string) int { return s.Queues.HeldKeys(table) },
		Decide: func(ctx context.Context, changes []tideline.Change) ([]tideline.Change, error) {
			return s.Source.Decide(ctx, changes, s.IsReplica)
		},
	})
	s.Queues = keyqueue.New(ctx, keyqueue.Config{
		Pipeline: pipeline, Store: s.Store, Source: s.Source, Writer: s.Writer,
		Drain: func(ctx context.Context, keys []protocol.Key) error {
			if s.ctx.Err() != nil {
				return ErrHalted
			}
			return s.Workflows.Drain(ctx, pipeline, s.TaskQueue, keys)
		},
	})
	s.Buffer = lane.NewBuffer(s.Queues.Census)
	s.Committer = checkpoint.NewCommitter(s.Store, pipeline, s.Gates, func() {
		s.Unclaimed.Invalidate()
		s.WakeDetector()
	})
}

// watch returns once the session has ended. If it cannot tell whether the
// pipeline runs it assumes so: leases and epochs, not this, keep changes safe.
func (p *Pool) watch(s *Session) {
	for polls := 1; wait.Sleep(s.ctx, statePoll) == nil; polls++ {
		ctx, cancel := context.WithTimeout(s.ctx, detectorPoll)
		now, notes, err := s.Store.Glance(ctx, s.Pipeline.Pipeline)
		if errors.Is(err, metadata.ErrNotFound) || err == nil && (now.Term != s.Pipeline.Term || now.State != metadata.Running) {
			s.end()
		} else if polls%int(detectorPoll/statePoll) == 0 {
			if alive, err := p.Workflows.Owns(ctx, s.Pipeline.Term); err == nil && !alive {
				s.end()
			}
		}
		if cancel(); err == nil && !s.notes.Swap(&notes).RetryAt.Equal(notes.RetryAt) {
			s.Writer.RetryNow()
			s.Queues.RetryNow()
		}
		s.endIfIdle()
	}
}

func (p *Pool) close(key name, s *Session, stopParts func()) {
	p.mu.Lock()
	if p.sessions[key] == s {
		delete(p.sessions, key)
	}
	p.mu.Unlock()
	s.endIfIdle() // its lock also waits out a retain that began before the end
	s.users.Wait()
	stopParts()
	s.Committer.Close()
	if err := errors.Join(s.Writer.Close(), s.Stream.Close()); err != nil {
		// A sink's error may quote rows.
		p.Logger.Warn("a pipeline's sink or stream did not close cleanly", "pipeline", key.pipeline)
	}
	s.Connection.Close()
}
