package lane

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/order/sequencer"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// Past this many segments, those finished behind a slow one are dropped.
const maxOpenSegments = 1024

// A run is consecutive changes of one key that are written together. It is
// the sequencer's "write", which is how a hot key gets more than one change
// into each round trip.
type run struct {
	write.Run
	// segments has the segment of each change. The first handed are handed over.
	segments []*segment
	handed   int
	bytes    int
	// forWorkflow is true if it goes to a queue for no other reason than the way.
	forWorkflow bool
	// These spare most runs further allocations.
	firstChange  [1]*rowcodec.Change
	firstSegment [1]*segment
}

// Config is what a lane is made with.
type Config struct {
	Queues *queue.Queues
	Buffer *Buffer
	// Leased ends when the shard's lease is lost. The lane then writes nothing more.
	Leased context.Context
	// Append is [checkpoint.Shard.Append].
	Append func([]metadata.Entry, map[*checkpoint.Ledger]checkpoint.Mark) error
	// Fail is called if the lane cannot go on. The caller must still close it.
	Fail func(error)
}

// Keyed is the lane of every setting but `transaction`. A change goes to the writer or to
// a queue, as its way says, and a key or a table that the sink refuses moves to its queue.
type Keyed struct {
	Config
	way    *Way
	origin write.Origin
	client *write.Client

	stopSpilling context.CancelFunc
	spillerDone  chan struct{}
	spillDue     chan struct{}

	mu   sync.Mutex
	keys sequencer.Sequencer[rowcodec.RowID, *run]
	// tails has each key's newest run, while that can still grow.
	tails map[rowcodec.RowID]*run
	// runs has every run by its ticket, and spare those that can be used again.
	runs, spare []*run
	// ready runs are on their way to the writer, and behind runs to queues. Both occupy their keys.
	ready  []*write.Run
	behind []*run
	// busy has the feeds with changes that are not handed over.
	busy   map[*keyedFeed]bool
	closed bool
	// receipt is the last that the lane has taken.
	receipt *write.Receipt
}

// NewKeyed returns a lane for changes of an origin. With no way, no healthy key gets a queue.
func NewKeyed(config Config, way *Way, origin write.Origin) *Keyed {
	ctx, stop := context.WithCancel(config.Leased)
	e := &Keyed{
		Config: config, way: way, origin: origin,
		stopSpilling: stop, spillerDone: make(chan struct{}), spillDue: make(chan struct{}, 1),
		tails: make(map[rowcodec.RowID]*run), busy: make(map[*keyedFeed]bool),
	}
	e.client = config.Queues.Writer.NewClient(config.Leased, e.settled)
	go e.keepSpilling(ctx)
	return e
}

type keyedFeed struct {
	gatherer
	lane   *Keyed
	ledger *checkpoint.Ledger
	// The lane's lock guards the rest. flushed is closed when all is handed over.
	segments []*segment
	flushed  chan struct{}
	// receipt covers all of its changes that the sink has accepted.
	receipt  *write.Receipt
	accepted []accepted
}

// Open implements [Lane].
func (e *Keyed) Open(ledger *checkpoint.Ledger) Feed {
	return &keyedFeed{gatherer: e.Buffer.gatherer(), lane: e, ledger: ledger}
}

