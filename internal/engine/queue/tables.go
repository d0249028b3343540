package queue

import (
	"context"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file drains a table's queue, a page at a time.

const (
	// How much of a table's queue is written before that is recorded. While the
	// table is held it is less, since each held table keeps that much in memory.
	pageChanges   = 10_000
	pageBytes     = 4 << 20
	heldPageBytes = 128 << 10

	// tablePoll is how often a table's job looks at what it waits for.
	tablePoll = 100 * time.Millisecond
)

// A page is the head of a table's queue.
type page struct {
	queue metadata.Key
	items []metadata.Item
	// runs has the changes by key, and letters those of a table that is now excluded.
	runs    []*write.Run
	letters []metadata.Letter
}

// drainTable writes a table's queue to the sink. Under `sequencing: workflow`, where every
// key is its workflow's, it splits the queue by key instead, as admission has room.
func (d *drainer) drainTable(table string) error {
	split := d.Pipeline.HasWorkflow(metadata.KeyStatus{})
	for bytes := heldPageBytes; d.ctx.Err() == nil; bytes = min(4*bytes, pageBytes) {
		changes := int64(pageChanges)
		if split || !d.selection.Table(table) { // more would not fit a commit
			changes = 1
		}
		if split && (d.Waiting(table) >= MostWaiting/2 || d.hasRefusedKey(table)) {
			_ = wait.Sleep(d.ctx, tablePoll) // the loop sees a stop
			continue
		}
		p, err := d.readPage(table, changes, bytes)
		if err == nil && p != nil && !split {
			err = d.writePage(p)
		}
		if err != nil || p == nil {
			return err
		}
		if err := d.removePage(p); err != nil {
			return err
		}
	}
	return nil
}

// readPage returns n changes, or a few more, or as many as fill maxBytes. It returns nil
// if the table has no queue.
func (d *drainer) readPage(table string, n int64, maxBytes int) (*page, error) {
	queues, err := d.Store.KeysOf(d.ctx, d.Pipeline.Term, []string{d.Pipeline.TableHash(table)})
	if err != nil || len(queues) == 0 {
		return nil, err
	}
	p := &page{queue: queues[0]}
	items, err := d.Store.Peek(d.ctx, d.Pipeline.Pipeline, maxBytes, metadata.Peek{Key: p.queue.KeyStatus, N: n})
	p.items = items[p.queue.Hash]
	runs := make(map[rowcodec.RowID]*write.Run)
	for _, item := range p.items {
		for _, one := range item.Split() {
			change, err := decode(one)
			switch {
			case err != nil:
				return nil, err
			case !d.selection.Table(table):
				p.letters = append(p.letters, metadata.Letter{Item: one, Reason: metadata.Skipped, Cause: excluded})
			case change == nil:
			case runs[change.Row] == nil:
				runs[change.Row] = &write.Run{
					Row:     change.Row,
					Origin:  write.FromTableQueue,
					Changes: []*rowcodec.Change{change},
				}
				p.runs = append(p.runs, runs[change.Row])
			default:
				runs[change.Row].Changes = append(runs[change.Row].Changes, change)
			}
		}
	}
	return p, err
}

// writePage writes the runs whose keys have no queue. While the table is held they wait in
// the writer, which probes with them, and the queue's row is kept in step with what that finds.
func (d *drainer) writePage(p *page) error {
	// Whoever appended the page may have queued earlier changes of its keys.
	if _, err := d.Recount(d.ctx); err != nil {
		return err
	}
	runs := slices.DeleteFunc(slices.Clone(p.runs), func(r *write.Run) bool {
		_, queued := d.Behind(r.Changes[0])
		return queued
	})
	table := p.queue.Table
	if p.queue.ErrorClass == metadata.TableRefused {
		d.Writer.HoldTable(table, metadata.Problem{Hint: p.queue.Hint, Error: p.queue.Error})
	}
	writing, cancel := context.WithCancel(d.finishing)
	defer cancel()
	written := make(chan error, 1)
	go func() { written <- d.Writer.Write(writing, runs...) }()

	for marked := d.Writer.HeldTable(table); ; {
		select {
		case err := <-written:
			return err
		case <-time.After(tablePoll):
		}
		held := d.Writer.HeldTable(table)
		if held != nil && d.ctx.Err() != nil {
			return context.Cause(d.ctx)
		}
		if held == marked && (held == nil || p.queue.Failures > 0) {
			continue
		}
		settlement := metadata.Settlement{Key: p.queue.KeyStatus}
		if held != nil {
			p.queue.Failures++
			settlement.Failure = FailureOf(write.TableRefused, held, int(p.queue.Failures))
		}
		if _, err := d.settle(d.finishing, settlement); err != nil {
			return err
		}
		marked = held
	}
}

// removePage takes a page out of its queue. What the sink does not have moves to its keys' queues.
func (d *drainer) removePage(p *page) error {
	var moves []Write
	for _, r := range p.runs {
		var failure *metadata.Failure
		if r.Failure != nil && r.Verdict != write.ChangeRefused { // which its key's queue makes a dead letter
			failure = new(FailureOf(r.Verdict, r.Failure, r.Failures))
		}
		for _, change := range r.Changes[r.Sent:] {
			moves = append(moves, Write{Change: change, Failure: failure})
		}
	}
	removal := metadata.Settlement{Key: p.queue.KeyStatus, Done: p.items, Letters: p.letters}
	for entries, last := range d.Commits(moves) {
		if last {
			removal.Moved = entries
		} else if _, err := d.settle(d.finishing,
			metadata.Settlement{Key: p.queue.KeyStatus, Moved: entries}); err != nil {
			return err
		}
	}
	_, err := d.settle(d.finishing, removal)
	return err
}
