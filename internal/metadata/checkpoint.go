package metadata

import (
	"context"
	"database/sql"
	"maps"
	"time"

	"github.com/tideline-cdc/tideline/internal/position"
	"github.com/tideline-cdc/tideline/internal/rowstore"
)

// A Checkpoint is all that one partition records in one commit.
type Checkpoint struct {
	PartitionID string
	// Lease is the partition's own, unless Shard is set: then that shard, which
	// must be in the same commit, has the lease.
	Lease int64
	Shard *ShardLease

	// A zero Position leaves the stored one.
	Position position.Position
	// Changes counts all that the partition has handed over up to Position.
	Changes int64
	Problem Problem
	// Announce lists at most [PageSize] partitions to insert if absent.
	Announce []Announcement
	// Release gives up the lease. Finish does too, and ends the partition.
	Release, Finish bool
	// EndedAt is the time in the stream at which a finished partition ends. It is
	// zero for a task of a snapshot, whose row goes on showing the progress.
	EndedAt time.Time
}

// A ShardCheckpoint is all that one shard records in one commit.
type ShardCheckpoint struct {
	ShardLease
	// The summary leaves out the partitions that the commit finishes or takes.
	ShardSummary
	// Take lists loose partitions for the shard to have.
	Take    []string
	Release bool
}

// A Receipt is the result of one checkpoint.
type Receipt struct {
	// Err is [ErrLeaseLost] if the checkpoint was refused.
	Err error
	// Existing lists the announced partitions that existed already, and Loose those
	// that were inserted with no shard.
	Existing, Loose []string
	// Taken are the partitions that a shard has gained.
	Taken []Partition
}

// Receipts has a receipt for each checkpoint of a commit, in their order.
type Receipts struct{ Partitions, Shards []Receipt }

// Checkpoint records checkpoints of different partitions and shards in one commit.
func (s *Store) Checkpoint(ctx context.Context, p *Pipeline, checkpoints []Checkpoint, shards ...ShardCheckpoint) (receipts Receipts, err error) {
	err = s.inSpan(ctx, p, func(ctx context.Context, txn rowstore.Txn) error {
		receipts, err = applyCheckpoints(ctx, txn, p, checkpoints, shards)
		return err
	})
	return receipts, err
}

// Enqueue records a checkpoint and, in the same commit, appends to queues.
func (s *Store) Enqueue(ctx context.Context, p *Pipeline, checkpoint Checkpoint, entries []Entry) (touched Touched, err error) {
	err = s.inSpan(ctx, p, func(ctx context.Context, txn rowstore.Txn) error {
		receipts, err := applyCheckpoints(ctx, txn, p, []Checkpoint{checkpoint}, nil)
		if err != nil {
			return err
		}
		if err := receipts.Partitions[0].Err; err != nil {
			return err
		}
		touched, err = appendEntries(ctx, txn, p, checkpoint.PartitionID, entries)
		return err
	})
	return touched, err
}

// A commit is one attempt at a transaction of checkpoints.
type commit struct {
	pipeline *Pipeline
	// rows has the partitions that were asked for and exist, and shards the
	// shards whose leases hold.
	rows      map[string]PlacedPartition
	shards    map[ShardLease]*shardCommit
	mutations []rowstore.Mutation
	// retired and retiredChanges go to the pipeline's totals.
	retired, retiredChanges int64
}

type shardCommit struct {
	ShardCheckpoint
	receipt *Receipt
}

func applyCheckpoints(ctx context.Context, txn rowstore.Txn, p *Pipeline, checkpoints []Checkpoint, shards []ShardCheckpoint) (Receipts, error) {
	receipts := Receipts{make([]Receipt, len(checkpoints)), make([]Receipt, len(shards))}
	c := &commit{pipeline: p, rows: make(map[string]PlacedPartition), shards: make(map[ShardLease]*shardCommit)}
	if err := c.readShards(ctx, txn, shards, receipts.Shards); err != nil {
		return receipts, err
	}
	if err := c.readRows(ctx, txn, checkpoints, shards); err != nil {
		return receipts, err
	}
	for i, checkpoint := range checkpoints {
		receipts.Partitions[i] = c.partition(checkpoint)
	}
	for _, shard := range c.shards {
		c.shard(shard)
	}
	if err := addToTotals(ctx, txn, p.Pipeline, c.retired, c.retiredChanges); err != nil {
		return receipts, err
	}
	return receipts, txn.Write(c.mutations...)
}

