package metadata

import (
	"context"
	"database/sql"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// A Survey is a pipeline with its partitions and queues, in one snapshot. Read
// apart, a change could move from a partition to a queue between the reads and
// be seen in neither.
type Survey struct {
	// At is the snapshot's timestamp.
	At       time.Time
	Pipeline *Pipeline
	// Partitions has the unassigned ones. Shards stand for those that they have, and
	// the pipeline's totals for the rest.
	Partitions []PartitionStatus
	Shards     []Shard
	Keys       []KeyStatus
	Notes      Notes

	// skipIsNew is true if Notes.Skip is this survey's finding, and not yet stored.
	skipIsNew bool
	// firstEnd is the least end of the finished partitions that are not unassigned.
	firstEnd time.Time
}

// Survey returns the state of a pipeline, or [ErrNotFound].
func (s *Store) Survey(ctx context.Context, name string) (*Survey, error) {
	snapshot := s.db.Snapshot()
	survey, err := readSurvey(ctx, snapshot, name)
	if err != nil {
		return nil, err
	}
	survey.At, err = snapshot.Timestamp()
	return survey, err
}

func readSurvey(ctx context.Context, txn rowstore.Reader, name string) (*Survey, error) {
	row, err := one[struct {
		pipelineRow
		notesRow
	}](ctx, txn, pipelinesTable, rowstore.Key{name})
	if err != nil {
		return nil, err
	}
	survey := &Survey{Notes: row.notes()}
	survey.Pipeline, err = row.pipeline()
	if err != nil {
		return nil, err
	}
	if err := survey.readPartitions(ctx, txn); err != nil {
		return nil, err
	}
	err = each(ctx, byIndex{txn, partitionsByShard}, partitionsTable,
		rowstore.Prefix{name, retired}, 1, func(first struct{ EndedAt time.Time }) error {
			survey.firstEnd = first.EndedAt
			return nil
		})
	if err != nil {
		return nil, err
	}
	if err := survey.findSkip(ctx, txn); err != nil {
		return nil, err
	}
	survey.Keys, err = listedKeys[KeyStatus](ctx, txn, name)
	return survey, err
}

func (s *Survey) readPartitions(ctx context.Context, txn rowstore.Reader) (err error) {
	name := s.Pipeline.Pipeline
	s.Partitions, err = partitionsOf[PartitionStatus](ctx, txn, name, sql.NullInt64{})
	if err == nil {
		s.Shards, err = all[Shard](ctx, txn, shardsTable, rowsOf(name))
	}
	return err
}

// Reading is a survey of the partitions and shards alone.
func (s *Store) Reading(ctx context.Context, p *Pipeline) (*Survey, error) {
	survey := &Survey{Pipeline: p}
	return survey, survey.readPartitions(ctx, s.db.Snapshot())
}

// IsBackfill reports whether a partition is a task that copies a table beside
// the stream, and not before it.
func (p *Pipeline) IsBackfill(task PartitionStatus) bool {
	return task.SnapshotTable != "" && !task.StartTimestamp.Equal(p.SnapshotAt)
}

// Position returns the read position: the least time that an unfinished
// partition has reached, and so the oldest that the stream must still retain. It
// is zero if none is left.
func (s *Survey) Position() (least time.Time) {
	for _, p := range s.Partitions {
		if p.State != Finished && !s.Pipeline.IsBackfill(p) {
			least = earliest(least, p.Watermark)
		}
	}
	for _, shard := range s.Shards {
		least = earliest(least, shard.Floor.Time)
	}
	return least
}

// Watermark returns a time before which every change is delivered. It is never
// before the published one, though a redriven change can be.
func (s *Survey) Watermark() time.Time {
	least := s.Position()
	for _, key := range s.Keys {
		least = earliest(least, key.Oldest)
	}
	// What is queued can lie past an end that was moved earlier since.
	if span := s.Pipeline.ReadSpan; span.EndsBefore(least) {
		least = span.End
	}
	return slices.MaxFunc([]time.Time{least, s.Pipeline.Watermark}, time.Time.Compare)
}

// Done reports whether nothing is left to read or to deliver.
func (s *Survey) Done() bool {
	return len(s.Keys) == 0 && s.Position().IsZero() &&
		!slices.ContainsFunc(s.Partitions, PartitionStatus.IsUnfinishedSnapshot)
}

// AllClaimed reports whether no unassigned partition was created after the cursor.
func (s *Survey) AllClaimed() bool {
	return !slices.ContainsFunc(s.Partitions, func(p PartitionStatus) bool {
		return p.CreatedAt.After(s.Pipeline.Cursor)
	})
}

// Changes counts the changes handed over since the pipeline was made.
func (s *Survey) Changes() int64 {
	n := s.Pipeline.RemovedChanges
	for _, p := range s.Partitions {
		n += p.Changes
	}
	for _, shard := range s.Shards {
		n += shard.Changes
	}
	return n
}