func (f *keyedFeed) Send(mark checkpoint.Mark) {
	s, e := f.take(mark), f.lane
	s.pending, s.feed = len(s.changes), f
	e.way.observeChanges(s.changes)
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(f.segments)%maxOpenSegments == maxOpenSegments-1 { // the new one's mark covers theirs
		f.segments = slices.DeleteFunc(f.segments, func(s *segment) bool { return s.pending == 0 })
	}
	f.segments = append(f.segments, s)
	if s.pending == 0 {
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

func (f *keyedFeed) Flush(ctx context.Context) error {
	f.lane.mu.Lock()
	if f.lane.busy[f] && f.flushed == nil {
		f.flushed = make(chan struct{})
		f.advance()
	}
	flushed := f.flushed
	f.lane.mu.Unlock()
	return await(ctx, flushed)
}

func (f *keyedFeed) End(ctx context.Context) error { return f.Flush(ctx) }

// advance moves the ledger over the leading segments that are all handed over.
// A later write that succeeds first moves nothing.
func (f *keyedFeed) advance() {
	n := 0
	for n < len(f.segments) && f.segments[n].pending == 0 {
		n++
	}
	if n > 0 {
		f.reach(f.segments[n-1].mark)
		clear(f.segments[:n])
	}
	f.passStored()
	if n < len(f.segments) {
		f.segments = f.segments[n:]
		return
	}
	f.segments = f.segments[:0]
	if len(f.accepted) > 0 {
		if f.flushed != nil {
			f.receipt.Hurry()
		}
		return
	}
	delete(f.lane.busy, f)
	if f.flushed != nil {
		close(f.flushed)
		f.flushed = nil
	}
}

func (e *Keyed) add(change *rowcodec.Change, s *segment) {
	row, size := change.Row, change.Size()
	admitted := e.keys.TryAdmit(row)
	if !admitted {
		if r := e.tails[row]; r != nil && len(r.Changes) < write.MaxChanges && r.bytes+size <= write.MaxBytes {
			r.Changes = append(r.Changes, change)
			r.segments = append(r.segments, s)
			r.bytes = r.bytes + size
			return
		}
	}
	r := e.newRun()
	r.Row = row
	r.Origin = e.origin
	r.bytes = size
	r.firstChange[0] = change
	r.firstSegment[0] = s
	r.Changes, r.segments = r.firstChange[:], r.firstSegment[:]
	if admitted {
		e.route(r, true)
		return
	}
	e.tails[row] = r
	if err := e.keys.Hold(row, r); err != nil {
		e.Fail(err)
	}
}

func (e *Keyed) newRun() (r *run) {
	if last := len(e.spare) - 1; last >= 0 {
		r, e.spare = e.spare[last], e.spare[:last]
		return r
	}
	r = new(run)
	r.Ticket, e.runs = len(e.runs), append(e.runs, r)
	return r
}

// route sends a run that occupies its key on its way. The key's newest run can grow until
// it is taken for a commit, so that the commit leaves none of the key's changes behind.
func (e *Keyed) route(r *run, newest bool) {
	r.Verdict, r.Failure = 0, nil
	r.forWorkflow = e.way.byWorkflow()
	if !r.forWorkflow && e.queueBefore(r) == noQueue {
		e.ready = append(e.ready, &r.Run)
		return
	}
	if newest {
		e.tails[r.Row] = r
	}
	e.behind = append(e.behind, r)
	wait.Nudge(e.spillDue)
}

// seal keeps a run from growing, and reports whether it was its key's newest.
func (e *Keyed) seal(r *run) bool {
	newest := e.tails[r.Row] == r
	if newest {
		delete(e.tails, r.Row)
	}
	return newest
}

func (e *Keyed) submit() {
	if len(e.ready) > 0 {
		e.client.Submit(e.ready...)
		clear(e.ready)
		e.ready = e.ready[:0]
	}
}

// settled takes runs back from the writer.
func (e *Keyed) settled(runs []*write.Run) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return
	}
	if slices.ContainsFunc(runs, func(r *write.Run) bool { return r.Sent > 0 }) {
		e.takeReceipt()
	}
	for _, settled := range runs {
		r := e.runs[settled.Ticket]
		for _, s := range r.segments[r.handed:r.Sent] {
			s.feed.receipt = e.receipt
		}
		if !e.handOver(r, r.Sent) {
			e.behind = append(e.behind, r)
			wait.Nudge(e.spillDue)
		}
	}
	e.submit()
}

// handOver records that a run's first n changes are in the sink or stored. If
// that is all of them, it releases the key, recycles the run and returns true.
func (e *Keyed) handOver(r *run, n int) bool {
	for _, s := range r.segments[r.handed:n] {
		s.pending--
		if s.pending == 0 {
			s.feed.free(s)
			s.feed.advance()
		}
	}
	r.handed, r.Sent = n, n
	if n < len(r.Changes) {
		return false
	}
	next, hasNext, err := e.keys.Release(r.Row)
	if err != nil {
		e.Fail(err)
	} else if hasNext {
		e.route(next, e.seal(next))
	}
	*r = run{Run: write.Run{Ticket: r.Ticket}}
	e.spare = append(e.spare, r)
	return true
}

// Close implements [Lane]. It does not wait for a sink that is down.
func (e *Keyed) Close() {
	const poll = 10 * time.Millisecond
	drained := func() bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		isWritten := true
		for f := range e.busy {
			isWritten = isWritten && len(f.segments) == 0
		}
		if isWritten && len(e.busy) > 0 {
			e.receipt.Force()
		}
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

func (e *Keyed) isStuck() bool {
	select {
	case <-e.spillerDone:
		return true
	default:
		return e.client.IsStuck(DrainTimeout)
	}
}
