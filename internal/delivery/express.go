package delivery

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/sequencer"
)

const (
	// pipelineDepth is a partition's concurrent writes.
	pipelineDepth = 8
	// linger is how long changes wait for company while another write is out.
	// With none out they go at once.
	linger = 5 * time.Millisecond

	firstBackoff     = 50 * time.Millisecond
	transientBackoff = 5 * time.Second
	operatorBackoff  = 15 * time.Second

	// Past this many segments, those finished behind a slow one are dropped.
	maxOpenSegments = 1024
)

// A run is consecutive changes of one key that are written together. It is
// the sequencer's "write", which is how a hot key gets more than one change
// into each round trip.
type run struct {
	row     rowcodec.RowID
	entries []entry
	first   [1]entry // spares most runs a second allocation
	bytes   int
	ready   bool

	// company bounds the runs in this one's next write; zero is no bound. Each
	// failure lowers it, until the run succeeds or fails alone.
	company  int
	failures int
	failedAt time.Time
	// hold is set on a run that is on its way to a new queue.
	hold *metadata.Failure
}

type entry struct {
	change  *rowcodec.Change
	segment *openSegment
}

type openSegment struct {
	*Segment
	pending int
}

type written struct {
	runs    []*run
	failure *failure
	// round is the count of failed rounds when the write began.
	round int
}

// express is `sequencing: express` for one lease. One goroutine owns all of it;
// writes and commits run beside it and report back on channels.
type express struct {
	ledger *Ledger
	admit  Admit
	tasks  sync.WaitGroup

	keys sequencer.Sequencer[rowcodec.RowID, *run]
	// tails has each key's newest run, while that can still grow.
	tails    map[rowcodec.RowID]*run
	segments []*openSegment
	// spare runs are handed over, and can be used again.
	spare []*run

	// ready runs occupy their keys, and wait for a write.
	ready        []*run
	readyChanges int
	readySince   time.Time
	writes       int
	written      chan written

	failedRounds int
	notBefore    time.Time

	spiller
}

// Express writes changes straight to the sink, and moves a key that fails or
// stalls to its queue. It returns when in is closed and drained, or ctx ends.
func (l *Ledger) Express(ctx context.Context, in <-chan *Segment, admit Admit) error {
	e := &express{ledger: l, admit: admit, tails: make(map[rowcodec.RowID]*run), written: make(chan written, pipelineDepth)}
	e.spilled = make(chan spilled, 1)
	ctx, cancel := context.WithCancel(ctx)
	defer e.close(cancel)
	if err := e.reload(ctx); err != nil {
		return err
	}
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	for in != nil || len(e.segments) > 0 {
		timer.Reset(min(e.startWrites(ctx), e.startSpill(ctx)))
		var err error
		select {
		case segment, ok := <-in:
			if ok {
				err = e.accept(ctx, segment)
			} else {
				in = nil
			}
		case w := <-e.written:
			err = e.finishWrite(w)
		case s := <-e.spilled:
			err = e.finishSpill(s)
		case <-timer.C:
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
		if err != nil {
			return err
		}
		if in == nil && e.failedRounds > 1 && e.writes == 0 {
			return nil // told to stop, and the sink is down: what is left is read again
		}
	}
	return nil
}

func (e *express) close(cancel context.CancelFunc) {
	cancel()
	e.tasks.Wait()
	e.ledger.hub.pressure.unreserve(e.reserved)
	for _, s := range e.segments {
		s.Free()
	}
}

func (e *express) accept(ctx context.Context, segment *Segment) error {
	open := &openSegment{segment, len(segment.Changes)}
	if len(e.segments) >= maxOpenSegments { // the new one's mark covers theirs
		e.segments = slices.DeleteFunc(e.segments, func(s *openSegment) bool { return s.pending == 0 && s.Handed == nil })
	}
	e.segments = append(e.segments, open)
	if segment.Reload {
		if err := e.reload(ctx); err != nil {
			return err
		}
	}
	e.noticeForeign()
	for _, change := range segment.Changes {
		if err := e.add(entry{change, open}); err != nil {
			return err
		}
	}
	if open.pending == 0 {
		open.Free()
		e.advance()
	}
	return nil
}

func (e *express) add(next entry) error {
	row, size := next.change.Row, next.change.Size()
	if r := e.tails[row]; r != nil && len(r.entries) < maxWriteChanges && r.bytes+size <= maxWriteBytes {
		r.entries, r.bytes = append(r.entries, next), r.bytes+size
		if r.ready {
			e.readyChanges++
		}
		return nil
	}
	r := e.newRun()
	*r = run{row: row, first: [1]entry{next}, bytes: size}
	r.entries = r.first[:]
	e.tails[row] = r
	if !e.keys.TryAdmit(row) {
		return e.keys.Hold(row, r)
	}
	e.route(r)
	return nil
}

func (e *express) newRun() (r *run) {
	if last := len(e.spare) - 1; last >= 0 {
		r, e.spare = e.spare[last], e.spare[:last]
		return r
	}
	return new(run)
}

// route sends a run that has come to occupy its key on its way.
func (e *express) route(r *run) {
	if watch := e.queued[r.row]; watch != nil {
		e.behind, watch.untouched = append(e.behind, r), false
		return
	}
	if len(e.ready) == 0 {
		e.readySince = time.Now()
	}
	r.ready = true
	e.ready, e.readyChanges = append(e.ready, r), e.readyChanges+len(r.entries)
}

// seal stops a run from growing.
func (e *express) seal(r *run) {
	if e.tails[r.row] == r {
		delete(e.tails, r.row)
	}
}

// handOver records that a run is in the sink or in its queue, and recycles it.
func (e *express) handOver(r *run) error {
	for _, entry := range r.entries {
		if entry.segment.pending--; entry.segment.pending == 0 {
			entry.segment.Free()
		}
	}
	next, held, err := e.keys.Release(r.row)
	if held {
		e.route(next)
	}
	if *r = (run{}); len(e.spare) < maxWriteChanges {
		e.spare = append(e.spare, r)
	}
	return err
}

// advance moves the ledger over the leading segments that are all handed over.
// A later write that succeeds first moves nothing.
func (e *express) advance() {
	for len(e.segments) > 0 && e.segments[0].pending == 0 {
		s := e.segments[0]
		e.segments[0], e.segments = nil, e.segments[1:]
		e.ledger.advance(s.Mark)
		if s.Handed != nil {
			close(s.Handed)
		}
	}
}

var batches = sync.Pool{New: func() any { return new([]tideline.Change) }}

func (e *express) write(ctx context.Context, runs []*run) *failure {
	batch := batches.Get().(*[]tideline.Change)
	defer batches.Put(batch)
	size := 0
	for _, r := range runs {
		size += len(r.entries)
	}
	*batch = slices.Grow((*batch)[:0], size)
	for _, r := range runs {
		for _, entry := range r.entries {
			*batch = append(*batch, entry.change.Change)
		}
	}
	defer clear(*batch)
	return e.ledger.hub.outlet.write(ctx, *batch)
}
