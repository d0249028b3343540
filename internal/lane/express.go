package lane

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/sequencer"
	"github.com/tideline-cdc/tideline/internal/wait"
	"github.com/tideline-cdc/tideline/internal/writer"
)

// Past this many segments, those finished behind a slow one are dropped.
const maxOpenSegments = 1024

// A run is consecutive changes of one key that are written together. It is
// the sequencer's "write", which is how a hot key gets more than one change
// into each round trip.
type run struct {
	writer.Run
	// segments has the segment of each change. The first handed are handed over.
	segments []*segment
	handed   int
	bytes    int
	// These spare most runs further allocations.
	firstChange  [1]*rowcodec.Change
	firstSegment [1]*segment
}

// Express is `sequencing: express`. It has changes written straight to the sink,
// and moves a key or a table that the sink refuses to its queue.
type Express struct {
	buffer *Buffer
	queues *keyqueue.Queues
	origin writer.Origin
	client *writer.Client
	fail   func(error)

	stopSpilling context.CancelFunc
	spillerDone  chan struct{}
	spillDue     chan struct{}

	mu   sync.Mutex
	keys sequencer.Sequencer[rowcodec.RowID, *run]
	// tails has each key's newest run, while that waits and so can still grow.
	tails map[rowcodec.RowID]*run
	// runs has every run by its ticket, and spare those that can be used again.
	runs, spare []*run
	// ready runs are on their way to the writer, and behind runs to queues. Both occupy their keys.
	ready  []*writer.Run
	behind []*run
	// busy has the feeds with changes that are not handed over.
	busy   map[*expressFeed]bool
	closed bool
}

// NewExpress returns a lane for changes of an origin. fail is called if it cannot
// go on; the caller must still close it.
func NewExpress(buffer *Buffer, queues *keyqueue.Queues, origin writer.Origin, fail func(error)) *Express {
	ctx, stop := context.WithCancel(context.Background())
	e := &Express{
		buffer: buffer, queues: queues, origin: origin, fail: fail,
		stopSpilling: stop, spillerDone: make(chan struct{}), spillDue: make(chan struct{}, 1),
		tails: make(map[rowcodec.RowID]*run), busy: make(map[*expressFeed]bool),
	}
	e.client = queues.Writer.NewClient(e.settled)
	go e.keepSpilling(ctx)
	return e
}

type expressFeed struct {
	gatherer
	lane   *Express
	ledger *checkpoint.Ledger
	// The lane's lock guards the rest. flushed is closed when no segment is left.
	segments []*segment
	flushed  chan struct{}
}

// Open implements [Lane]. The ledger may be nil.
func (e *Express) Open(ledger *checkpoint.Ledger) Feed {
	return &expressFeed{gatherer: e.buffer.gatherer(), lane: e, ledger: ledger}
}

func (f *expressFeed) Send(mark checkpoint.Mark) {
	s, e := f.take(mark), f.lane
	s.pending, s.feed = len(s.changes), f
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(f.segments)%maxOpenSegments == maxOpenSegments-1 { // the new one's mark covers theirs
		f.segments = slices.DeleteFunc(f.segments, func(s *segment) bool { return s.pending == 0 })
	}
	if f.segments = append(f.segments, s); s.pending == 0 {
		f.free(s)
		f.advance()
		return
	}
	if len(f.segments) == 1 {
		e.busy[f] = true
	}
	for _, change := range s.changes {
		e.add(change, s)
	}
	e.submit()
}

func (f *expressFeed) Flush(ctx context.Context) error {
	f.lane.mu.Lock()
	if len(f.segments) > 0 && f.flushed == nil {
		f.flushed = make(chan struct{})
	}
	flushed := f.flushed
	f.lane.mu.Unlock()
	return await(ctx, flushed)
}

func (f *expressFeed) End(ctx context.Context) error { return f.Flush(ctx) }

