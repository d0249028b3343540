package write

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/telemetry"
)

const (
	// returnGrace is how long a sink may take to return once its context has ended.
	returnGrace    = 2 * time.Second
	prepareTimeout = 30 * time.Minute
)

// A Sink guards the calls of a pipeline's sink: it opens it, bounds each call,
// survives a panic, and counts and logs what happens.
type Sink struct {
	name    string
	open    func(context.Context) (tideline.Sink, error)
	decide  func(context.Context, []tideline.Change) ([]tideline.Change, error)
	timeout time.Duration
	// defersFlush is true if a write need not be durable when it returns.
	defersFlush bool
	metrics     telemetry.Pipeline
	journal     *journal

	opening *semaphore.Weighted
	opened  atomic.Pointer[tideline.Sink]
	// preparing guards prepared.
	preparing *semaphore.Weighted
	prepared  bool
	// makingTables is true during the sink's Prepare.
	makingTables atomic.Bool

	mu sync.Mutex
	// calls has the start of each call that has not returned.
	calls map[*time.Time]bool
	// stopped is what keeps the transaction lane from going on.
	stopped metadata.Trouble
}

func newSink(config Config) *Sink {
	return &Sink{
		name:        config.Settings.Name,
		open:        config.Open,
		decide:      config.Decide,
		timeout:     time.Duration(config.Settings.Sink.Timeout),
		defersFlush: config.Settings.Sink.FlushInterval > 0,
		metrics:     config.Metrics,
		journal:     &journal{logger: config.Logger},
		opening:     semaphore.NewWeighted(1),
		preparing:   semaphore.NewWeighted(1),
		calls:       make(map[*time.Time]bool),
	}
}

// call makes one write, and returns nil once the sink has accepted the changes.
func (s *Sink) call(ctx context.Context, changes []tideline.Change) *Failure {
	f := s.Use(ctx, func(ctx context.Context, opened tideline.Sink) (err error) {
		if s.decide != nil {
			changes, err = s.decide(ctx, changes)
		}
		if err != nil || len(changes) == 0 {
			return err
		}
		if err := opened.Write(ctx, changes); err != nil || s.defersFlush {
			return err
		}
		return flushIfBuffered(ctx, opened)
	})
	switch {
	case f == nil && len(changes) == 0:
	case f == nil:
		s.metrics.Delivered(ctx, changes)
		s.journal.succeeded()
	case ctx.Err() == nil:
		s.metrics.SinkError(ctx, f.Class)
		s.journal.failed(f)
	}
	return f
}

// Use calls fn with the open sink, within sink.timeout.
func (s *Sink) Use(ctx context.Context, fn func(context.Context, tideline.Sink) error) *Failure {
	began := time.Now()
	s.mu.Lock()
	s.calls[&began] = true
	s.mu.Unlock()
	limited, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	err := s.guard(limited, fn)
	s.mu.Lock()
	delete(s.calls, &began)
	s.mu.Unlock()
	if err == nil {
		return nil
	}
	if ctx.Err() == nil && errors.Is(limited.Err(), context.DeadlineExceeded) {
		return &Failure{
			SinkError: sink.Classify(sink.Transient(err, "no answer within sink.timeout (%s)", s.timeout)),
			TimedOut:  true,
		}
	}
	f := &Failure{SinkError: sink.Classify(err), refused: make(map[string]*tideline.SinkError)}
	for _, each := range sink.Failures(err) {
		if each.ChangeID != "" && each.Class == tideline.BadChange {
			f.refused[each.ChangeID] = sink.Classify(each)
		}
	}
	return f
}

// Prepare has the sink create its tables, if it makes any. That can take minutes,
// so sink.timeout does not bound it.
func (s *Sink) Prepare(ctx context.Context) error {
	if err := s.preparing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.preparing.Release(1)
	if s.prepared {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, prepareTimeout)
	defer cancel()
	err := s.guard(ctx, func(ctx context.Context, opened tideline.Sink) error {
		if preparer, ok := opened.(sink.Preparer); ok {
			s.makingTables.Store(true)
			defer s.makingTables.Store(false)
			return preparer.Prepare(ctx)
		}
		return nil
	})
	s.prepared = err == nil
	return err
}

func (s *Sink) guard(ctx context.Context, fn func(context.Context, tideline.Sink) error) (err error) {
	// Left alone, a panic would end the worker, or put its text, which may
	// quote a row, in a workflow's history.
	defer func() {
		if cause := recover(); cause != nil {
			s.journal.panicked(stack())
			err = sink.NeedsOperator(fmt.Errorf("panic: %v", cause),
				"the sink panicked; `tideline status` shows why, and the worker's log where")
		}
	}()
	if s.opened.Load() == nil {
		if err := s.openOnce(ctx); err != nil {
			return err
		}
	}
	return fn(ctx, *s.opened.Load())
}

// stack has functions and lines. The runtime's own form has arguments too.
func stack() string {
	const skipped = 3 // Callers, this function and the deferred one
	counters := make([]uintptr, 32)
	frames := runtime.CallersFrames(counters[:runtime.Callers(skipped, counters)])
	var b strings.Builder
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		fmt.Fprintf(&b, "%s %s:%d\n", frame.Function, frame.File, frame.Line)
	}
	return b.String()
}

func (s *Sink) openOnce(ctx context.Context) error {
	if err := s.opening.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.opening.Release(1)
	if s.opened.Load() != nil {
		return nil
	}
	opened, err := s.open(ctx)
	if err == nil {
		s.opened.Store(&opened)
	}
	return err
}

// SetTrouble says which transaction keeps all others waiting. The zero Trouble clears it.
func (s *Sink) SetTrouble(trouble metadata.Trouble) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = trouble
}

func (s *Sink) oldestCall() (began time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for call := range s.calls {
		began = soonest(began, *call)
	}
	return began
}

// trouble reports a call that outlasts its context. Its changes cannot be sent
// again meanwhile, as it could still land after their successors.
func (s *Sink) trouble() metadata.Trouble {
	if began := s.oldestCall(); !began.IsZero() && time.Since(began) > s.timeout+returnGrace {
		return metadata.Trouble{Since: began, Problem: metadata.Problem{Hint: fmt.Sprintf(
			"a call of the sink has not returned, though sink.timeout (%s) has ended its context; "+
				"mend the sink so that it heeds its context, and restart the worker", s.timeout)}}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stopped
}

func (s *Sink) lastFailure() time.Time { return s.journal.last() }

func (s *Sink) close() error {
	for deadline := time.Now().Add(returnGrace); !s.oldestCall().IsZero() && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	s.journal.close()
	if opened := s.opened.Load(); opened != nil {
		if closer, ok := (*opened).(io.Closer); ok {
			return closer.Close()
		}
	}
	return nil
}
