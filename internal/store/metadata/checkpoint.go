package metadata

import (
	"context"
	"database/sql"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is the commit in which a worker records its shards and their partitions.

// The pauses between the tries of a commit.
const (
	firstCommitRetry = 20 * time.Millisecond
	lastCommitRetry  = 500 * time.Millisecond
)

// A Checkpoint is all that one partition, or one task of a snapshot, records in one commit.
type Checkpoint struct {
	PartitionID string
	// Shard is the number of the one that has the partition. It must be in the same commit.
	Shard int64
	// Lease, if not zero, is the one under which the partition was read. A worker that has lost
	// a shard and taken it again can have both attempts in one commit, and only one may record.
	Lease int64
	// A zero Position leaves the stored one.
	Position position.Position
	// Changes counts all that the partition has handed over up to Position.
	Changes int64
	Problem Problem
	// Announce lists at most [PageSize] partitions to insert if absent.
	Announce []Announcement
	// Finish ends the partition, at the time EndedAt of the stream.
	Finish  bool
	EndedAt time.Time
	// IsTask is true of a snapshot's task, whose row stays unassigned to show its
	// progress. Release says that the shard has stopped working on it.
	IsTask, Release bool
}

// A ShardCheckpoint is all that one shard records in one commit.
type ShardCheckpoint struct {
	ShardLease
	// The summary leaves out the partitions that the commit finishes or takes.
	ShardSummary
	// Take lists unassigned partitions for the shard to have.
	Take []string
	// Append goes to queues. Only one shard of a commit may have any.
	Append  []Entry
	Release bool
}

// A Receipt is the result of a shard's checkpoint, and so of its partitions'.
type Receipt struct {
	// Err is [ErrLeaseLost] if they were refused. Otherwise Lease is the one for the next commit.
	Err   error
	Lease int64
	// Taken are the partitions that the shard has gained.
	Taken []Partition
	// Unassigned is true if its partitions have announced some that no shard has taken.
	Unassigned bool
	Touched
}

// Checkpoint records shards and their partitions in one commit, and returns a receipt for
// each shard. It tries until ctx ends. A try whose reply was lost is not made twice: the
// next one knows it by the lease that it left.
func (s *Store) Checkpoint(
	ctx context.Context, p *Pipeline, partitions []Checkpoint, shards ...ShardCheckpoint,
) (receipts []Receipt, err error) {
	byNextLease := make(map[int64][]Receipt)
	try := func(ctx context.Context, txn rowstore.Txn) error {
		stored, err := lockLeases(ctx, txn, p.Pipeline, shards)
		if err != nil {
			return err
		}
		for _, lease := range stored {
			if landed, ok := byNextLease[lease.Lease]; ok {
				receipts = landed
				return nil
			}
		}
		c := &commit{pipeline: p, nextLease: random()}
		receipts, err = c.apply(ctx, txn, stored, partitions, shards)
		byNextLease[c.nextLease] = receipts
		return err
	}
	for tries := 1; ; tries++ {
		err := s.inSpan(ctx, p, try)
		if err == nil || errors.Is(err, ErrSuperseded) {
			return receipts, err
		}
		if wait.Sleep(ctx, wait.Backoff(tries, firstCommitRetry, lastCommitRetry)) != nil {
			return nil, err
		}
	}
}

func lockLeases(ctx context.Context, txn rowstore.Txn, name string, shards []ShardCheckpoint) ([]ShardLease, error) {
	keys := make(rowstore.Keys, len(shards))
	for i, shard := range shards {
		keys[i] = rowstore.Key{name, shard.Number}
	}
	return all[ShardLease](ctx, forUpdate{txn}, shardsTable, keys)
}

// A commit is one try at a transaction of checkpoints.
type commit struct {
	pipeline  *Pipeline
	nextLease int64
	// rows has the announced and the taken partitions that exist, and shards the
	// shards whose leases are good, by number.
	rows      map[string]PlacedPartition
	shards    map[int64]*shardCommit
	mutations []rowstore.Mutation
	// retired and retiredChanges go to the pipeline's totals.
	retired, retiredChanges int64
}

type shardCommit struct {
	ShardCheckpoint
	receipt *Receipt
}

func (c *commit) apply(
	ctx context.Context, txn rowstore.Txn, stored []ShardLease, partitions []Checkpoint, shards []ShardCheckpoint,
) ([]Receipt, error) {
	receipts := make([]Receipt, len(shards))
	c.shards = make(map[int64]*shardCommit)
	for i, shard := range shards {
		if !slices.Contains(stored, shard.ShardLease) {
			receipts[i].Err = ErrLeaseLost
			continue
		}
		receipts[i].Lease = c.nextLease
		c.shards[shard.Number] = &shardCommit{shard, &receipts[i]}
	}
	if err := c.readRows(ctx, txn, partitions, shards); err != nil {
		return nil, err
	}
	for _, checkpoint := range partitions {
		shard := c.shards[checkpoint.Shard]
		if shard != nil && (checkpoint.Lease == 0 || checkpoint.Lease == shard.Lease) {
			c.addPartition(shard, checkpoint)
		}
	}
	for _, shard := range c.shards {
		c.addShard(shard)
		var err error
		shard.receipt.Touched, err = appendEntries(ctx, txn, c.pipeline, fromWorker, shard.Append)
		if err != nil {
			return nil, err
		}
	}
	if err := addToTotals(ctx, txn, c.pipeline.Pipeline, c.retired, c.retiredChanges); err != nil {
		return nil, err
	}
	return receipts, txn.Write(c.mutations...)
}

// readRows need not read a shard's own rows, which only commits under its lease write.
func (c *commit) readRows(
	ctx context.Context, txn rowstore.Txn, partitions []Checkpoint, shards []ShardCheckpoint,
) error {
	var ids []string
	for _, checkpoint := range partitions {
		for _, a := range checkpoint.Announce {
			ids = append(ids, PartitionID(a.Token))
		}
	}
	for _, shard := range shards {
		ids = append(ids, shard.Take...)
	}
	rows, err := some[PlacedPartition](ctx, forUpdate{txn}, partitionsTable, c.pipeline.Pipeline, ids)
	c.rows = make(map[string]PlacedPartition, len(rows))
	for _, row := range rows {
		c.rows[row.ID] = row
	}
	return err
}

func (c *commit) addPartition(s *shardCommit, checkpoint Checkpoint) {
	changed := checkpoint.cells(s.Lease)
	if checkpoint.Finish && !checkpoint.IsTask {
		changed["Shard"], changed["EndedAt"] = retired, checkpoint.EndedAt
		c.retired++
		c.retiredChanges += checkpoint.Changes
	}
	c.mutations = append(c.mutations, updatePartition(c.pipeline.Pipeline, checkpoint.PartitionID, changed))

	for _, a := range checkpoint.Announce {
		id := PartitionID(a.Token)
		if _, exists := c.rows[id]; exists {
			continue
		}
		c.rows[id] = PlacedPartition{} // both parents of a merge can be in this commit
		row := a.cells(c.pipeline)
		if a.Shard != nil && c.shards[*a.Shard] != nil {
			maps.Copy(row, c.shards[*a.Shard].take(Partition{
				PartitionStatus: PartitionStatus{ID: id, StartTimestamp: a.Start, Watermark: a.Start},
				PartitionToken:  sql.NullString{String: a.Token, Valid: true},
				ParentTokens:    a.Parents,
			}))
		} else {
			s.receipt.Unassigned = true
		}
		c.mutations = append(c.mutations, rowstore.Insert(partitionsTable, row))
	}
}

func (c *commit) addShard(s *shardCommit) {
	name := c.pipeline.Pipeline
	for _, id := range s.Take {
		if row := c.rows[id]; row.ID == id && !row.Shard.Valid && row.State != Finished {
			c.mutations = append(c.mutations, updatePartition(name, id, s.take(row.Partition)))
			delete(c.rows, id)
		}
	}
	changed := s.into(cells{"Pipeline": name, "Shard": s.Number, "Lease": c.nextLease})
	if s.Release {
		changed["Lease"] = 0
	}
	c.mutations = append(c.mutations, rowstore.Update(shardsTable, changed))
}

// take counts a partition as the shard's, and returns the cells that make it so.
func (s *shardCommit) take(p Partition) cells {
	s.Add(p.ID, p.Watermark, p.Changes)
	s.receipt.Taken = append(s.receipt.Taken, p)
	changed := cells{"Shard": s.Number, "State": Reading, "Lease": s.Lease, "CheckpointAt": rowstore.CommitTimestamp}
	if !p.ScheduledAt.Valid {
		changed["ScheduledAt"] = rowstore.CommitTimestamp
	}
	if !p.RunningAt.Valid {
		changed["RunningAt"] = rowstore.CommitTimestamp
	}
	return changed
}

func (c Checkpoint) cells(lease int64) cells {
	changed := cells{
		"CheckpointAt": rowstore.CommitTimestamp,
		"Hint":         clip(c.Problem.Hint),
		"Error":        clip(c.Problem.Error),
	}
	if !c.Position.Time.IsZero() {
		changed["Watermark"], changed["Seen"] = c.Position.Time, c.Position.PackSeen()
		changed["MovedTo"], changed["Changes"] = c.Position.MovedTo, c.Changes
	}
	switch {
	case c.Finish:
		changed["State"] = Finished
		changed["Lease"] = 0
		changed["FinishedAt"] = rowstore.CommitTimestamp
	case c.Release:
		changed["Lease"] = 0
	case c.IsTask:
		changed["State"], changed["Lease"] = Reading, lease
	}
	return changed
}
