package lane

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/order/frontier"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// mergeBuffer is what partitions that run ahead of the frontier may keep.
	mergeBuffer = 24 << 20
	// LargestTransaction bounds the memory of the changes of one commit time, which are
	// kept whole. Spanner commits at most 100 MiB, but a change also has its old values,
	// and the smallest takes more than a KiB on its way to the sink.
	LargestTransaction = 1 << 30
	// hugeWrite is the memory from which a write has the worker to itself: nothing is
	// read beside it, and its garbage is collected before anything is.
	hugeWrite = LargestTransaction / 4
)

// Transaction is `sequencing: transaction`. It merges all of a pipeline's
// partitions, and has the transactions that are behind the frontier written
// whole, in commit order, one write at a time.
type Transaction struct {
	line *line
	due  chan struct{}
	// draining is closed by Close, and done once nothing more is written.
	draining, done chan struct{}
	stop           context.CancelFunc

	mu    sync.Mutex
	merge *frontier.Merge
	feeds map[string]*transactionFeed
	// busy has the feeds with records that are not written.
	busy map[*transactionFeed]bool
	// next has left the merge, for the next write.
	next batch
	// unwritten is the memory of next and of the write that is out. While it is
	// huge, roomy is a channel that is closed once it no longer is, and otherwise nil.
	unwritten int
	roomy     chan struct{}
	// Every transaction before applied is in the sink. Positions are stored one
	// partition at a time, so after a restart it is this that keeps a transaction
	// from being written again in part.
	applied time.Time
	started bool
}

// A batch is the transactions of one write.
type batch struct {
	transactions         []frontier.Transaction
	changes, bytes, held int
}

// isFull leaves room for the last transaction, which would otherwise take a write of its own.
func (b *batch) isFull() bool {
	return b.changes >= write.MaxChanges*7/8 || b.bytes >= write.MaxBytes*7/8
}

// NewTransaction returns a lane that goes on from applied. notes returns the pipeline's present notes.
func NewTransaction(config Config, applied time.Time, notes func() metadata.Notes) *Transaction {
	ctx, stop := context.WithCancel(config.Leased)
	t := &Transaction{
		due:      make(chan struct{}, 1),
		draining: make(chan struct{}),
		done:     make(chan struct{}),
		stop:     stop,
		applied:  applied,
		merge:    frontier.New(mergeBuffer),
		feeds:    make(map[string]*transactionFeed),
		busy:     make(map[*transactionFeed]bool),
	}
	t.line = &line{queues: config.Queues, notes: notes, advance: t.advance, draining: t.draining}
	go func() {
		defer close(t.done)
		if err := t.keepWriting(ctx); err != nil && ctx.Err() == nil {
			config.Fail(err)
		}
	}()
	return t
}

// Start says that every unfinished partition has been opened. No feed may be used before.
func (t *Transaction) Start() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.started = true
}

// Frontier returns a time before which every transaction is in the sink, and the partition
// that the next ones wait for, if there is one.
func (t *Transaction) Frontier() (applied time.Time, laggard string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.merge.Laggard(); p != nil {
		laggard = p.ID
	}
	return t.applied, laggard
}

// Close implements [Lane].
func (t *Transaction) Close() {
	close(t.draining)
	defer time.AfterFunc(DrainTimeout, t.stop).Stop()
	<-t.done
	t.stop()
	t.line.queues.Writer.SetTrouble(metadata.Trouble{})
}

// A stretch is records of one partition up to a mark.
type stretch struct {
	last time.Time
	mark checkpoint.Mark
}

type transactionFeed struct {
	lane      *Transaction
	ledger    *checkpoint.Ledger
	partition *frontier.Partition
	resumed   chan struct{}
	// last is the time of the last record that was added and not sent.
	last time.Time

	// The lane's lock guards the rest. flushed is closed when no stretch is left.
	stretches []stretch
	flushed   chan struct{}
}

// Open implements [Lane]. A partition must be opened before the one that
// announces it goes on.
func (t *Transaction) Open(ledger *checkpoint.Ledger) Feed {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := &transactionFeed{
		lane:      t,
		ledger:    ledger,
		resumed:   make(chan struct{}, 1),
		partition: t.merge.Add(ledger.ID(), ledger.Mark().Position.Time),
	}
	t.feeds[ledger.ID()] = f
	return f
}

func (f *transactionFeed) Reserve(ctx context.Context, _ int) error {
	t := f.lane
	for {
		t.mu.Lock()
		paused, held, roomy := t.merge.Pause(f.partition), t.merge.Held(), t.roomy
		t.mu.Unlock()
		var room <-chan struct{}
		switch {
		case paused:
			room = f.resumed
		case roomy != nil:
			room = roomy
		case held > LargestTransaction:
			return &Refusal{fmt.Sprintf("the transactions of one commit time take more than %d MiB, which is the most "+
				"that `sequencing: transaction` keeps; pass them under `sequencing: auto`", LargestTransaction>>20)}
		default:
			return nil
		}
		if err := await(ctx, room); err != nil {
			return err
		}
	}
}

