// Package frontier merges a stream's partitions into whole transactions in
// commit order. It does no I/O and takes no locks.
//
// Each partition is in commit order. The frontier is the least time that any
// partition may still have a record at, so all that is before it is complete.
package frontier

import (
	"container/heap"
	"fmt"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// remembered is how far the frontier must pass a removed partition before its ID
// is forgotten. Each parent of a merge announces the child, and the last may do
// so after the child has ended, but not from later than the child's start.
const remembered = time.Minute

// A Merge keeps the records that cannot be released yet.
type Merge struct {
	limit    int
	bytes    int
	held     int
	frontier time.Time
	// latest is the time of the latest record.
	latest time.Time

	known   map[string]bool
	removed []*Partition
	// live and paused are ordered by reached, and filled by its first record's time.
	live, paused, filled queue

	// ready is the transactions of one commit time that are not taken yet.
	ready []Transaction
	tied  []record
}

// A Partition is one partition's place in a [Merge].
type Partition struct {
	ID string

	reached time.Time
	records []record
	bytes   int

	live, paused, filled entry
}

// New returns a merge that tries to keep no more than limit bytes. See [Merge.Pause].
func New(limit int) *Merge { return &Merge{limit: limit, known: make(map[string]bool)} }

// Add counts a partition from the moment that it is announced, whether or not it
// is being read. It returns nil for one that was added before.
//
// Add a partition before its announcer advances or is removed, and all the first
// ones before asking the merge anything: the frontier never goes back.
func (m *Merge) Add(id string, start time.Time) *Partition {
	if m.known[id] {
		return nil
	}
	m.known[id] = true
	p := &Partition{ID: id, reached: start}
	m.live.add(&p.live, p, start)
	return p
}

// Advance says that all the partition's records before t have been appended.
// After a heartbeat, that is a nanosecond past the heartbeat's time.
func (m *Merge) Advance(p *Partition, t time.Time) {
	if !t.After(p.reached) {
		return
	}
	p.reached = t
	m.live.move(&p.live, t)
	m.paused.move(&p.paused, t)
}

// Append adds a data record, and advances the partition to its time. It must be
// given each record once, even one of which filters have left no changes. The
// merge keeps changes, and sets Transaction.Last in them.
func (m *Merge) Append(p *Partition, at time.Time, origin tideline.Transaction, changes []rowcodec.Change) error {
	if at.Before(p.reached) || at.Before(m.frontier) {
		return fmt.Errorf("a record at %s came after that time was closed, against Spanner's order",
			at.Format(time.RFC3339Nano))
	}
	m.Advance(p, at)
	if at.After(m.latest) {
		m.latest = at
	}
	r := record{from: p, at: at, origin: origin, changes: changes, held: recordBytes}
	for i := range changes {
		r.size += changes[i].Size()
		r.held += heldBytes(&changes[i])
	}
	if len(p.records) == 0 {
		m.filled.add(&p.filled, p, at)
	}
	p.records = append(p.records, r)
	p.bytes += r.size + recordBytes
	m.bytes += r.size + recordBytes
	m.held += r.held
	return nil
}

// Remove says that the partition has no more records. Those that it had stay.
func (m *Merge) Remove(p *Partition) {
	m.live.remove(&p.live)
	m.paused.remove(&p.paused)
	m.removed = append(m.removed, p)
	for len(m.removed) > 0 && m.frontier.Sub(m.removed[0].reached) > remembered {
		delete(m.known, m.removed[0].ID)
		m.removed[0], m.removed = nil, m.removed[1:]
	}
}

// Partitions returns how many partitions are added and not removed.
func (m *Merge) Partitions() int { return len(m.live) }

// Bytes returns the size of what is appended and not taken.
func (m *Merge) Bytes() int { return m.bytes }

// Held is [Transaction.Held] for all that is appended and not taken.
func (m *Merge) Held() int { return m.held }

// Frontier returns the time before which every record has been appended. Once no
// partition is left, it is past every record.
func (m *Merge) Frontier() time.Time {
	var least time.Time
	if len(m.live) > 0 {
		least = m.live[0].at
	} else if !m.latest.IsZero() {
		least = m.latest.Add(time.Nanosecond)
	}
	if least.After(m.frontier) {
		m.frontier = least
	}
	return m.frontier
}

// Laggard returns a partition that stands at the frontier, or nil if none is left.
func (m *Merge) Laggard() *Partition {
	if len(m.live) == 0 {
		return nil
	}
	return m.live[0].partition
}

// IsLaggard reports whether the frontier cannot move until the partition does.
func (m *Merge) IsLaggard(p *Partition) bool { return !p.reached.After(m.Frontier()) }

// Taken returns the time before which every transaction has been taken. Once
// those are written, it is where reading may resume.
func (m *Merge) Taken() time.Time {
	switch {
	case len(m.ready) > 0:
		return m.ready[0].CommitTime
	case m.Ready():
		return m.filled[0].at
	default:
		return m.Frontier()
	}
}

// Ready reports whether [Merge.Take] has a transaction.
func (m *Merge) Ready() bool {
	return len(m.ready) > 0 || len(m.filled) > 0 && m.filled[0].at.Before(m.Frontier())
}

// Take returns the next transaction before the frontier, if there is one.
func (m *Merge) Take() (Transaction, bool) {
	if !m.Ready() {
		return Transaction{}, false
	}
	if len(m.ready) == 0 {
		m.tied = m.gather(m.tied[:0], m.filled[0].at)
		m.ready = assemble(m.ready, m.tied)
		clear(m.tied)
	}
	next := m.ready[0]
	m.ready[0] = (Transaction{})
	if len(m.ready) == 1 {
		m.ready = m.ready[:0] // most times have one transaction, which then costs no allocation
	} else {
		m.ready = m.ready[1:]
	}
	m.bytes -= next.Size + next.found.records*recordBytes
	m.held -= next.Held
	return next, true
}

// gather moves every record at the time to tied, partition by partition.
func (m *Merge) gather(tied []record, at time.Time) []record {
	for len(m.filled) > 0 && m.filled[0].at.Equal(at) {
		p := m.filled[0].partition
		for len(p.records) > 0 && p.records[0].at.Equal(at) {
			tied = append(tied, p.records[0])
			p.bytes -= p.records[0].size + recordBytes
			p.records[0], p.records = record{}, p.records[1:]
		}
		if len(p.records) > 0 {
			m.filled.move(&p.filled, p.records[0].at)
		} else {
			p.records = nil // an idle partition keeps no memory
			m.filled.remove(&p.filled)
		}
	}
	return tied
}

// An entry is a partition's place in one queue. Its partition is nil while it is in none.
type entry struct {
	partition *Partition
	at        time.Time
	index     int
}

// A queue is a heap of partitions, with the least time first.
type queue []*entry

func (q *queue) add(e *entry, p *Partition, at time.Time) {
	e.partition, e.at = p, at
	heap.Push(q, e)
}

func (q *queue) move(e *entry, at time.Time) {
	if e.partition != nil {
		e.at = at
		heap.Fix(q, e.index)
	}
}

func (q *queue) remove(e *entry) {
	if e.partition != nil {
		heap.Remove(q, e.index)
		e.partition = nil
	}
}

func (q *queue) Len() int           { return len(*q) }
func (q *queue) Less(i, j int) bool { return (*q)[i].at.Before((*q)[j].at) }

func (q *queue) Swap(i, j int) {
	h := *q
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (q *queue) Push(x any) {
	e := x.(*entry)
	e.index = len(*q)
	*q = append(*q, e)
}

func (q *queue) Pop() any {
	last := len(*q) - 1
	e := (*q)[last]
	(*q)[last], *q = nil, (*q)[:last]
	return e
}
