package postgres

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

const (
	// maxTransactionBytes keeps every array far below PostgreSQL's 1 GB for a value.
	maxTransactionBytes = 64 << 20
	rollbackTimeout     = 5 * time.Second
)

// Without the timeout, a frozen worker keeps its row locks. Every statement
// here goes by primary key; the rest keeps a plan that was cached while a
// table was small from scanning it once it is large.
const writeSettings = `SELECT set_config('idle_in_transaction_session_timeout', '15s', true),
  set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
  set_config('enable_mergejoin', 'off', true), set_config('jit', 'off', true)`

// Write implements [tideline.Sink].
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	// Waiting for a connection before parsing keeps only the changes in memory.
	if err := s.writers.Acquire(ctx, 1); err != nil {
		return classify(err)
	}
	defer s.writers.Release(1)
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
	id    []byte
	write replica.Write
}

// transact writes all the rows, or none if it marks some as missing. It takes
// two round trips, one more if a row may be stale, and one more for patches.
func (s *Sink) transact(ctx context.Context, rows []*replica.Row) (done bool, err error) {
	tables, err := s.catalog.Ready(ctx, rows)
	if err != nil {
		return false, err
	}
	ids := versionIDs{pipeline: s.env.Pipeline}
	entries := make([]*entry, len(rows))
	for i, row := range rows {
		entries[i] = &entry{row, ids.of(row.Target, row.Path), row.Fold(replica.Version{})}
	}
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return false, err
	}
	defer conn.Release()
	defer rollback(ctx, conn.Conn())

	if done, err := s.insertNew(ctx, conn.Conn(), tables, entries); done || err != nil {
		return done, err
	}
	var batch pgx.Batch
	if err := claim(ctx, conn.Conn(), entries, &batch); err != nil {
		return false, err
	}
	patches, err := queueRows(&batch, tables, entries, (*statement).sql)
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

func begin() *pgx.Batch {
	batch := new(pgx.Batch)
	batch.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
	batch.Queue(writeSettings)
	return batch
}

// rollback ends an open transaction. If it cannot, the pool drops the connection.
func rollback(ctx context.Context, conn *pgx.Conn) {
	if conn.PgConn().TxStatus() != 'I' {
		ctx, cancel := context.WithTimeout(ctx, rollbackTimeout)
		defer cancel()
		_, _ = conn.Exec(ctx, "ROLLBACK")
	}
}

// queueRows queues the rows' statements, and reports whether any row may turn
// out to be missing.
func queueRows(batch *pgx.Batch, tables map[string]*catalog.Table, entries []*entry, sql func(*statement) string) (patches bool, err error) {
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
			if len(statements) == 0 { // most writes are one statement
				s.reserve(len(entries))
			}
			i, statements = len(statements), append(statements, s)
		}
		if err := statements[i].add(e.Key, e.write.Cells); e.write.Action == replica.Delete && sink.IsBadChange(err) {
			continue // the target cannot have that key
		} else if err != nil {
			return false, err
		}
		statements[i].rows = append(statements[i].rows, e.Row)
	}
	for _, s := range statements {
		query := batch.Queue(sql(s), s.arguments()...)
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
