// Package checkpoint records how far partitions have been handed over. A
// worker's partitions and shards share its commits.
package checkpoint

import (
	"context"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/position"
)

// A Mark is how far a partition has come.
type Mark struct {
	Position position.Position
	Changes  int64
}

// A Ledger is one partition's progress under one lease. Its mark covers only
// what has been handed over, so any commit of it is safe.
type Ledger struct {
	committer *Committer
	id        string
	// A ledger has a lease of its own, or else a shard.
	lease int64
	shard *Shard
	lost  func(error)

	mu       sync.Mutex
	mark     Mark
	problem  metadata.Problem
	waitsFor string
	announce []metadata.Announcement
	// dirty is true if more than the time has moved since the last commit. While
	// it is, stored is as far as the rows bear the partition out.
	dirty  bool
	stored Mark
	// writtenAt belongs to the committer.
	writtenAt time.Time
}

// A Receipt is what a commit has found.
type Receipt struct {
	// Existing lists the announced partitions that another reader had announced
	// first, and Loose those that no shard has taken.
	Existing, Loose []string
	// First is true unless the same commit finished another partition before.
	First bool
}

// ID returns the partition's ID.
func (l *Ledger) ID() string { return l.id }

// Mark returns how far the partition has been handed over.
func (l *Ledger) Mark() Mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.mark
}

// Advance moves the mark.
func (l *Ledger) Advance(mark Mark) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.dirty {
		l.stored = l.mark
		l.dirty = mark.Changes != l.mark.Changes || len(mark.Position.MovedTo) > 0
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
		l.stored, l.dirty = l.mark, true
	}
}

func (l *Ledger) checkpoint(mark Mark) metadata.Checkpoint {
	c := metadata.Checkpoint{PartitionID: l.id, Lease: l.lease, Position: mark.Position, Changes: mark.Changes, Problem: l.problem}
	if l.shard != nil {
		c.Shard = &l.shard.lease
	}
	return c
}

// Commit stores the mark and the announcements.
func (l *Ledger) Commit() (Receipt, error) { return l.committer.request(&request{ledger: l}) }

// Release is Commit for a ledger with a lease of its own, which it gives up.
func (l *Ledger) Release() error {
	_, err := l.committer.request(&request{ledger: l, release: true})
	return err
}

// Finish is Commit for a partition that has ended at a time in the stream, or for
// a task of a snapshot if that is zero.
func (l *Ledger) Finish(endedAt time.Time) (Receipt, error) {
	return l.committer.request(&request{ledger: l, finish: true, endedAt: endedAt})
}

// Enqueue appends to queues and, in the same commit, moves the position to mark,
// if that is not nil. It is for a ledger with a lease of its own.
func (l *Ledger) Enqueue(ctx context.Context, entries []metadata.Entry, mark *Mark) (metadata.Touched, error) {
	l.mu.Lock()
	announcing := len(l.announce) > 0
	l.mu.Unlock()
	if announcing {
		if _, err := l.Commit(); err != nil {
			return metadata.Touched{}, err
		}
	}
	l.mu.Lock()
	c := l.checkpoint(l.mark)
	if mark != nil {
		c = l.checkpoint(*mark)
	}
	l.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), CommitTimeout)
	defer cancel()
	touched, err := l.committer.store.Enqueue(ctx, l.committer.pipeline, c, entries)
	if err == nil && mark != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.mark = *mark
	}
	return touched, err
}
