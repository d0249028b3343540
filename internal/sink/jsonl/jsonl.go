// Package jsonl appends changes to a file, one JSON object a line. Worker
// processes on one host may share the file.
package jsonl

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const (
	// maxPooledBytes keeps one huge write from pinning its buffer.
	maxPooledBytes = 4 << 20
	// The file lock cannot be awaited with a deadline, so it is polled. It is
	// held for about as long as the first pause, unless its holder is frozen.
	firstLockPause = 100 * time.Microsecond
	lastLockPause  = 20 * time.Millisecond
)

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// A Sink appends to one file. Writes encode in parallel, and one goroutine
// commits all that are waiting under one lock and one sync.
type Sink struct {
	env      sink.Env
	file     *file // only the committer uses it
	requests chan *request
	stop     func()
	stopping <-chan struct{}
	stopped  chan struct{}
}

// A request belongs to the committer from the moment that it is sent.
type request struct {
	lines *[]byte
	// atomic is true if not even a crash may leave only some of the lines.
	atomic bool
	// abandoned is closed when the writer no longer waits.
	abandoned <-chan struct{}
	result    chan error
}

func (r *request) finish(err error) {
	if cap(*r.lines) <= maxPooledBytes {
		buffers.Put(r.lines)
	}
	r.result <- err
}

// Open creates the file if it is missing, and cuts a torn last line.
func Open(ctx context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	root, name, err := env.Locate(config.Path)
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(context.Background())
	s := &Sink{
		env:      env,
		file:     &file{root: root, name: name},
		requests: make(chan *request),
		stop:     stop,
		stopping: life.Done(),
		stopped:  make(chan struct{}),
	}
	go s.commitLoop()
	if err := s.Check(ctx); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Check does all that a write does, with no lines.
func (s *Sink) Check(ctx context.Context) error { return s.Write(ctx, nil) }

// Write returns nil once the changes are on disk.
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	buffer := buffers.Get().(*[]byte)
	size := 0
	for i := range changes {
		size += sink.JSONSize(&changes[i])
	}
	lines := slices.Grow((*buffer)[:0], size)
	for i := range changes {
		lines = append(changes[i].AppendJSON(lines), '\n')
	}
	*buffer = lines
	return s.submit(ctx, buffer, s.env.Atomic(changes))
}

// WriteWatermark implements [tideline.WatermarkSink].
func (s *Sink) WriteWatermark(ctx context.Context, through time.Time) error {
	line := []byte(watermarkStart + sink.TimeText(through) + "\"}\n")
	return s.submit(ctx, &line, false)
}

func (s *Sink) submit(ctx context.Context, lines *[]byte, atomic bool) error {
	r := &request{lines: lines, atomic: atomic, abandoned: ctx.Done(), result: make(chan error, 1)}
	select {
	case s.requests <- r:
	case <-s.stopping:
		return errClosed
	case <-ctx.Done():
		return s.gaveUp(ctx)
	}
	select {
	case err := <-r.result:
		return err
	case <-ctx.Done():
		return s.gaveUp(ctx)
	}
}

var errClosed = sink.Transient(os.ErrClosed, "the file sink is closed")

func (s *Sink) gaveUp(ctx context.Context) error {
	return sink.Transient(ctx.Err(),
		"gave up waiting for %q; the disk is slow, or a stalled process holds the file's lock", s.file.name)
}

// Close waits for the commit in progress, and closes the file.
func (s *Sink) Close() error {
	s.stop()
	<-s.stopped
	return nil
}

func (s *Sink) commitLoop() {
	defer close(s.stopped)
	defer s.file.close()
	for {
		select {
		case first := <-s.requests:
			s.commit([]*request{first})
		case <-s.stopping:
			return
		}
	}
}

func (s *Sink) commit(group []*request) {
	group, err := s.lock(group)
	if err == nil && len(group) > 0 {
		err = s.file.commit(group)
	}
	if err != nil {
		s.file.close() // the next group starts afresh
		err = s.file.classify(err)
	}
	for _, r := range group {
		r.finish(err)
	}
}

// lock takes the file's lock, and returns the requests that are waiting by
// then. It holds no lock if there are none.
func (s *Sink) lock(group []*request) ([]*request, error) {
	for pause := firstLockPause; ; pause = min(2*pause, lastLockPause) {
		group = s.gather(group)
		if len(group) == 0 {
			return nil, nil
		}
		if locked, err := s.file.tryLock(); locked || err != nil {
			return group, err
		}
		select {
		case <-time.After(pause):
		case <-s.stopping:
			return group, errClosed
		}
	}
}

// gather adds the new requests and drops the abandoned ones, which another
// worker may have delivered since.
func (s *Sink) gather(group []*request) []*request {
	for {
		select {
		case r := <-s.requests:
			group = append(group, r)
		default:
			return slices.DeleteFunc(group, (*request).isAbandoned)
		}
	}
}

func (r *request) isAbandoned() bool {
	select {
	case <-r.abandoned:
		return true
	default:
		return false
	}
}
