package spannerdb

import (
	"context"
	"time"

	"cloud.google.com/go/spanner"
)

// A Snapshot reads at one timestamp, as a read-only transaction does, but with
// single-use reads: the emulator fails a client's other transactions when a
// multi-use one begins. Once one read has been consumed, others may run side by side.
type Snapshot struct {
	db *DB
	at time.Time
	// first is the strong read that chooses the timestamp.
	first *spanner.ReadOnlyTransaction
}

// Snapshot returns a snapshot at a time, or at the present if that is zero.
func (db *DB) Snapshot(at time.Time) *Snapshot { return &Snapshot{db: db, at: at} }

// Timestamp returns the snapshot's time, once a read has succeeded.
func (s *Snapshot) Timestamp() (time.Time, error) {
	if s.at.IsZero() && s.first != nil {
		at, err := s.first.Timestamp()
		return at.UTC(), err
	}
	return s.at, nil
}

func (s *Snapshot) single() *spanner.ReadOnlyTransaction {
	if at, err := s.Timestamp(); err == nil && !at.IsZero() {
		return s.db.Single().WithTimestampBound(spanner.ReadTimestamp(at))
	}
	s.first = s.db.Single() // again, if the first read failed
	return s.first
}

// ReadWithOptions reads rows by key.
func (s *Snapshot) ReadWithOptions(
	ctx context.Context, table string, keys spanner.KeySet, columns []string, options *spanner.ReadOptions,
) *spanner.RowIterator {
	return s.single().ReadWithOptions(ctx, table, keys, columns, options)
}

// Query runs a query.
func (s *Snapshot) Query(ctx context.Context, statement spanner.Statement) *spanner.RowIterator {
	return s.single().Query(ctx, statement)
}
