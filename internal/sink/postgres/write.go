package postgres

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

const (
	// maxTransactionBytes keeps every array far below PostgreSQL's 1 GB for a value.
	maxTransactionBytes = 64 << 20
	sweepRows           = 5000
	rollbackTimeout     = 5 * time.Second
)

// Without the timeout, a frozen worker keeps its row locks. Every statement
// here goes by primary key; the rest keeps a plan that was cached while a
// table was small from scanning it once it is large.
const writeSettings = `SELECT set_config('idle_in_transaction_session_timeout', '15s', true),
  set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
  set_config('enable_mergejoin', 'off', true), set_config('jit', 'off', true)`

const (
	upsertVersions = `INSERT INTO ` + schema.VersionsTable + ` AS v (digest, commit_ns, first_ns, applied, deleted_at)
SELECT d, c, f, a, CASE WHEN gone THEN now() END
FROM unnest($1::bytea[], $2::bigint[], $3::bigint[], $4::text[], $5::boolean[]) u(d, c, f, a, gone)
ON CONFLICT (digest) DO UPDATE
SET commit_ns = excluded.commit_ns, first_ns = excluded.first_ns, applied = excluded.applied, deleted_at = excluded.deleted_at`

	// claimVersions locks every version, whether or not its condition holds,
	// and returns those that it advanced.
	claimVersions = upsertVersions + " WHERE v.commit_ns < excluded.first_ns RETURNING digest"

	readVersions = "SELECT digest, commit_ns, applied FROM " + schema.VersionsTable + " WHERE digest = ANY ($1::bytea[])"

	sweepVersions = `DELETE FROM ` + schema.VersionsTable + ` WHERE digest = ANY (array(
SELECT digest FROM ` + schema.VersionsTable + ` WHERE deleted_at < now() - make_interval(days => $1) LIMIT $2 FOR UPDATE SKIP LOCKED))`
)

// Write implements [tideline.Sink].
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	err := replica.Apply(ctx, s.env.Source, s.rename, changes, func(ctx context.Context, rows []*replica.Row) (left []*replica.Row, err error) {
		for _, run := range replica.Split(rows, maxTransactionBytes, (*replica.Row).Size) {
			done, err := s.transact(ctx, run)
			if hasCode(err, undefinedTable, undefinedColumn) {
				s.catalog.Forget()
				done, err = s.transact(ctx, run)
			}
			if err != nil {
				return nil, classify(err)
			}
			if !done {
				left = append(left, run...)
			}
		}
		return left, nil
	})
	if err == nil && len(changes) > 0 {
		s.sweeper.Start(s.env.Pipeline, s.sweep)
	}
	return err
}

// An entry is a row with what is to be written for it.
type entry struct {
	*replica.Row
	digest replica.Digest
	write  replica.Write
}

// transact writes all the rows, or none if it marks some as missing. It takes
// two round trips, one more if a row may be stale, and one more for patches.
func (s *Sink) transact(ctx context.Context, rows []*replica.Row) (done bool, err error) {
	tables, err := s.catalog.Ready(ctx, rows)
	if err != nil {
		return false, err
	}
	entries := make([]*entry, len(rows))
	for i, row := range rows {
		entries[i] = &entry{row, replica.DigestOf(s.env.Pipeline, row.Target, row.Path), row.Fold(replica.Version{})}
	}
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return false, err
	}
	defer conn.Release()
	defer rollback(ctx, conn.Conn())

	var batch pgx.Batch
	if err := claim(ctx, conn.Conn(), entries, &batch); err != nil {
		return false, err
	}
	patches, err := queueRows(&batch, tables, entries)
	if err != nil {
		return false, err
	}
	if patches {
		if err := conn.SendBatch(ctx, &batch).Close(); err != nil {
			return false, err
		}
		if slices.ContainsFunc(rows, func(row *replica.Row) bool { return row.Missing }) {
			return false, nil
		}
		batch = pgx.Batch{}
	}
	batch.Queue("COMMIT")
	return true, conn.SendBatch(ctx, &batch).Close()
}

// rollback ends an open transaction. If it cannot, the pool drops the connection.
func rollback(ctx context.Context, conn *pgx.Conn) {
	if conn.PgConn().TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(ctx, rollbackTimeout)
		defer cancel()
		_, _ = conn.Exec(ctx, "ROLLBACK")
	}
}

