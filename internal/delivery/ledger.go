package delivery

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// checkpointInterval is how much a busy partition repeats after a crash.
	checkpointInterval = time.Second
	// tickSpread is how long the first partition to tick waits for the others.
	tickSpread = 10 * time.Millisecond
)

// A Ledger records one lease's progress. Its mark covers only what has been
// handed over, so any commit of it is safe.
type Ledger struct {
	hub         *Hub
	partitionID string
	lease       int64

	// turn keeps commits in the order of their marks.
	turn sync.Mutex

	mu                         sync.Mutex
	mark                       Mark
	streamProblem, sinkProblem metadata.Problem
	announce                   []metadata.Announcement
	known                      []string
	follows                    bool
	// urgent is true if more than the time has moved since the last commit.
	urgent bool
}

// NewLedger returns the ledger of a lease that begins at the mark.
func (h *Hub) NewLedger(partitionID string, lease int64, mark Mark) *Ledger {
	return &Ledger{hub: h, partitionID: partitionID, lease: lease, mark: mark}
}

// Mark returns how far the partition has been handed over.
func (l *Ledger) Mark() Mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.mark
}

func (l *Ledger) advance(mark Mark) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.urgent = l.urgent || mark.Changes != l.mark.Changes
	l.mark = mark
}

// Announce adds partitions to the next commit. Called before the segments that
// follow their record, it has them inserted before the position passes it.
func (l *Ledger) Announce(partitions ...metadata.Announcement) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.announce = append(l.announce, partitions...)
}

// Known returns the announced partitions that another reader had announced first.
func (l *Ledger) Known() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.known
}

// Follows reports whether the last commit finished another partition first.
func (l *Ledger) Follows() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.follows
}

// SetProblem records why the stream makes no progress; the zero Problem clears it.
func (l *Ledger) SetProblem(problem metadata.Problem) { l.setProblem(&l.streamProblem, problem) }

func (l *Ledger) setProblem(which *metadata.Problem, problem metadata.Problem) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.urgent = l.urgent || which.Hint != problem.Hint
	*which = problem
}

func (l *Ledger) checkpoint(mark Mark) metadata.Checkpoint {
	return metadata.Checkpoint{
		PartitionID: l.partitionID, Lease: l.lease, Position: mark.Position, Changes: mark.Changes,
		Problem: cmp.Or(l.sinkProblem, l.streamProblem),
	}
}

// An Ending is what a commit does to the lease.
type Ending int

// The endings.
const (
	KeepLease Ending = iota
	ReleaseLease
	FinishPartition
)

// Commit stores the mark and the announcements.
func (l *Ledger) Commit(ending Ending) error { return l.commitInTurn(ending, 0) }

// FinishInCompany finishes the partition, in a rush together with others.
func (l *Ledger) FinishInCompany() error {
	delay := l.hub.rush.delay(time.Now())
	time.Sleep(delay)
	return l.commitInTurn(FinishPartition, min(delay, tickSpread))
}

func (l *Ledger) commitInTurn(ending Ending, company time.Duration) error {
	l.turn.Lock()
	defer l.turn.Unlock()
	return l.commit(ending, company)
}

func (l *Ledger) commit(ending Ending, company time.Duration) error {
	for {
		l.mu.Lock()
		c := l.checkpoint(l.mark)
		c.Announce = l.announce[:min(len(l.announce), metadata.PageSize)]
		last := len(c.Announce) == len(l.announce)
		l.urgent = false
		l.mu.Unlock()
		if last {
			c.Release, c.Finish = ending == ReleaseLease, ending == FinishPartition
		} else {
			c.Position.Time = time.Time{} // leaves the stored position until the last page is in
		}
		receipt := l.hub.committer.commit(c, company)
		if receipt.Err != nil {
			return receipt.Err
		}
		l.mu.Lock()
		l.announce, l.known = l.announce[len(c.Announce):], append(l.known, receipt.Known...)
		l.follows = receipt.follows
		l.mu.Unlock()
		if last {
			return nil
		}
	}
}

// enqueue appends to queues and, in the same commit, moves the position to
// mark, if that is not nil. It returns the keys that had no queue.
func (l *Ledger) enqueue(ctx context.Context, entries []metadata.Entry, mark *Mark) (created []string, err error) {
	l.turn.Lock()
	defer l.turn.Unlock()
	l.mu.Lock()
	c, announcing := l.checkpoint(*cmp.Or(mark, &l.mark)), len(l.announce) > 0
	l.mu.Unlock()
	if announcing {
		if err := l.commit(KeepLease, 0); err != nil {
			return nil, err
		}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commitTimeout)
	defer cancel()
	if created, err = l.hub.store.Enqueue(ctx, l.hub.pipeline, c, entries); err != nil {
		return nil, err
	}
	var bytes int64
	for _, entry := range entries {
		for _, item := range entry.Items {
			bytes += int64(len(item.Data))
		}
	}
	l.hub.pressure.add(0, bytes)
	if mark != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.mark = *mark
	}
	return created, nil
}

// Keep commits until ctx ends or a commit fails: each second while changes
// flow, and otherwise once a heartbeat interval. It ticks by the wall clock,
// so that all of a worker's partitions commit together.
func (l *Ledger) Keep(ctx context.Context) error {
	idle := time.Duration(l.hub.pipeline.Settings.Source.HeartbeatInterval)
	last := time.Now()
	for {
		tick := time.Now().Truncate(checkpointInterval).Add(checkpointInterval)
		if wait.Sleep(ctx, time.Until(tick)) != nil {
			return nil //nolint:nilerr // being stopped is no failure
		}
		l.mu.Lock()
		due := l.urgent || tick.Truncate(idle).After(last)
		l.mu.Unlock()
		if due {
			if err := l.commitInTurn(KeepLease, tickSpread); err != nil {
				return err
			}
			last = tick
		}
		// A reader that is paused does not ask, and a lane waiting for room to
		// hold a key would never learn of any. A failure shows in a commit.
		_ = l.hub.pressure.refresh(ctx)
	}
}
