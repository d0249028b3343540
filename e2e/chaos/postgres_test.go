package chaos_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

const itemsDDL = `
CREATE TABLE items (id bigint PRIMARY KEY, n bigint, tie bigint, a text, b text);
CREATE TABLE items2 (LIKE items INCLUDING ALL);`

// One trigger records every state that a row takes, and another has the moods.
// That one runs at the commit, so that a write which it delays can land after its
// sender gave up. Sequences count, as a rollback does not undo them. A limited
// server takes the writes that begin in the first fifth of each half second.
var moodsDDL = `
CREATE TABLE history (serial bigserial, name text, id bigint, state jsonb);
CREATE TABLE moods (counter text, name text, ids bigint[], code text, delay float8, limited boolean, once boolean,
  accepts boolean);

CREATE FUNCTION remember() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  INSERT INTO history (name, id, state) VALUES (TG_TABLE_NAME, coalesce(NEW.id, OLD.id),
    CASE WHEN TG_OP <> 'DELETE' THEN ` + audit.PostgresState("NEW") + ` END);
  RETURN NULL;
END $$;

CREATE FUNCTION misbehave() RETURNS trigger LANGUAGE plpgsql AS $$ DECLARE m moods; BEGIN
  FOR m IN SELECT * FROM moods WHERE current_setting('application_name') = 'tideline'
      AND name IN ('', TG_TABLE_NAME) AND (ids IS NULL OR coalesce(NEW.id, OLD.id) = ANY (ids)) LOOP
    CONTINUE WHEN m.limited AND extract(epoch FROM transaction_timestamp()) % 0.5 < 0.1;
    CONTINUE WHEN nextval(m.counter) > 1 AND m.once;
    IF m.code <> '' THEN RAISE EXCEPTION 'chaos' USING ERRCODE = m.code, TABLE = TG_TABLE_NAME,
      SCHEMA = TG_TABLE_SCHEMA; END IF;
    BEGIN
      PERFORM pg_sleep_until(transaction_timestamp() + m.delay * interval '1 second');
    EXCEPTION WHEN query_canceled THEN
      IF NOT m.accepts THEN RAISE; END IF;
    END;
  END LOOP;
  RETURN NULL;
END $$;`

const triggersDDL = `
CREATE TRIGGER remember AFTER INSERT OR UPDATE OR DELETE ON %[1]s FOR EACH ROW EXECUTE FUNCTION remember();
CREATE CONSTRAINT TRIGGER misbehave AFTER INSERT OR UPDATE OR DELETE ON %[1]s INITIALLY DEFERRED
  FOR EACH ROW EXECUTE FUNCTION misbehave();`

// cannot_connect_now, check_violation and insufficient_privilege.
var sqlStates = map[tideline.ErrorClass]string{
	tideline.Transient:     "57P03",
	tideline.BadChange:     "23514",
	tideline.NeedsOperator: "42501",
}

const tooManyConnections = "53300"

// postgres is a PostgreSQL server of one run's own.
type postgres struct {
	pool           *pgxpool.Pool
	tables         []string
	moods, written atomic.Int64
}

func openPostgres(r *run) target {
	server, err := devstack.StartPostgres(r.T.Context())
	require.NoError(r.T, err)
	r.T.Cleanup(server.Stop)
	pool, err := pgxpool.New(r.T.Context(), server.URL)
	require.NoError(r.T, err)
	r.T.Cleanup(pool.Close)
	ddl := itemsDDL + moodsDDL
	if r.plan.workload.Bank {
		ddl = audit.PostgresBank + moodsDDL
	}
	for _, table := range r.plan.tables() {
		ddl += fmt.Sprintf(triggersDDL, table)
	}
	_, err = pool.Exec(r.T.Context(), ddl)
	require.NoError(r.T, err)
	r.Settings.Sink = tideline.SinkConfig{
		Type:          "postgres",
		URL:           server.URL,
		AllowTriggers: []string{"remember", "misbehave"},
	}
	return &postgres{pool: pool, tables: r.plan.tables()}
}

func (s *postgres) begin(m mood) (met func() bool, lift func() error, err error) {
	ctx := context.Background()
	code, delay := sqlStates[m.class], m.delay()
	switch {
	case m.limited:
		code = tooManyConnections
	case m.accepts:
		code, delay = "", mood{stalls: true}.delay()
	}
	counter := fmt.Sprint("met", s.moods.Add(1))
	if _, err := s.pool.Exec(ctx, "CREATE SEQUENCE "+counter); err != nil {
		return nil, nil, err
	}
	_, err = s.pool.Exec(ctx, "INSERT INTO moods VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
		counter, m.table, m.ids, code, delay.Seconds(), m.limited, m.once, m.accepts)
	if err == nil && m.scope == allWrites && code == sqlStates[tideline.Transient] { // an outage drops connections too
		_, err = s.pool.Exec(ctx,
			"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'tideline'")
	}
	met = func() (called bool) {
		return s.pool.QueryRow(ctx, "SELECT is_called FROM "+counter).Scan(&called) == nil && called
	}
	return met, func() error {
		_, err := s.pool.Exec(ctx, "DELETE FROM moods WHERE counter = $1", counter)
		return err
	}, err
}

// contents reads the history and the tables in one snapshot.
func (s *postgres) contents() (contents, error) {
	type row struct {
		Table, ID string
		State     simulator.Row
		Serial    *int64
	}
	selects := []string{"SELECT name, id::text, state, serial FROM history"}
	for _, table := range s.tables {
		selects = append(selects,
			fmt.Sprintf("SELECT '%s', id::text, %s, NULL FROM %[1]s r", table, audit.PostgresState("r")))
	}
	query, err := s.pool.Query(context.Background(), strings.Join(selects, " UNION ALL ")+" ORDER BY serial")
	if err != nil {
		return nil, err
	}
	rows, err := pgx.CollectRows(query, pgx.RowToStructByPos[row])
	got := replica{history: make(map[string][]simulator.Row), rows: audit.Rows{}}
	for _, r := range rows {
		key := audit.Key(r.Table, r.ID)
		if r.Serial == nil {
			got.rows.Add(r.Table, r.State)
		} else {
			got.history[key] = append(got.history[key], audit.WithoutNulls(r.State))
		}
	}
	s.written.Store(int64(len(rows) - len(got.rows)))
	return got, err
}

func (s *postgres) writes() int { return int(s.written.Load()) }

func (s *postgres) read() (audit.Rows, error) {
	return audit.ReadPostgres(context.Background(), s.pool, s.tables...)
}

func (s *postgres) remove(row rowName) error {
	_, err := s.pool.Exec(context.Background(), "DELETE FROM "+row.table+" WHERE id::text = $1", row.id)
	return err
}
