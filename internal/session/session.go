package session

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/gate"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/supervisor"
	"github.com/tideline-cdc/tideline/internal/telemetry"
	"github.com/tideline-cdc/tideline/internal/wait"
	"github.com/tideline-cdc/tideline/internal/writer"
)

const (
	// copySlots is how many snapshot chunks of one pipeline a worker reads at once.
	copySlots = 8
	// idleLife is how long a session that nothing uses is kept.
	idleLife = time.Minute
	// wakeInterval lets wake-ups that come in a rush share a pass of the detector.
	wakeInterval = 200 * time.Millisecond
)

// A Session is one worker's part in one term of a pipeline. Its fields are in the
// order of a change's way.
type Session struct {
	Pipeline *metadata.Pipeline
	// Worker is this worker's identity in Temporal, and TaskQueue the detector's.
	Worker, TaskQueue string
	Workflows         supervisor.Launcher
	Store             *metadata.Store
	Metrics           telemetry.Pipeline

	Connection
	// Unclaimed shows shards the partitions that none of them has.
	Unclaimed *Unclaimed
	// Copying bounds the snapshot chunks that are read at once.
	Copying   *semaphore.Weighted
	Gates     *gate.Board
	Buffer    *lane.Buffer
	Writer    *writer.Writer
	Queues    *keyqueue.Queues
	Committer *checkpoint.Committer

	ctx          context.Context
	end          context.CancelFunc
	notes        atomic.Pointer[metadata.Notes]
	wakeDetector chan struct{}

	users sync.WaitGroup
	mu    sync.Mutex
	inUse int
	used  time.Time
}

// Context ends when the pipeline's term does, or it pauses or stops.
func (s *Session) Context() context.Context { return s.ctx }

// End makes the session's users stop, and the next ones get a new session.
func (s *Session) End() { s.end() }

// Notes returns the pipeline's notes, as they were a moment ago.
func (s *Session) Notes() metadata.Notes { return *s.notes.Load() }

// WakeDetector asks for a pass soon.
func (s *Session) WakeDetector() { wait.Nudge(s.wakeDetector) }

func (s *Session) keepWaking() {
	for {
		select {
		case <-s.wakeDetector:
			s.Workflows.Wake(s.ctx, s.Pipeline.Pipeline)
			_ = wait.Sleep(s.ctx, wakeInterval) // the next turn sees the end
		case <-s.ctx.Done():
			return
		}
	}
}

func (s *Session) retain() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return false
	}
	s.inUse++
	s.users.Add(1)
	return true
}

// Release ends the caller's use of the session.
func (s *Session) Release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.inUse--
	s.used = time.Now()
	s.users.Done()
}

// MayBeDone reports whether the pipeline has an end, and the caller's work may
// have been the last of it: this worker has no reader and no other key.
func (s *Session) MayBeDone() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.Pipeline.ReadSpan.End.IsZero() && s.inUse == 1 && s.Queues.Idle()
}

func (s *Session) endIfIdle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inUse == 0 && time.Since(s.used) > idleLife && s.Queues.Idle() {
		s.end()
	}
}

// A lookout reads for the gates what other workers have done.
type lookout struct{ *Session }

func (l lookout) Progress(ctx context.Context, ids []string) (map[string]gate.Progress, error) {
	return l.Store.Progress(ctx, l.Pipeline.Pipeline, ids)
}

func (l lookout) ReadPosition(ctx context.Context) (time.Time, error) {
	reading, err := l.Store.Reading(ctx, l.Pipeline)
	return reading.Position(), err
}

// BeforePassing is of no use under `workflow`, where every change follows its
// key's queue anyway.
func (l lookout) BeforePassing(ctx context.Context) (err error) {
	if l.Pipeline.IsSharded() {
		_, err = l.Queues.Recount(ctx)
	}
	return err
}