func (c *commit) readShards(ctx context.Context, txn rowstore.Txn, shards []ShardCheckpoint, receipts []Receipt) error {
	if len(shards) == 0 {
		return nil
	}
	keys := make([]rowstore.Key, len(shards))
	for i, shard := range shards {
		keys[i], receipts[i].Err = rowstore.Key{c.pipeline.Pipeline, shard.Number}, ErrLeaseLost
	}
	return each(ctx, forUpdate{txn}, shardsTable, rowstore.Keys(keys), 0, func(stored ShardLease) error {
		for i, shard := range shards {
			if shard.ShardLease == stored {
				c.shards[stored], receipts[i].Err = &shardCommit{shard, &receipts[i]}, nil
			}
		}
		return nil
	})
}

// readRows need not read a shard's own rows: a shard gives up its lease after
// any commit whose fate it does not know, so none of its writes comes late.
func (c *commit) readRows(ctx context.Context, txn rowstore.Txn, checkpoints []Checkpoint, shards []ShardCheckpoint) error {
	var ids []string
	for _, checkpoint := range checkpoints {
		if checkpoint.Shard == nil {
			ids = append(ids, checkpoint.PartitionID)
		}
		for _, a := range checkpoint.Announce {
			ids = append(ids, PartitionID(a.Token))
		}
	}
	for _, shard := range shards {
		ids = append(ids, shard.Take...)
	}
	rows, err := some[PlacedPartition](ctx, forUpdate{txn}, partitionsTable, c.pipeline.Pipeline, ids)
	for _, row := range rows {
		c.rows[row.ID] = row
	}
	return err
}

func (c *commit) partition(checkpoint Checkpoint) (receipt Receipt) {
	var stored position.Position
	if checkpoint.Shard == nil {
		own := c.rows[checkpoint.PartitionID]
		if stored = own.Position(); own.Lease != checkpoint.Lease {
			return Receipt{Err: ErrLeaseLost}
		}
	} else if c.shards[*checkpoint.Shard] == nil {
		return Receipt{Err: ErrLeaseLost}
	}
	changed := checkpoint.cells(stored)
	if checkpoint.Finish && !checkpoint.EndedAt.IsZero() {
		changed["Shard"], changed["EndedAt"] = retired, checkpoint.EndedAt
		c.retired, c.retiredChanges = c.retired+1, c.retiredChanges+checkpoint.Changes
	}
	c.mutations = append(c.mutations, updatePartition(c.pipeline.Pipeline, checkpoint.PartitionID, changed))
	for _, a := range checkpoint.Announce {
		id := PartitionID(a.Token)
		if _, exists := c.rows[id]; exists {
			receipt.Existing = append(receipt.Existing, id)
			continue
		}
		c.rows[id] = PlacedPartition{} // both parents of a merge can be in this commit
		row := a.cells(c.pipeline)
		if a.Owner != nil && c.shards[*a.Owner] != nil {
			maps.Copy(row, c.shards[*a.Owner].take(Partition{
				PartitionStatus: PartitionStatus{ID: id, StartTimestamp: a.Start, Watermark: a.Start},
				PartitionToken:  sql.NullString{String: a.Token, Valid: true}, ParentTokens: a.Parents,
			}))
		} else {
			receipt.Loose = append(receipt.Loose, id)
		}
		c.mutations = append(c.mutations, rowstore.Insert(partitionsTable, row))
	}
	return receipt
}

func (c *commit) shard(s *shardCommit) {
	name := c.pipeline.Pipeline
	for _, id := range s.Take {
		if row := c.rows[id]; row.ID == id && !row.Shard.Valid && row.State != Finished {
			c.mutations = append(c.mutations, updatePartition(name, id, s.take(row.Partition)))
			delete(c.rows, id)
		}
	}
	changed := s.into(cells{"Pipeline": name, "Shard": s.Number})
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

func (c Checkpoint) cells(stored position.Position) cells {
	changed := cells{"CheckpointAt": rowstore.CommitTimestamp, "Hint": clip(c.Problem.Hint), "Error": clip(c.Problem.Error)}
	// A commit that timed out can still land, after a later one.
	if !c.Position.Time.IsZero() && !c.Position.Before(stored) {
		changed["Watermark"], changed["Seen"], changed["MovedTo"] = c.Position.Time, c.Position.PackSeen(), c.Position.MovedTo
		changed["Changes"] = c.Changes
	}
	if c.Release || c.Finish {
		changed["Lease"] = 0
	}
	if c.Finish {
		changed["State"], changed["FinishedAt"] = Finished, rowstore.CommitTimestamp
	}
	return changed
}
