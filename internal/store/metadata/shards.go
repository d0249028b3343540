package metadata

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"hash/crc32"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// A partition's Shard column is the number of the shard that has it, NULL while
// it is unassigned, and this once it is finished and counted in the pipeline's totals.
const retired = -1

// DrainerShard is the number of the row that has the drainer's lease.
const DrainerShard = protocol.DrainerShard

// IsTransactional reports whether the pipeline delivers whole transactions.
func (d Definition) IsTransactional() bool {
	return d.Settings.Sequencing == tideline.SequencingTransaction
}

// ShardCount is how many shards the pipeline may have. Commit order needs all
// partitions in one.
func (d Definition) ShardCount() int {
	if d.IsTransactional() {
		return 1
	}
	return cmp.Or(d.Settings.Shards, protocol.DefaultShards)
}

// ShardOf returns the shard that is to take an unassigned partition.
func (d Definition) ShardOf(id string) int64 {
	return int64(crc32.ChecksumIEEE([]byte(id)) % uint32(d.ShardCount()))
}

// layout tells apart the settings under which shards cannot keep their partitions.
func (d Definition) layout() int64 {
	if d.IsTransactional() {
		return -1
	}
	return int64(d.ShardCount())
}

// A ShardLease is one attempt's right to record a shard, and so all its partitions.
type ShardLease struct {
	Number int64 `column:"Shard"`
	// Lease is zero while no attempt has the shard. Each commit gives it a new value,
	// so one that was given up on cannot land after a later one.
	Lease int64
}

// A ShardSummary stands for a shard's unfinished partitions, so that a quiet
// one costs neither a write nor a read.
type ShardSummary struct {
	// Floor is a time before which each of them has handed everything over,
	// whatever its own row says. It is NULL if there are none.
	Floor sql.NullTime
	// Applied is a time before which every transaction is in the sink. It is
	// NULL in the other settings.
	Applied sql.NullTime
	// Gated counts those of the Partitions that wait at a gate.
	Partitions, Gated int64
	Changes           int64
	// Laggard is one that keeps the floor where it is. LaggardChanges is the sum over all that stand there.
	Laggard         string
	LaggardChanges  int64
	LaggardWaitsFor string
	// Troubled counts those that have a problem, and the rest describes one of them.
	Troubled          int64
	TroubledPartition string
	Problem
}

// Add counts a partition at its position.
func (s *ShardSummary) Add(id string, at time.Time, changes int64) (isLaggard bool) {
	s.Partitions++
	s.Changes += changes
	isLaggard = !s.Floor.Valid || at.Before(s.Floor.Time)
	if isLaggard {
		s.Floor = nullable(at)
		s.Laggard = id
		s.LaggardChanges = 0
		s.LaggardWaitsFor = ""
	}
	if at.Equal(s.Floor.Time) {
		s.LaggardChanges += changes
	}
	return isLaggard
}

func (s ShardSummary) into(c cells) cells {
	c["CheckpointAt"] = rowstore.CommitTimestamp
	c["Floor"] = s.Floor
	c["Applied"] = s.Applied
	c["Partitions"] = s.Partitions
	c["Gated"] = s.Gated
	c["Changes"] = s.Changes
	c["Laggard"] = s.Laggard
	c["LaggardChanges"] = s.LaggardChanges
	c["LaggardWaitsFor"] = s.LaggardWaitsFor
	c["Troubled"] = s.Troubled
	c["TroubledPartition"] = s.TroubledPartition
	c["Hint"] = clip(s.Hint)
	c["Error"] = clip(s.Error)
	return c
}

// A Shard is a shard's row.
type Shard struct {
	ShardLease
	// Worker is the identity in Temporal of the last to have the lease.
	Worker string
	ShardSummary
	Layout       int64
	CheckpointAt time.Time
}

// cover returns one of the shard's partitions as the shard knows it.
func (s Shard) cover(p Partition) Partition {
	if s.Floor.Time.After(p.Watermark) {
		p.Watermark = s.Floor.Time
		p.Seen = nil
		p.MovedTo = nil
	}
	p.Lease, p.CheckpointAt = s.Lease, nullable(s.CheckpointAt)
	return p
}

