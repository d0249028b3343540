// Package checkpoint records how far a worker's shards have handed their partitions over.
//
// It owns the shards' leases on this worker, and makes all their commits, one at a time.
// Package read opens shards and ledgers, and lanes advance the ledgers.
//
// A ledger's mark covers only what is in the sink or in a queue, so any commit of it is
// safe. A lease ends on this worker's clock before another may take it.
package checkpoint

import (
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// A Mark is how far a partition has come.
type Mark struct {
	Position position.Position
	Changes  int64
}

func (m Mark) before(other Mark) bool {
	return m.Position.Before(other.Position) || m.Changes < other.Changes
}

// A Ledger is the progress of one partition, or of one task of a snapshot, under its shard's lease.
type Ledger struct {
	shard  *Shard
	id     string
	isTask bool

	mu       sync.Mutex
	mark     Mark
	problem  metadata.Problem
	waitsFor string
	announce []metadata.Announcement
	// dirty is true if the partition's own row needs a write. A mark that has only moved
	// on in time needs none, as the shard's row stands for it. While the ledger is dirty,
	// the shard's row may claim no more than clean, the last mark that needed none.
	dirty bool
	clean Mark
}

// ID returns the partition's ID.
func (l *Ledger) ID() string { return l.id }

// Mark returns how far the partition has been handed over.
func (l *Ledger) Mark() Mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.mark
}

// Advance moves the mark. An earlier one changes nothing.
func (l *Ledger) Advance(mark Mark) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.mark.before(mark) || mark.before(l.mark) {
		return
	}
	if mark.Changes != l.mark.Changes || len(mark.Position.MovedTo) > 0 {
		l.touch()
	}
	l.mark = mark
}

// Announce adds partitions to the next commit. Called before the mark passes
// their record, it has them inserted before the position does.
func (l *Ledger) Announce(partitions ...metadata.Announcement) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.announce = append(l.announce, partitions...)
	l.touch()
}

// SetProblem records why the partition makes no progress; the zero Problem clears it.
func (l *Ledger) SetProblem(problem metadata.Problem) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.problem != problem {
		l.problem = problem
		l.touch()
	}
}

// SetWait says what the partition waits for at a gate, which status shows if the
// pipeline comes to stand still behind it. It is "" once the gate is passed.
func (l *Ledger) SetWait(what string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waitsFor = what
}

func (l *Ledger) touch() {
	if !l.dirty {
		l.clean, l.dirty = l.mark, true
	}
}

func (l *Ledger) isDirty() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.dirty
}

// Commit stores the mark and the announcements.
func (l *Ledger) Commit() error { return l.shard.submit(&request{ledger: l}) }

// Finish is Commit for a task that is done, or a partition that has ended at a time of the stream.
func (l *Ledger) Finish(endedAt time.Time) error {
	return l.shard.submit(&request{ledger: l, finish: true, endedAt: endedAt})
}

// Release is Commit for a task that has failed, and is to begin again later.
func (l *Ledger) Release() error { return l.shard.submit(&request{ledger: l, release: true}) }
