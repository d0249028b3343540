package lane

import (
	"context"
	"sync"

	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// burstChanges is how many changes one commit tries to put in tables' queues.
const burstChanges = 5000

// Workflow is `sequencing: workflow`. It moves every change to a queue, in the
// commit that moves the position past it, and has the keys' workflows started.
// What it has not committed it has not delivered either, so stopping repeats nothing.
type Workflow struct {
	buffer *Buffer
	queues *keyqueue.Queues
	parent keyqueue.Admit
	fail   func(error)

	ctx   context.Context
	stop  context.CancelFunc
	feeds sync.WaitGroup
}

// NewWorkflow returns a lane whose keys' workflows are children of parent. fail
// is called if it cannot go on; the caller must still close it.
func NewWorkflow(buffer *Buffer, queues *keyqueue.Queues, parent keyqueue.Admit, fail func(error)) *Workflow {
	ctx, stop := context.WithCancel(context.Background())
	return &Workflow{buffer: buffer, queues: queues, parent: parent, fail: fail, ctx: ctx, stop: stop}
}

// Close implements [Lane].
func (w *Workflow) Close() {
	w.stop()
	w.feeds.Wait()
}

type workflowFeed struct {
	gatherer
	lane   *Workflow
	ledger *checkpoint.Ledger
	due    chan struct{}

	mu sync.Mutex
	// segments stay until they are committed. flushed is closed when none is left.
	segments []*segment
	flushed  chan struct{}
}

// Open implements [Lane].
func (w *Workflow) Open(ledger *checkpoint.Ledger) Feed {
	f := &workflowFeed{gatherer: w.buffer.gatherer(), lane: w, ledger: ledger, due: make(chan struct{}, 1)}
	w.feeds.Go(func() {
		var err error
		for err == nil && await(w.ctx, f.due) == nil {
			err = f.queueAll()
		}
		if err != nil && w.ctx.Err() == nil {
			w.fail(err)
		}
		<-w.ctx.Done()
		for _, s := range f.segments {
			f.free(s)
		}
	})
	return f
}

func (f *workflowFeed) Send(mark checkpoint.Mark) {
	s := f.take(mark)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.segments = append(f.segments, s)
	wait.Nudge(f.due)
}

func (f *workflowFeed) Flush(ctx context.Context) error {
	f.mu.Lock()
	if len(f.segments) > 0 && f.flushed == nil {
		f.flushed = make(chan struct{})
	}
	flushed := f.flushed
	f.mu.Unlock()
	return await(ctx, flushed)
}

func (f *workflowFeed) End(ctx context.Context) error { return f.Flush(ctx) }

func (f *workflowFeed) queueAll() error {
	for f.lane.ctx.Err() == nil {
		f.mu.Lock()
		waiting := f.segments
		n := len(waiting)
		if n == 0 && f.flushed != nil {
			close(f.flushed)
			f.flushed = nil
		}
		f.mu.Unlock()
		if n == 0 {
			return nil
		}
		n, writes := f.lane.take(waiting)
		if err := f.queue(writes, waiting[n-1].mark); err != nil {
			return err
		}
		for _, s := range waiting[:n] {
			f.free(s)
		}
		f.mu.Lock()
		f.segments = f.segments[n:]
		f.mu.Unlock()
	}
	return nil
}

// take routes as many of the leading segments as fit one commit, or else the
// first. A burst goes to its table's queue in pages, so far more of that fits.
func (w *Workflow) take(segments []*segment) (n int, writes []keyqueue.Write) {
	for _, most := range []int{burstChanges, keyqueue.MaxHoldChanges} {
		var changes []*rowcodec.Change
		for n = 0; n < len(segments) && (n == 0 || len(changes)+len(segments[n].changes) <= most); n++ {
			changes = append(changes, segments[n].changes...)
		}
		if writes = w.route(changes); keyqueue.FitOneCommit(writes) {
			break
		}
	}
	return n, writes
}

func (f *workflowFeed) queue(writes []keyqueue.Write, mark checkpoint.Mark) error {
	if len(writes) == 0 {
		f.ledger.Advance(mark)
		return nil
	}
	w := f.lane
	if err := w.queues.WaitForRoom(w.ctx); err != nil {
		return err
	}
	for entries, last := range w.queues.Commits(writes) {
		var at *checkpoint.Mark
		if last {
			at = &mark
		}
		if err := w.queues.HoldAt(w.ctx, f.ledger, at, entries, w.parent); err != nil {
			return err
		}
	}
	return nil
}

// route sends a burst in one table to the table's queue, where it costs a few
// rows and keeps no other table waiting.
func (w *Workflow) route(changes []*rowcodec.Change) []keyqueue.Write {
	keys, seen := make(map[string]int), make(map[rowcodec.RowID]bool)
	for _, change := range changes {
		if !seen[change.Row] {
			seen[change.Row] = true
			keys[change.Table]++
		}
	}
	routes := make(map[string]metadata.Route, len(keys))
	for table, n := range keys {
		if routes[table] = metadata.ToKeyBehindTable; w.queues.Waiting(table)+n > keyqueue.MostWaiting {
			routes[table] = metadata.ToTable
		}
	}
	writes := make([]keyqueue.Write, len(changes))
	for i, change := range changes {
		writes[i] = keyqueue.Write{Change: change, Route: routes[change.Table]}
	}
	return writes
}