// A PlacedPartition is a partition with its Shard column.
type PlacedPartition struct {
	Partition
	Shard sql.NullInt64
}

// WorkflowID names the workflow that reads the partition, or is to. A finished one has none.
func (p PlacedPartition) WorkflowID(pipeline *Pipeline) string {
	switch {
	case p.State == Finished:
		return ""
	case p.Shard.Valid:
		return protocol.ShardWorkflowID(pipeline.Pipeline, p.Shard.Int64)
	default:
		return protocol.ShardWorkflowID(pipeline.Pipeline, pipeline.ShardOf(p.ID))
	}
}

type indexEntry struct {
	ID string `column:"PartitionId"`
}

func indexedIDs(ctx context.Context, txn rowstore.Reader, keys rowstore.KeySet, limit int) (ids []string, err error) {
	err = each(ctx, byIndex{txn, partitionsByShard}, partitionsTable, keys, limit, func(e indexEntry) error {
		ids = append(ids, e.ID)
		return nil
	})
	return ids, err
}

// partitionsOf reads the rows with one value of Shard, and no others.
func partitionsOf[Row any](
	ctx context.Context, txn rowstore.Reader, pipeline string, shard sql.NullInt64,
) ([]Row, error) {
	ids, err := indexedIDs(ctx, txn, rowstore.Prefix{pipeline, shard}, 0)
	if err != nil {
		return nil, err
	}
	return some[Row](ctx, txn, partitionsTable, pipeline, ids)
}

// Shards returns a pipeline's shards, and the time of the read.
func (s *Store) Shards(ctx context.Context, pipeline string) ([]Shard, time.Time, error) {
	snapshot := s.db.Snapshot()
	shards, err := all[Shard](ctx, snapshot, shardsTable, rowsOf(pipeline))
	if err != nil {
		return nil, time.Time{}, err
	}
	at, err := snapshot.Timestamp()
	return shards, at, err
}

// IsAtWork reports whether the shard has shown a sign of life within failoverTimeout before a time.
func (s Shard) IsAtWork(p *Pipeline, at time.Time) bool { return s.leaseLeft(p, at) > 0 }

func (s Shard) leaseLeft(p *Pipeline, at time.Time) time.Duration {
	if s.Lease == 0 {
		return 0
	}
	return max(s.CheckpointAt.Add(time.Duration(p.Settings.FailoverTimeout)).Sub(at), 0)
}

// A LeasedShard is a shard that has just been given to an attempt.
type LeasedShard struct {
	ShardLease
	// Before is its row as it was, and Partitions are those that it has.
	Before     Shard
	Partitions []Partition
	// Overlap is how long the attempt before may still be writing to the sink. It
	// can record nothing more, but may not know so until its lease ends on its own clock.
	Overlap time.Duration
}

// LeaseShard gives a shard to a new attempt, and so takes it from any other.
func (s *Store) LeaseShard(ctx context.Context, p *Pipeline, number int64, worker string) (LeasedShard, error) {
	if err := s.requireOneShard(ctx, p); err != nil {
		return LeasedShard{}, err
	}
	leased := LeasedShard{ShardLease: ShardLease{number, random()}}
	err := s.inSpan(ctx, p, func(ctx context.Context, txn rowstore.Txn) (err error) {
		leased.Before, err = one[Shard](ctx, forUpdate{txn}, shardsTable, rowstore.Key{p.Pipeline, number})
		if err != nil && !errors.Is(err, ErrNotFound) {
			return err
		}
		row := cells{
			"Pipeline": p.Pipeline,
			"Shard":    number,
			"Layout":   p.layout(),
			"Lease":    leased.Lease,
			"Worker":   worker,
		}
		return txn.Write(rowstore.Upsert(shardsTable, leased.Before.into(row)))
	})
	if err != nil || leased.Before.Partitions == 0 && leased.Before.Lease == 0 {
		return leased, err
	}

	// Only the attempt that has the lease changes these. The first read is for its timestamp.
	snapshot := s.db.Snapshot()
	err = checkTerm(ctx, snapshot, p.Term)
	if err == nil && leased.Before.Partitions > 0 {
		leased.Partitions, err = partitionsOf[Partition](ctx, snapshot,
			p.Pipeline, sql.NullInt64{Int64: number, Valid: true})
	}
	if err != nil {
		return leased, err
	}
	for i, partition := range leased.Partitions {
		leased.Partitions[i] = leased.Before.cover(partition)
	}
	at, err := snapshot.Timestamp()
	leased.Overlap = leased.Before.leaseLeft(p, at)
	return leased, err
}

