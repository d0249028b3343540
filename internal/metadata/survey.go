package metadata

import (
	"context"
	"slices"
	"time"
)

// A Survey is a pipeline with its partitions and queued keys, in one snapshot.
// Read apart, a change could move from a partition to a queue between the
// reads and be seen in neither.
type Survey struct {
	// At is the snapshot's timestamp.
	At         time.Time
	Pipeline   *Pipeline
	Partitions []PartitionStatus
	Keys       []KeyStatus
}

// Survey returns the state of a pipeline, or [ErrNotFound].
func (s *Store) Survey(ctx context.Context, name string) (*Survey, error) {
	snapshot := s.db.Snapshot(time.Time{})
	survey, err := readSurvey(ctx, snapshot, name)
	if err != nil {
		return nil, err
	}
	survey.At, err = snapshot.Timestamp()
	return survey, err
}

func readSurvey(ctx context.Context, txn reader, name string) (*Survey, error) {
	p, err := readPipeline(ctx, txn, name)
	if err != nil {
		return nil, err
	}
	survey := &Survey{Pipeline: p}
	if survey.Partitions, err = all[PartitionStatus](ctx, txn, partitionsTable, rowsOf(name)); err != nil {
		return nil, err
	}
	survey.Keys, err = all[KeyStatus](ctx, txn, keysTable, rowsOf(name))
	return survey, err
}

// Position returns the least watermark of the unfinished partitions, which is
// the oldest time that the stream must still retain. It is zero if none is left.
func (s *Survey) Position() (least time.Time) {
	for _, p := range s.Partitions {
		if p.State != Finished && (least.IsZero() || p.Watermark.Before(least)) {
			least = p.Watermark
		}
	}
	return least
}

// Watermark returns a time before which every change is delivered. It is never
// before the published one, though a redriven change can be.
func (s *Survey) Watermark() time.Time {
	least := s.Position()
	for _, key := range s.Keys {
		if least.IsZero() || key.Oldest.Before(least) {
			least = key.Oldest
		}
	}
	// What is queued can lie past an end that was moved earlier since.
	if leg := s.Pipeline.Leg; leg.EndsBefore(least) {
		least = leg.End
	}
	return slices.MaxFunc([]time.Time{least, s.Pipeline.Watermark}, time.Time.Compare)
}

// Done reports whether nothing is left to read or to deliver.
func (s *Survey) Done() bool { return len(s.Keys) == 0 && s.Position().IsZero() }

// AllClaimed reports whether no partition was created after the cursor.
func (s *Survey) AllClaimed() bool {
	return !slices.ContainsFunc(s.Partitions, func(p PartitionStatus) bool { return p.CreatedAt.After(s.Pipeline.Cursor) })
}

// Changes counts the changes handed over since the pipeline was made.
func (s *Survey) Changes() int64 {
	n := s.Pipeline.RemovedChanges
	for _, p := range s.Partitions {
		n += p.Changes
	}
	return n
}
