package checkpoint

import (
	"cmp"
	"database/sql"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
)

// A Holder is the attempt that has a shard. Its methods are called between
// commits, and must not wait for one.
type Holder interface {
	// Gained hands over the partitions that one commit gave the shard.
	Gained([]Partition)
	// Lost says that the shard can record nothing more.
	Lost(error)
	// Applied returns a time before which every transaction is in the sink, or
	// zero in the other settings.
	Applied() time.Time
	// Awaited returns the partition that all transactions wait for, or "" in the other settings.
	Awaited() string
}

// A Partition is a shard's partition with its ledger.
type Partition struct {
	metadata.Partition
	Ledger *Ledger
}

// A Shard is the ledgers of one shard's partitions, under the shard's lease. The
// committer's lock guards it.
type Shard struct {
	committer *Committer
	lease     metadata.ShardLease
	holder    Holder
	ledgers   map[*Ledger]bool
	// closing keeps the shard from gaining partitions.
	closing bool
	err     error
}

// OpenShard starts to record a shard that has just been leased with its partitions.
func (c *Committer) OpenShard(lease metadata.ShardLease, partitions []metadata.Partition, holder Holder) *Shard {
	s := &Shard{committer: c, lease: lease, holder: holder, ledgers: make(map[*Ledger]bool)}
	c.mu.Lock()
	gained := s.open(partitions)
	c.shards[s] = true
	c.mu.Unlock()
	holder.Gained(gained)
	return s
}

func (s *Shard) open(partitions []metadata.Partition) []Partition {
	opened := make([]Partition, len(partitions))
	for i, p := range partitions {
		l := s.committer.newLedger(p)
		l.shard, l.problem, s.ledgers[l] = s, p.Problem, true
		opened[i] = Partition{p, l}
	}
	return opened
}

// Take makes loose partitions the shard's, as far as they are still loose.
func (s *Shard) Take(ids []string) error {
	_, err := s.committer.request(&request{shard: s, take: ids})
	return err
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
	_, err = s.committer.request(&request{shard: s, release: true})
	s.committer.mu.Lock()
	defer s.committer.mu.Unlock()
	return len(s.ledgers), err
}

// summary describes the shard as the rows will bear it out after a commit.
func (s *Shard) summary(finishing map[*Ledger]bool) (summary metadata.ShardSummary) {
	for l := range s.ledgers {
		if finishing[l] {
			continue
		}
		l.mu.Lock()
		mark := l.mark
		if l.dirty {
			mark = l.stored
		}
		if summary.Add(l.id, mark.Position.Time, mark.Changes) {
			summary.LaggardWaitsFor = l.waitsFor
		}
		if l.waitsFor != "" {
			summary.Gated++
		}
		if l.problem.Hint != "" {
			if summary.Troubled++; summary.TroubledPartition == "" || l.id < summary.TroubledPartition {
				summary.TroubledPartition, summary.Problem = l.id, l.problem
			}
		}
		l.mu.Unlock()
	}
	// In a merge, the one at the floor may be only waiting for that one.
	summary.Laggard = cmp.Or(s.holder.Awaited(), summary.Laggard)
	// After the marks, so that it is no earlier than any change that they cover.
	applied := s.holder.Applied()
	summary.Applied = sql.NullTime{Time: applied, Valid: !applied.IsZero()}
	return summary
}

// place returns the shard on this worker that is to have a new partition, or nil
// to leave it loose. A child stays on its parent's worker, where it starts at
// once, unless that has far more than its share. The first partitions go by
// their IDs, which spreads them over all shards.
func (c *Committer) place(parent *Ledger, a metadata.Announcement, placed map[*Shard]int) *Shard {
	if a.SnapshotTable != "" || !c.pipeline.IsSharded() {
		return nil
	}
	var lightest, byID *Shard
	load := func(s *Shard) int { return len(s.ledgers) + placed[s] }
	here, number := 0, c.pipeline.ShardOf(metadata.PartitionID(a.Token))
	for s := range c.shards {
		if s.closing && !c.pipeline.IsTransactional() || s.lease.Number == metadata.DrainerShard {
			continue
		}
		if here += load(s); lightest == nil || load(s) < load(lightest) {
			lightest = s
		}
		if s.lease.Number == number {
			byID = s
		}
	}
	// A merge has one shard, which must have every partition even while it closes.
	const slack = 4
	if lightest == nil || parent.id == metadata.RootID || load(lightest) > 2*(here+c.elsewhere)/c.pipeline.ShardCount()+slack {
		return byID
	}
	return lightest
}
