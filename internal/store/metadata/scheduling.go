package metadata

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// A Group is the partitions that were inserted by one commit.
type Group struct {
	CreatedAt time.Time
	// Unfinished lists those that need a reader.
	Unfinished []PartitionStatus
}

type schedulingRow struct {
	ID    string `column:"PartitionId"`
	State PartitionState
}

// Groups returns the unassigned partitions created after the cursor, oldest first.
// CreatedAt is a commit timestamp, so no partition can later appear behind one
// that this strong read has seen.
func (s *Survey) Groups(after time.Time) []Group {
	byTime := make(map[time.Time]Group)
	for _, row := range s.Partitions {
		if at := row.CreatedAt.UTC(); at.After(after) {
			group := byTime[at]
			group.CreatedAt = at
			if row.State != Finished {
				group.Unfinished = append(group.Unfinished, row)
			}
			byTime[at] = group
		}
	}
	return slices.SortedFunc(maps.Values(byTime), func(a, b Group) int { return a.CreatedAt.Compare(b.CreatedAt) })
}

// MarkScheduled marks those of a group's partitions that are still CREATED.
func (s *Store) MarkScheduled(ctx context.Context, term Term, createdAt time.Time) error {
	rows, err := s.Unassigned(ctx, term.Pipeline)
	if err != nil {
		return err
	}
	var ids []string
	for _, row := range rows {
		if row.CreatedAt.Equal(createdAt) && row.State == Created {
			ids = append(ids, row.ID)
		}
	}
	for page := range slices.Chunk(ids, PageSize) {
		err := s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
			return each(ctx, txn, partitionsTable, keysOf(term.Pipeline, page), 0, func(row schedulingRow) error {
				if row.State != Created {
					return nil
				}
				return txn.Write(updatePartition(term.Pipeline, row.ID, cells{
					"State":       Scheduled,
					"ScheduledAt": rowstore.CommitTimestamp,
				}))
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}
