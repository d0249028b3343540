package metadata

import (
	"context"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline/internal/position"
)

// A Checkpoint is all that a reader records in one commit.
type Checkpoint struct {
	PartitionID string
	Lease       int64

	Position position.Position
	// Changes counts all that the partition has handed over up to Position.
	Changes int64
	Problem Problem
	// Announce lists at most [PageSize] partitions to insert if absent.
	Announce []Announcement
	// Release gives up the lease. Finish does too, and ends the partition.
	Release, Finish bool
}

// A Receipt is the result of one checkpoint.
type Receipt struct {
	// Err is [ErrLeaseLost] if the checkpoint was refused.
	Err error
	// Known lists the announced partitions that existed already.
	Known []string
}

// Checkpoint records checkpoints of different partitions in one commit.
func (s *Store) Checkpoint(ctx context.Context, p *Pipeline, checkpoints []Checkpoint) (receipts []Receipt, err error) {
	err = s.fenced(ctx, p.Term, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		receipts, err = applyCheckpoints(ctx, txn, p, checkpoints)
		return err
	})
	return receipts, err
}

// Enqueue records a checkpoint and, in the same commit, appends to queues.
// It returns the hashes of the keys that had no queue before.
func (s *Store) Enqueue(ctx context.Context, p *Pipeline, checkpoint Checkpoint, entries []Entry) (created []string, err error) {
	err = s.fenced(ctx, p.Term, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		receipts, err := applyCheckpoints(ctx, txn, p, []Checkpoint{checkpoint})
		if err != nil {
			return err
		}
		if receipts[0].Err != nil {
			return receipts[0].Err
		}
		created, err = appendEntries(ctx, txn, p.Pipeline, checkpoint.PartitionID, entries)
		return err
	})
	return created, err
}

func applyCheckpoints(ctx context.Context, txn *spanner.ReadWriteTransaction, p *Pipeline, checkpoints []Checkpoint) ([]Receipt, error) {
	type row struct {
		ID        string `spanner:"PartitionId"`
		Lease     int64
		Watermark time.Time
		Seen      []byte
		MovedTo   []string
	}
	var ids []string
	for _, c := range checkpoints {
		ids = append(ids, c.PartitionID)
		for _, a := range c.Announce {
			ids = append(ids, PartitionID(a.Token))
		}
	}
	stored := make(map[string]row, len(ids))
	err := each(ctx, txn, partitionsTable, keysOf(p.Pipeline, ids), 0, func(r row) error {
		stored[r.ID] = r
		return nil
	})
	if err != nil {
		return nil, err
	}
	receipts := make([]Receipt, len(checkpoints))
	var mutations []*spanner.Mutation
	for i, c := range checkpoints {
		own := stored[c.PartitionID]
		if own.Lease != c.Lease {
			receipts[i].Err = ErrLeaseLost
			continue
		}
		at := position.Position{Time: own.Watermark, Seen: position.UnpackSeen(own.Seen), MovedTo: own.MovedTo}
		mutations = append(mutations, updatePartition(p.Pipeline, c.PartitionID, c.cells(at)))
		for _, a := range c.Announce {
			id := PartitionID(a.Token)
			if _, exists := stored[id]; exists {
				receipts[i].Known = append(receipts[i].Known, id)
				continue
			}
			stored[id] = row{} // both parents of a merge can be in this commit
			mutations = append(mutations, a.insert(p))
		}
	}
	return receipts, write(txn, mutations...)
}

func (c Checkpoint) cells(stored position.Position) cells {
	changed := cells{"CheckpointAt": spanner.CommitTimestamp, "Hint": clip(c.Problem.Hint), "Error": clip(c.Problem.Error)}
	// A commit that timed out can still land, after a later one.
	if !c.Position.Before(stored) {
		changed["Watermark"], changed["Seen"], changed["MovedTo"] = c.Position.Time, c.Position.PackSeen(), c.Position.MovedTo
		changed["Changes"] = c.Changes
	}
	if c.Release || c.Finish {
		changed["Lease"] = 0
	}
	if c.Finish {
		changed["State"], changed["FinishedAt"] = Finished, spanner.CommitTimestamp
	}
	return changed
}
