package checkpoint

import (
	"cmp"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This many checkpoints, with a page of announcements, one of partitions to take and one
// append, stay under Spanner's 80,000 mutations. Seen lists are bounded apart.
const (
	maxCheckpoints = 500
	maxSeen        = 1 << 20
)

// A request is a commit that someone waits for. It is about a ledger, or else its whole shard.
type request struct {
	shard           *Shard
	ledger          *Ledger
	finish, release bool
	endedAt         time.Time
	take            []string
	entries         []metadata.Entry
	marks           map[*Ledger]Mark

	done chan error
}

// A batch is what one commit records.
type batch struct {
	entries map[*Ledger]*entry
	shards  map[*Shard]*metadata.ShardCheckpoint
	// requests are those that the commit fulfils.
	requests []*request
	// more is true if something that is due was left out.
	more bool

	placed                 map[*Shard]int
	announced, seen, taken int
	appends                bool
}

// An entry is a ledger's part in a batch.
type entry struct {
	metadata.Checkpoint
	// partly is true if announcements are left for another commit.
	partly bool
}

// gather takes the requests and, on a tick, the ledgers that are dirty. Every shard goes
// with any commit; with renew, the shards alone are enough for one. It returns nil for none.
func (c *Committer) gather(ticked, renew bool) *batch {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := &batch{
		entries: make(map[*Ledger]*entry),
		shards:  make(map[*Shard]*metadata.ShardCheckpoint),
		placed:  make(map[*Shard]int),
	}
	for s := range c.shards {
		b.shards[s] = &metadata.ShardCheckpoint{ShardLease: s.lease}
	}
	waiting := c.requests
	c.requests = nil
	var releases []*request
	for _, r := range waiting {
		if r.ledger == nil && r.release {
			releases = append(releases, r)
		} else {
			c.addRequest(b, r)
		}
	}
	for s := range c.shards {
		for l := range s.ledgers {
			if (ticked || s.closing) && b.entries[l] == nil && l.isDirty() {
				c.addLedger(b, l, nil)
			}
		}
	}
	for _, r := range releases { // last, since a shard must first have recorded all
		c.addRequest(b, r)
	}
	if len(b.shards) == 0 || !renew && len(b.entries)+len(b.requests)+b.taken == 0 {
		return nil
	}
	for s, checkpoint := range b.shards {
		checkpoint.ShardSummary = s.summary(b)
	}
	return b
}

// addRequest leaves a request for the next commit unless this one has room for all of it.
func (c *Committer) addRequest(b *batch, r *request) {
	shard := b.shards[r.shard]
	var whole bool
	switch {
	case shard == nil:
		r.done <- cmp.Or(r.shard.err, metadata.ErrLeaseLost)
		return
	case r.ledger != nil:
		e := c.addLedger(b, r.ledger, nil)
		whole = e != nil && !e.partly
		if whole {
			e.Finish = r.finish
			e.Release = r.release
			e.EndedAt = r.endedAt
		}
	case r.release:
		whole = !b.more
		shard.Release = whole
	case r.entries != nil:
		whole = !b.appends
		if whole {
			b.appends, shard.Append = true, r.entries
			for l, mark := range r.marks {
				c.addLedger(b, l, &mark) // one that does not fit follows within a tick
			}
		}
	default:
		n := min(len(r.take), metadata.PageSize-b.taken)
		shard.Take = append(shard.Take, r.take[:n]...)
		r.take = r.take[n:]
		b.taken += n
		whole = len(r.take) == 0
	}
	if whole {
		b.requests = append(b.requests, r)
	} else {
		c.requests, b.more = append(c.requests, r), true
	}
}

// addLedger returns nil if the batch has no room for the ledger. A mark that is not nil
// stands in for the ledger's own.
func (c *Committer) addLedger(b *batch, l *Ledger, mark *Mark) *entry {
	if b.entries[l] != nil || len(b.entries) >= maxCheckpoints ||
		b.announced >= metadata.PageSize || b.seen >= maxSeen {
		b.more = true
		return nil
	}
	e := l.entry(mark)
	for i, a := range e.Announce {
		if s := c.place(l, a, b.placed); s != nil {
			e.Announce[i].Shard = new(s.lease.Number)
			b.placed[s]++
		}
	}
	b.entries[l] = e
	b.more = b.more || e.partly
	b.announced += len(e.Announce)
	b.seen += len(e.Position.Seen)
	return e
}

// entry takes what the ledger has to record, with at most a page of its announcements.
func (l *Ledger) entry(ahead *Mark) *entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	mark := l.mark
	if ahead != nil && mark.before(*ahead) {
		mark = *ahead
	}
	n := min(len(l.announce), metadata.PageSize)
	e := &entry{partly: n < len(l.announce), Checkpoint: metadata.Checkpoint{
		PartitionID: l.id, Shard: l.shard.lease.Number, Lease: l.shard.lease.Lease, IsTask: l.isTask,
		Changes: mark.Changes, Problem: l.problem, Announce: l.announce[:n:n],
	}}
	l.announce = l.announce[n:]
	if !e.partly { // the position stays until the last page is in
		e.Position = mark.Position
		l.dirty = false
		l.announce = nil
	}
	return e
}