// claim begins a transaction and locks the rows' versions. Usually all of a
// row's changes are new, and one upsert both proves that and records them.
// Other rows are folded again, and their versions are queued in next.
func claim(ctx context.Context, conn *pgx.Conn, entries []*entry, next *pgx.Batch) error {
	contested := make(map[replica.Digest]*entry, len(entries))
	for _, e := range entries {
		contested[e.digest] = e
	}
	var batch pgx.Batch
	batch.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
	batch.Queue(writeSettings)
	// With one order of locks, two writers cannot deadlock.
	ordered := slices.SortedFunc(slices.Values(entries), func(a, b *entry) int { return bytes.Compare(a.digest[:], b.digest[:]) })
	batch.Queue(claimVersions, versionArrays(ordered)...).Query(func(rows pgx.Rows) error {
		var digest pgtype.DriverBytes
		_, err := pgx.ForEachRow(rows, []any{&digest}, func() error {
			delete(contested, replica.Digest(digest))
			return nil
		})
		return err
	})
	if err := conn.SendBatch(ctx, &batch).Close(); err != nil || len(contested) == 0 {
		return err
	}
	var digests [][]byte
	for _, e := range contested {
		digests = append(digests, e.digest[:])
	}
	stored, err := versions(ctx, conn, digests)
	if err != nil {
		return err
	}
	var advanced []*entry
	for digest, e := range contested {
		if e.write = e.Fold(stored[digest]); e.write.Action != replica.Skip {
			advanced = append(advanced, e)
		}
	}
	if len(advanced) > 0 {
		next.Queue(upsertVersions, versionArrays(advanced)...)
	}
	return nil
}

func versionArrays(entries []*entry) []any {
	n := len(entries)
	digests, commits, firsts, applied, deleted := make([][]byte, n), make([]int64, n), make([]int64, n), make([]string, n), make([]bool, n)
	for i, e := range entries {
		digests[i], commits[i], firsts[i] = e.digest[:], e.write.Version.Time.UnixNano(), e.Earliest().UnixNano()
		applied[i], deleted[i] = string(e.write.Version.Applied), e.write.Action == replica.Delete
	}
	return []any{digests, commits, firsts, applied, deleted}
}

func versions(ctx context.Context, conn *pgx.Conn, digests [][]byte) (map[replica.Digest]replica.Version, error) {
	rows, err := conn.Query(ctx, readVersions, digests)
	if err != nil {
		return nil, err
	}
	stored := make(map[replica.Digest]replica.Version, len(digests))
	var digest []byte
	var nanoseconds int64
	var applied string
	_, err = pgx.ForEachRow(rows, []any{&digest, &nanoseconds, &applied}, func() error {
		stored[replica.Digest(digest)] = replica.Version{Time: time.Unix(0, nanoseconds).UTC(), Applied: replica.Applied(applied)}
		return nil
	})
	return stored, err
}

// queueRows queues the rows' statements, and reports whether any row may turn
// out to be missing.
func queueRows(batch *pgx.Batch, tables map[string]*catalog.Table, entries []*entry) (patches bool, err error) {
	var statements []*statement
	for _, e := range entries {
		// Until an update finds it, a row that must exist counts as missing.
		e.Missing = e.write.Lacks(false)
		patches = patches || e.Missing
		if e.write.Action == replica.Skip || e.write.Action == replica.Rebuild {
			continue
		}
		table := tables[e.Target]
		i := slices.IndexFunc(statements, func(s *statement) bool { return s.fits(table, e.write) })
		if i < 0 {
			s, err := newStatement(table, e.write.Action, e.Key, e.write.Cells)
			if err != nil {
				return false, err
			}
			i, statements = len(statements), append(statements, s)
		}
		if err := statements[i].add(e.Key, e.write.Cells); err != nil {
			return false, err
		}
		statements[i].rows = append(statements[i].rows, e.Row)
	}
	for _, s := range statements {
		query := batch.Queue(s.sql(), s.arguments()...)
		if s.action == replica.Patch {
			query.Query(func(rows pgx.Rows) error {
				var n int64
				_, err := pgx.ForEachRow(rows, []any{&n}, func() error { s.rows[n-1].Missing = false; return nil })
				return err
			})
		}
	}
	return patches, nil
}

func (s *Sink) sweep(ctx context.Context) error {
	for {
		removed, err := s.pool.Exec(ctx, sweepVersions, replica.TombstoneDays, sweepRows)
		if err != nil || removed.RowsAffected() < sweepRows {
			return classify(err)
		}
	}
}
