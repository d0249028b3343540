package postgres

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const createProgress = `CREATE TABLE IF NOT EXISTS ` + schema.ProgressTable +
	` (pipeline text PRIMARY KEY, complete_through timestamptz, mark bigint NOT NULL)`

// A mark that a crash could take back would look like a restore.
const beat = `INSERT INTO ` + schema.ProgressTable + ` AS p (pipeline, complete_through, mark)
SELECT $1::text, CASE WHEN $2::bigint = 0 THEN $3::timestamptz END, 1
WHERE set_config('synchronous_commit',
  replace(current_setting('synchronous_commit'), 'off', 'on'), true) <> ''
ON CONFLICT (pipeline) DO UPDATE
SET complete_through = CASE WHEN p.mark >= $2::bigint THEN $3::timestamptz END, mark = p.mark + 1
RETURNING mark - 1`

// Beat implements [sink.Tracker].
func (s *Sink) Beat(ctx context.Context, least int64, through time.Time) (found int64, err error) {
	const undefinedTable = "42P01"
	stamp := pgtype.Timestamptz{Time: through, Valid: !through.IsZero()}
	err = s.pool.QueryRow(ctx, beat, s.env.Pipeline, least, stamp).Scan(&found)
	if !hasCode(err, undefinedTable) {
		return found, classify(err)
	}
	if s.fixedSchema {
		return 0, sink.NeedsOperator(nil, "sink.fixedSchema is set, so make its table yourself: %s", createProgress)
	}
	if err := s.database.change(ctx, createProgress); err != nil {
		return 0, err
	}
	err = s.pool.QueryRow(ctx, beat, s.env.Pipeline, least, stamp).Scan(&found)
	return found, classify(err)
}

// Storage implements [sink.Tracker]. TRUNCATE gives a table a new file, and a restore a new ID too.
func (s *Sink) Storage(ctx context.Context, table string) (storage string, err error) {
	const query = `SELECT id || '/' || coalesce(pg_relation_filenode(id::oid), 0) FROM (` + findTable + `) t(id)`
	namespace, name := splitName(s.rename.Target(table))
	err = s.pool.QueryRow(ctx, query, namespace, name).Scan(&storage)
	if errors.Is(err, pgx.ErrNoRows) {
		return "", nil
	}
	return storage, classify(err)
}

// Has implements [sink.Tracker].
func (s *Sink) Has(ctx context.Context, table, column string) (bool, error) {
	return s.catalog.Has(ctx, s.rename.Target(table), column)
}