// advance moves the ledger over the leading segments that are all handed over.
// A later write that succeeds first moves nothing.
func (f *expressFeed) advance() {
	n := 0
	for n < len(f.segments) && f.segments[n].pending == 0 {
		n++
	}
	if n == 0 {
		return
	}
	if f.ledger != nil {
		f.ledger.Advance(f.segments[n-1].mark)
	}
	clear(f.segments[:n])
	if n < len(f.segments) {
		f.segments = f.segments[n:]
		return
	}
	f.segments = f.segments[:0]
	if delete(f.lane.busy, f); f.flushed != nil {
		close(f.flushed)
		f.flushed = nil
	}
}

func (e *Express) add(change *rowcodec.Change, s *segment) {
	row, size := change.Row, change.Size()
	admitted := e.keys.TryAdmit(row)
	if !admitted {
		if r := e.tails[row]; r != nil && len(r.Changes) < writer.MaxChanges && r.bytes+size <= writer.MaxBytes {
			r.Changes, r.segments, r.bytes = append(r.Changes, change), append(r.segments, s), r.bytes+size
			return
		}
	}
	r := e.newRun()
	r.Row, r.Origin, r.bytes, r.firstChange[0], r.firstSegment[0] = row, e.origin, size, change, s
	r.Changes, r.segments = r.firstChange[:], r.firstSegment[:]
	if admitted {
		e.route(r)
	} else if e.tails[row] = r; e.keys.Hold(row, r) != nil {
		e.fail(sequencer.ErrInactive)
	}
}

func (e *Express) newRun() (r *run) {
	if last := len(e.spare) - 1; last >= 0 {
		r, e.spare = e.spare[last], e.spare[:last]
		return r
	}
	r = new(run)
	r.Ticket, e.runs = len(e.runs), append(e.runs, r)
	return r
}

// route sends a run that occupies its key on its way.
func (e *Express) route(r *run) {
	r.Verdict, r.Failure = 0, nil
	if table, key := e.queues.Behind(r.Changes[0]); key || table && e.origin == writer.FromStream {
		e.behind = append(e.behind, r)
		wait.Nudge(e.spillDue)
	} else {
		e.ready = append(e.ready, &r.Run)
	}
}

func (e *Express) submit() {
	if len(e.ready) > 0 {
		e.client.Submit(e.ready...)
		clear(e.ready)
		e.ready = e.ready[:0]
	}
}

// settled takes runs back from the writer.
func (e *Express) settled(runs []*writer.Run) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return
	}
	for _, settled := range runs {
		r := e.runs[settled.Ticket]
		if !e.handOver(r, r.Sent) {
			e.behind = append(e.behind, r)
			wait.Nudge(e.spillDue)
		}
	}
	e.submit()
}

// handOver records that a run's first n changes are in the sink or stored. If
// that is all of them, it releases the key, recycles the run and returns true.
func (e *Express) handOver(r *run, n int) bool {
	for _, s := range r.segments[r.handed:n] {
		if s.pending--; s.pending == 0 {
			s.feed.free(s)
			s.feed.advance()
		}
	}
	if r.handed, r.Sent = n, n; n < len(r.Changes) {
		return false
	}
	next, held, err := e.keys.Release(r.Row)
	if err != nil {
		e.fail(err)
	} else if held {
		if e.tails[next.Row] == next {
			delete(e.tails, next.Row)
		}
		e.route(next)
	}
	*r = run{Run: writer.Run{Ticket: r.Ticket}}
	e.spare = append(e.spare, r)
	return true
}

// Close implements [Lane]. It does not wait for a sink that is down.
func (e *Express) Close() {
	const poll = 10 * time.Millisecond
	drained := func() bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		return len(e.busy) == 0
	}
	for deadline := time.Now().Add(DrainTimeout); !drained() && time.Now().Before(deadline) && !e.isStuck(); {
		time.Sleep(poll)
	}
	e.client.Withdraw()
	e.stopSpilling()
	<-e.spillerDone
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	for f := range e.busy {
		for _, s := range f.segments {
			f.free(s)
		}
	}
}

func (e *Express) isStuck() bool {
	select {
	case <-e.spillerDone:
		return true
	default:
		return e.client.IsStuck(DrainTimeout)
	}
}
