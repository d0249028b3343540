package postgres

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

const (
	// A smaller write gains too little to risk doing it twice.
	minBulkRows = 50
	// A collision wastes a transaction and puts an error in the server's log,
	// and more tend to follow it, as when a stream is read again.
	collisionPause = time.Minute
)

// insertNew is the short way for a snapshot or a table that only grows: plain
// inserts, which cost PostgreSQL half of what upserts do, in one round trip.
// The primary keys are the version check. If a version or a row exists after
// all, nothing is written and done is false.
func (s *Sink) insertNew(ctx context.Context, conn *pgx.Conn, tables map[string]*catalog.Table, entries []*entry) (done bool, err error) {
	if last := s.collided.Load(); len(entries) < minBulkRows || last != nil && time.Since(*last) < collisionPause ||
		slices.ContainsFunc(entries, func(e *entry) bool { return !e.BeginsWithInsert() || e.write.Action != replica.Replace }) {
		return false, nil
	}
	batch := begin()
	batch.Queue(insertVersions, versionArrays(inLockOrder(entries))...)
	if _, err := queueRows(batch, tables, entries, (*statement).insert); err != nil {
		return false, err
	}
	batch.Queue("COMMIT")
	err = conn.SendBatch(ctx, batch).Close()
	if hasCode(err, duplicateKey) {
		s.collided.Store(new(time.Now()))
		_, err = conn.Exec(ctx, "ROLLBACK")
		return false, err
	}
	return err == nil, err
}
