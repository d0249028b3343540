package metadata

import (
	"context"
	"maps"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
)

// A Group is the partitions that were inserted by one commit.
type Group struct {
	CreatedAt time.Time
	// Unfinished lists those that need a reader.
	Unfinished []string
}

type schedulingRow struct {
	ID        string `spanner:"PartitionId"`
	State     PartitionState
	CreatedAt time.Time
}

// Groups returns the partitions created after the cursor, whatever their
// state, oldest first. CreatedAt is a commit timestamp, so no partition can
// later appear behind one that this strong read has seen.
func (s *Store) Groups(ctx context.Context, pipeline string, after time.Time) ([]Group, error) {
	byTime := make(map[time.Time]Group)
	err := each(ctx, s.db.Single(), partitionsTable, rowsOf(pipeline), 0, func(row schedulingRow) error {
		if at := row.CreatedAt.UTC(); at.After(after) {
			group := byTime[at]
			if group.CreatedAt = at; row.State != Finished {
				group.Unfinished = append(group.Unfinished, row.ID)
			}
			byTime[at] = group
		}
		return nil
	})
	return slices.SortedFunc(maps.Values(byTime), func(a, b Group) int { return a.CreatedAt.Compare(b.CreatedAt) }), err
}

// MarkScheduled marks those of the partitions that are still CREATED.
func (s *Store) MarkScheduled(ctx context.Context, term Term, ids []string) error {
	for page := range slices.Chunk(ids, PageSize) {
		err := s.fenced(ctx, term, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
			return each(ctx, txn, partitionsTable, keysOf(term.Pipeline, page), 0, func(row schedulingRow) error {
				if row.State != Created {
					return nil
				}
				return write(txn, updatePartition(term.Pipeline, row.ID, cells{"State": Scheduled, "ScheduledAt": spanner.CommitTimestamp}))
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// A finished partition's row is needed until no reader can announce it again
// or wait for it, which holds once the watermark has passed its end. The
// margin keeps recent lineage for operators.
const keepFinished = 10 * time.Minute

// Removable returns a page of the finished partitions that the watermark has left well behind.
func (s *Survey) Removable() (ids []string) {
	horizon := s.Pipeline.Watermark.Add(-keepFinished)
	for _, p := range s.Partitions {
		if p.State == Finished && p.Watermark.Before(horizon) && len(ids) < PageSize {
			ids = append(ids, p.ID)
		}
	}
	return ids
}

// Remove deletes rows that [Survey.Removable] listed, and keeps their totals.
func (s *Store) Remove(ctx context.Context, term Term, ids []string) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		totals, err := one[struct{ RemovedPartitions, RemovedChanges int64 }](ctx, txn, pipelinesTable, spanner.Key{term.Pipeline})
		if err != nil {
			return err
		}
		err = each(ctx, txn, partitionsTable, keysOf(term.Pipeline, ids), 0, func(p PartitionStatus) error {
			if p.State != Finished { // a new leg has announced it again
				return nil
			}
			totals.RemovedPartitions++
			totals.RemovedChanges += p.Changes
			return write(txn, spanner.Delete(partitionsTable, spanner.Key{term.Pipeline, p.ID}))
		})
		if err != nil {
			return err
		}
		return write(txn, updatePipeline(term.Pipeline, cells{"RemovedPartitions": totals.RemovedPartitions, "RemovedChanges": totals.RemovedChanges}))
	})
}
