package postgres

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

const (
	// Fewer new rows gain too little from plain inserts to risk writing twice.
	minFreshRows = 50
	// The protocol's limits for one query. Some room is left for its framing.
	maxParams, maxQueryBytes = math.MaxUint16, 1000 << 20
)

// In order: a commit is on disk before it is acknowledged. A policy that would
// hide a row is an error. A frozen worker loses its locks. And every statement
// goes by primary key, whatever the statistics say.
const writeSettings = `SELECT
  CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END,
  set_config('row_security', '%t', true), set_config('idle_in_transaction_session_timeout', '15s', true),
  set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
  set_config('enable_mergejoin', 'off', true), set_config('jit', 'off', true)`

func beginWrite(policed bool) []query {
	return []query{{sql: "BEGIN ISOLATION LEVEL READ COMMITTED"}, {sql: fmt.Sprintf(writeSettings, policed)}}
}

// A plan is a way to write rows.
type plan struct {
	// newVersions and newRows use plain inserts for what seems new, which cost
	// PostgreSQL half of what upserts do. The primary keys are then the check.
	newVersions, newRows bool
	// tangle is the broken constraint, if any, that calls for [transaction.untangle].
	tangle error
	// trial writes the rows only to see whether that fails.
	trial bool
	// reread is true once the tables have been described anew for this write.
	reread bool
}

// An entry is a row with what is to be written for it.
type entry struct {
	*replica.Row
	table *catalog.Table
	id    []byte
	write replica.Write
	// fresh is true if the row is to be inserted without an upsert.
	fresh bool
	// unfitKey is true for a delete that is left out, as the table cannot have its key.
	unfitKey bool
}

// A transaction is one attempt to write rows, each with its version.
type transaction struct {
	plan
	sink *Sink
	// entries are in the order of their IDs. With one order of locks, two writers cannot deadlock.
	entries []*entry
	// joined is true if all the statements must be one [command].
	joined bool
	conn   *pgxpool.Conn
}

func (s *Sink) newTransaction(ctx context.Context, rows []*replica.Row, p plan) (*transaction, error) {
	tables, err := s.catalog.Ready(ctx, rows)
	if err != nil {
		return nil, err
	}
	t := &transaction{plan: p, sink: s, entries: make([]*entry, len(rows)), joined: s.env.Transactional}
	ids := versionIDs{pipeline: s.env.Pipeline}
	entries := make([]entry, len(rows))
	fresh := 0
	for i, row := range rows {
		e := &entries[i]
		*e = entry{
			Row:   row,
			table: tables[row.Target],
			id:    ids.of(row.Target, row.Path),
			write: row.Fold(replica.Version{}),
		}
		e.fresh = row.BeginsWithInsert() && e.write.Action == replica.Replace
		if e.fresh {
			fresh++
		}
		t.entries[i], t.joined = e, t.joined || len(e.table.Couplings) > 0
	}
	slices.SortFunc(t.entries, func(a, b *entry) int { return bytes.Compare(a.id, b.id) })
	t.newRows = p.newRows && fresh >= minFreshRows
	t.newVersions = p.newVersions && fresh >= minFreshRows && fresh == len(rows)
	for _, e := range t.entries {
		e.fresh = e.fresh && t.newRows
	}
	return t, nil
}

// run takes one round trip if the versions are new, and otherwise two; one more
// if a row may be stale, and one more for patches.
func (t *transaction) run(ctx context.Context) (done bool, err error) {
	t.conn, err = t.sink.pool.Acquire(ctx)
	if err != nil {
		return false, err
	}
	defer func() { t.sink.database.finish(ctx, t.conn, err) }()
	queries, err := t.begin(ctx)
	if err != nil {
		return false, err
	}
	if t.newVersions {
		queries = append(queries, versionQuery(insertVersions, t.entries))
	} else {
		queries, err = t.claim(ctx, queries)
		if err != nil {
			return false, err
		}
	}
	statements, err := statementsOf(t.entries, t.sink.softDelete)
	if err != nil {
		return false, err
	}
	// The key's type may have been widened since it was described, and another worker may have written the row.
	if !t.reread && slices.ContainsFunc(t.entries, func(e *entry) bool { return e.unfitKey }) {
		return false, errOutdated
	}
	// Until an update finds it, a row that must exist counts as missing.
	for _, e := range t.entries {
		e.Missing = e.write.Lacks(false)
	}
	if t.tangle != nil {
		if err := t.untangle(ctx, statements); err != nil || t.lacksRows() {
			return false, err
		}
	}
	rows, err := t.queries(statements)
	if err != nil {
		return false, err
	}
	queries = append(append(queries, rows...), guard(t.tables()...))
	if t.trial || t.lacksRows() {
		if err := send(ctx, t.conn, queries...); err != nil || t.trial || t.lacksRows() {
			return false, err
		}
		queries = nil
	}
	return true, send(ctx, t.conn, append(queries, query{sql: "COMMIT"})...)
}

func (t *transaction) lacksRows() bool {
	return slices.ContainsFunc(t.entries, func(e *entry) bool { return e.Missing })
}

func (t *transaction) tables() (tables []*catalog.Table) {
	for i, e := range t.entries {
		if i == 0 || e.table != t.entries[i-1].table {
			tables = append(tables, e.table)
		}
	}
	return tables
}

// begin returns the queries that begin the transaction. Where policies apply to
// the user, it first makes sure that they still let it reach every row.
func (t *transaction) begin(ctx context.Context) ([]query, error) {
	policed := t.sink.database.policed.Load()
	begin := beginWrite(policed)
	if !policed {
		return begin, nil
	}
	tables := slices.CompactFunc(slices.Clone(t.entries), func(a, b *entry) bool { return a.table == b.table })
	names := newArray(pgtype.TextOID, len(tables), 0)
	for _, e := range tables {
		add(&names, e.table.Stored)
	}
	var refusal error
	const hidden = "SELECT n::int, current_user::text FROM unnest($1::text[]) WITH ORDINALITY u(name, " +
		"n) JOIN pg_class c ON c.oid = to_regclass(name) WHERE " + hidesRows
	err := send(ctx, t.conn, query{sql: hidden, params: [][]byte{names.bytes()}, row: func(values [][]byte) {
		e := tables[integer(values[0])-1]
		refusal = sink.InTable(e.Table, refuse(e.Target, fmt.Sprintf(flaws["policy"], values[1])))
	}})
	return begin, cmp.Or(err, refusal)
}

// queries keeps statements apart where it may, so that a failure shows its table.
func (t *transaction) queries(statements []*statement) ([]query, error) {
	size := 1
	if t.joined {
		size = max(1, len(statements))
	}
	var queries []query
	for group := range slices.Chunk(statements, size) {
		var c command
		for _, s := range group {
			c.add(s)
		}
		q, total := c.query(), 0
		if group[0].table == group[len(group)-1].table {
			q.table = group[0].entries[0].Table
		}
		for _, param := range q.params {
			total += len(param)
		}
		if len(q.params) > maxParams || total > maxQueryBytes {
			return nil, sink.TooLarge(nil, "the write has more columns or bytes than PostgreSQL takes in one statement")
		}
		queries = append(queries, q)
	}
	return queries, nil
}
