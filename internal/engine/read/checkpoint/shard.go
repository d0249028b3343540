package checkpoint

import (
	"cmp"
	"database/sql"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// An Owner is the attempt that has a shard. Its functions are called between commits,
// and must not wait for one.
type Owner struct {
	// Lost says that the shard can record nothing more.
	Lost func(error)
	// Gained hands over the partitions that one commit gave the shard.
	Gained func([]Partition)
	// Frontier is nil except under `sequencing: transaction`. It returns a time before which
	// every transaction is in the sink, and the partition that the next ones wait for.
	Frontier func() (applied time.Time, laggard string)
}

// A Partition is a shard's partition with its ledger.
type Partition struct {
	metadata.Partition
	Ledger *Ledger
}

// A Shard is the ledgers under one shard's lease. The committer's lock guards it.
type Shard struct {
	committer *Committer
	lease     metadata.ShardLease
	owner     Owner
	ledgers   map[*Ledger]bool
	// closing keeps the shard from gaining partitions.
	closing bool
	err     error
}

func (s *Shard) open(partitions []metadata.Partition) []Partition {
	opened := make([]Partition, len(partitions))
	for i, p := range partitions {
		l := &Ledger{
			shard:   s,
			id:      p.ID,
			isTask:  p.SnapshotTable != "",
			mark:    Mark{p.Position(), p.Changes},
			problem: p.Problem,
		}
		s.ledgers[l] = true
		s.committer.Board.Opened(p.ID, p.Position())
		opened[i] = Partition{p, l}
	}
	return opened
}

// OpenTask returns the ledger of a snapshot's task, from its beginning. The caller
// must finish or release it.
func (s *Shard) OpenTask(task metadata.Partition) *Ledger {
	s.committer.mu.Lock()
	defer s.committer.mu.Unlock()
	task.Changes, task.Problem = 0, metadata.Problem{}
	l := s.open([]metadata.Partition{task})[0].Ledger
	l.touch() // so that its row shows it running
	return l
}

func (s *Shard) drop(l *Ledger) {
	delete(s.ledgers, l)
	s.committer.Board.Closed(l.id)
}

// Take makes partitions the shard's, as far as they are still unassigned.
func (s *Shard) Take(ids []string) error { return s.submit(&request{take: ids}) }

// Append adds entries to queues and, in the same commit, moves ledgers to the marks
// that are true once those are stored.
func (s *Shard) Append(entries []metadata.Entry, marks map[*Ledger]Mark) error {
	return s.submit(&request{entries: entries, marks: marks})
}

// StopGaining has new partitions go elsewhere. It must come before Close.
func (s *Shard) StopGaining() {
	s.committer.mu.Lock()
	defer s.committer.mu.Unlock()
	s.closing = true
}

// Close records the shard once more, and gives up its lease. It returns how many
// partitions the shard is left with.
func (s *Shard) Close() (left int, err error) {
	err = s.submit(&request{release: true})
	s.committer.mu.Lock()
	defer s.committer.mu.Unlock()
	return len(s.ledgers), err
}

// summary describes the shard as it will be after the batch's commit.
func (s *Shard) summary(b *batch) (summary metadata.ShardSummary) {
	for l := range s.ledgers {
		if e := b.entries[l]; !l.isTask && (e == nil || !e.Finish) {
			l.addTo(&summary, e)
		}
	}
	if s.owner.Frontier != nil {
		// After the marks, so that applied is no earlier than any change that they cover.
		applied, laggard := s.owner.Frontier()
		summary.Applied = sql.NullTime{Time: applied, Valid: !applied.IsZero()}
		// The one at the floor may be only waiting for that one.
		summary.Laggard = cmp.Or(laggard, summary.Laggard)
	}
	return summary
}

// addTo is given the ledger's entry in the same commit, if it has one.
func (l *Ledger) addTo(summary *metadata.ShardSummary, e *entry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	mark := l.mark
	if e != nil && !e.partly {
		mark = Mark{e.Position, e.Changes}
	} else if l.dirty {
		mark = l.clean
	}
	isLaggard := summary.Add(l.id, mark.Position.Time, mark.Changes)
	if isLaggard {
		summary.LaggardWaitsFor = l.waitsFor
	}
	if l.waitsFor != "" {
		summary.Gated++
	}
	if l.problem.Hint == "" {
		return
	}
	summary.Troubled++
	if summary.TroubledPartition == "" || l.id < summary.TroubledPartition {
		summary.TroubledPartition, summary.Problem = l.id, l.problem
	}
}

// place returns the shard on this worker that is to have a new partition, or nil to leave
// it unassigned. A child stays on its parent's worker, where it starts at once, unless that
// has far more than its share. The first partitions go by their IDs, which spreads them.
func (c *Committer) place(parent *Ledger, a metadata.Announcement, placed map[*Shard]int) *Shard {
	if parent.isTask || c.ByDetector() {
		return nil
	}
	var lightest, byID *Shard
	load := func(s *Shard) int { return len(s.ledgers) + placed[s] }
	here, number := 0, c.Pipeline.ShardOf(metadata.PartitionID(a.Token))
	for s := range c.shards {
		// A merge has one shard, which must have every partition even while it closes.
		if s.closing && s.owner.Frontier == nil || s.lease.Number == metadata.DrainerShard {
			continue
		}
		here += load(s)
		if lightest == nil || load(s) < load(lightest) {
			lightest = s
		}
		if s.lease.Number == number {
			byID = s
		}
	}
	const slack = 4
	share := (here + c.elsewhere) / c.Pipeline.ShardCount()
	if lightest == nil || parent.id == metadata.RootID || load(lightest) > 2*share+slack {
		return byID
	}
	return lightest
}