// A Refusal is a lane's reason not to take a partition's next record. It has no row data.
type Refusal struct{ reason string }

func (r *Refusal) Error() string { return r.reason }

func (f *transactionFeed) Add(r *stream.Record) error {
	f.lane.mu.Lock()
	defer f.lane.mu.Unlock()
	if err := f.lane.merge.Append(f.partition, r.Time, r.Transaction, r.Changes); err != nil {
		return &Refusal{err.Error()}
	}
	f.last = r.Time
	return nil
}

func (f *transactionFeed) Send(mark checkpoint.Mark) {
	t := f.lane
	t.mu.Lock()
	defer t.mu.Unlock()
	t.merge.Advance(f.partition, mark.Position.Time)
	switch last := len(f.stretches) - 1; {
	case last >= 0 && !f.last.After(f.stretches[last].last):
		f.stretches[last].mark = mark
	case f.last.IsZero():
		f.ledger.Advance(mark)
	default:
		f.stretches, t.busy[f] = append(f.stretches, stretch{f.last, mark}), true
		if f.last.Before(t.merge.Taken()) {
			wait.Nudge(t.due) // its records were taken before it was sent
		}
	}
	f.last = time.Time{}
	t.moved()
}

// Flush has nothing to wait for: the merge, not a gate, orders partitions.
func (f *transactionFeed) Flush(context.Context) error { return nil }

// End commits first, so that the partition's children are open before it leaves the merge.
func (f *transactionFeed) End(ctx context.Context) error {
	if err := f.ledger.Commit(); err != nil {
		return err
	}
	t := f.lane
	t.mu.Lock()
	t.merge.Remove(f.partition)
	delete(t.feeds, f.partition.ID)
	if len(f.stretches) > 0 {
		f.flushed = make(chan struct{})
	}
	flushed := f.flushed
	t.moved()
	t.mu.Unlock()
	return await(ctx, flushed)
}

// moved acts on a frontier that may have moved, or on room that may have come free.
func (t *Transaction) moved() {
	t.fillNext()
	for p := range t.merge.Resume() {
		if f := t.feeds[p.ID]; f != nil {
			wait.Nudge(f.resumed)
		}
	}
}

// fillNext does not wait for the write that is out. In a full merge, only the partition at the
// frontier reads, and only while there is nothing to take: each write would have one record.
func (t *Transaction) fillNext() {
	for t.started && !t.next.isFull() {
		tx, ok := t.merge.Take()
		if !ok {
			return
		}
		wait.Nudge(t.due)
		if !tx.CommitTime.Before(t.applied) {
			t.next.transactions = append(t.next.transactions, tx)
			t.next.changes += max(len(tx.Changes), 1)
			t.next.bytes += tx.Size
			t.next.held += tx.Held
			t.addUnwritten(tx.Held)
		}
	}
}

func (t *Transaction) addUnwritten(bytes int) {
	t.unwritten += bytes
	switch huge := t.unwritten >= hugeWrite; {
	case huge && t.roomy == nil:
		t.roomy = make(chan struct{})
	case !huge && t.roomy != nil:
		close(t.roomy)
		t.roomy = nil
	}
}

// release gives back the memory of a write that is done.
func (t *Transaction) release(held int) {
	if held >= hugeWrite {
		runtime.GC() // which would otherwise wait until the heap is twice what the write needed
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.addUnwritten(-held)
}

func (t *Transaction) keepWriting(ctx context.Context) error {
	for {
		taken, through := t.take()
		if err := t.line.write(ctx, taken.transactions); err != nil {
			return err
		}
		t.advance(through)
		if len(taken.transactions) > 0 {
			clear(taken.transactions)
			t.release(taken.held)
			continue
		}
		select {
		case <-t.due:
		case <-t.draining:
			return nil
		}
	}
}

// take returns the next transactions, and the time before which they leave none.
func (t *Transaction) take() (taken batch, through time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.started {
		return batch{}, time.Time{}
	}
	t.fillNext()
	taken, through = t.next, t.merge.Taken()
	t.next = batch{}
	t.moved()
	return taken, through
}

// advance records that every transaction before a time is in the sink.
func (t *Transaction) advance(through time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if through.After(t.applied) {
		t.applied = through
	}
	for f := range t.busy {
		n := 0
		for n < len(f.stretches) && f.stretches[n].last.Before(through) {
			n++
		}
		if n > 0 {
			f.ledger.Advance(f.stretches[n-1].mark)
		}
		f.stretches = f.stretches[n:]
		if len(f.stretches) > 0 {
			continue
		}
		delete(t.busy, f)
		if f.flushed != nil {
			close(f.flushed)
			f.flushed = nil
		}
	}
}
