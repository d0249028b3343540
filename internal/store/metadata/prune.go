package metadata

import (
	"context"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// A finished partition's row is needed until no reader can announce it again or
// wait for it, which is so once the read position has passed its end. A held key
// has no say in that. The margin keeps recent lineage for operators.
const keepFinished = 10 * time.Minute

func (s *Survey) horizon() time.Time { return s.Position().Add(-keepFinished) }

// removable returns a page of the unassigned rows that can go. A snapshot's show its
// progress until it is over. Version 1 did not record where a partition ended,
// so one of its rows may go while a child still waits: see [gate.Gate.Waiting].
func (s *Survey) removable() (ids []string) {
	copying := slices.ContainsFunc(s.Partitions, PartitionStatus.IsUnfinishedSnapshot)
	horizon := s.horizon()
	for _, p := range s.Partitions {
		over := p.SnapshotTable == "" && p.Watermark.Before(horizon) ||
			p.SnapshotTable != "" && !copying && p.CheckpointAt.Time.Before(s.At.Add(-time.Minute))
		if p.State == Finished && over && len(ids) < PageSize {
			ids = append(ids, p.ID)
		}
	}
	return ids
}

// Prunable reports whether [Store.Prune] has anything to do.
func (s *Survey) Prunable() bool {
	return !s.firstEnd.IsZero() && s.firstEnd.Before(s.horizon()) || len(s.removable()) > 0
}

// Prune deletes a page of the finished rows that the survey shows to be of no
// further use, and keeps their totals.
func (s *Store) Prune(ctx context.Context, survey *Survey) error {
	term := survey.Pipeline.Term
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		var ids []string
		var err error
		if !survey.Position().IsZero() {
			ended := rowstore.Range{
				Start: rowstore.Key{term.Pipeline, retired},
				End:   rowstore.Key{term.Pipeline, retired, survey.horizon()},
			}
			ids, err = indexedIDs(ctx, txn, ended, PageSize)
			if err != nil {
				return err
			}
		}
		unassigned, err := some[PartitionStatus](ctx, txn, partitionsTable, term.Pipeline, survey.removable())
		if err != nil {
			return err
		}
		var partitions, changes int64
		for _, p := range unassigned {
			if p.State == Finished { // or a new span has announced it again
				ids = append(ids, p.ID)
				partitions = partitions + 1
				changes = changes + p.Changes
			}
		}
		if err := addToTotals(ctx, txn, term.Pipeline, partitions, changes); err != nil || len(ids) == 0 {
			return err
		}
		return txn.Write(rowstore.Delete(partitionsTable, keysOf(term.Pipeline, ids)))
	})
}

func addToTotals(ctx context.Context, txn rowstore.Txn, pipeline string, partitions, changes int64) error {
	if partitions == 0 {
		return nil
	}
	totals, err := one[struct{ RemovedPartitions, RemovedChanges int64 }](ctx,
		forUpdate{txn}, pipelinesTable, rowstore.Key{pipeline})
	if err != nil {
		return err
	}
	return txn.Write(updatePipeline(pipeline, cells{
		"RemovedPartitions": totals.RemovedPartitions + partitions,
		"RemovedChanges":    totals.RemovedChanges + changes,
	}))
}