// requireOneShard keeps a merge from beginning without the partitions that [Store.Begin] has yet
// to take from the last setting's shards. A workflow of that setting may ask for a lease meanwhile.
func (s *Store) requireOneShard(ctx context.Context, p *Pipeline) error {
	if !p.IsTransactional() {
		return nil
	}
	shards, _, err := s.Shards(ctx, p.Pipeline)
	if slices.ContainsFunc(shards, func(shard Shard) bool { return shard.Layout != p.layout() }) {
		return errors.New("the shards of the pipeline's last setting are not dissolved yet")
	}
	return err
}

// keepLeases puts back, empty, the deleted shards that are leased. After a stop by force their
// attempts may still be writing, and the next ones must wait for that.
func keepLeases(txn rowstore.Txn, pipeline string, shards []Shard) error {
	var mutations []rowstore.Mutation
	for _, shard := range shards {
		if shard.Lease == 0 {
			continue
		}
		row := ShardSummary{}.into(cells{
			"Pipeline": pipeline,
			"Shard":    shard.Number,
			"Layout":   shard.Layout,
			"Lease":    shard.Lease,
			"Worker":   shard.Worker,
		})
		row["CheckpointAt"] = shard.CheckpointAt
		mutations = append(mutations, rowstore.Upsert(shardsTable, row))
	}
	return txn.Write(mutations...)
}

// dissolveShards unassigns the partitions of shards that were made under another layout.
func (s *Store) dissolveShards(ctx context.Context, p *Pipeline) error {
	shards, _, err := s.Shards(ctx, p.Pipeline)
	for _, shard := range slices.DeleteFunc(shards, func(s Shard) bool { return s.Layout == p.layout() }) {
		for done := false; !done && err == nil; {
			err = s.fenced(ctx, p.Term, func(ctx context.Context, txn rowstore.Txn) (err error) {
				done, err = dissolvePage(ctx, txn, p, shard.Number)
				return err
			})
		}
	}
	return err
}

// dissolvePage leaves alone a shard that has been leased under the present layout meanwhile.
func dissolvePage(ctx context.Context, txn rowstore.Txn, present *Pipeline, number int64) (done bool, err error) {
	pipeline := present.Pipeline
	shard, err := one[Shard](ctx, forUpdate{txn}, shardsTable, rowstore.Key{pipeline, number})
	if errors.Is(err, ErrNotFound) || err == nil && shard.Layout == present.layout() {
		return true, nil
	} else if err != nil {
		return false, err
	}
	var partitions []Partition
	if shard.Number != DrainerShard {
		ids, err := indexedIDs(ctx, txn, rowstore.Prefix{pipeline, shard.Number}, PageSize)
		if err != nil {
			return false, err
		}
		partitions, err = some[Partition](ctx, forUpdate{txn}, partitionsTable, pipeline, ids)
		if err != nil {
			return false, err
		}
	}
	var mutations []rowstore.Mutation
	for _, p := range partitions {
		p = shard.cover(p)
		mutations = append(mutations, updatePartition(pipeline, p.ID, cells{
			"Shard": sql.NullInt64{}, "Lease": 0, "Watermark": p.Watermark, "Seen": p.Seen, "MovedTo": p.MovedTo,
		}))
	}
	done = len(partitions) < PageSize
	if done {
		mutations = append(mutations, rowstore.Delete(shardsTable, rowstore.Key{pipeline, shard.Number}))
	}
	return done, txn.Write(mutations...)
}
