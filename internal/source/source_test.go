package source_test

import (
	"context"
	"encoding/json"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

var (
	emulator  *devstack.Spanner
	databases atomic.Int64
)

func TestMain(m *testing.M) { devstack.RunWithSpanner(m, &emulator) }

// The key of orders is not in column order, and "group" is a keyword.
var shop = map[schema.Dialect][]string{
	schema.GoogleSQL: {
		"CREATE TABLE orders (id INT64, region STRING(MAX), total INT64, " +
			"`group` STRING(MAX), twice INT64 AS (total * 2) STORED) PRIMARY KEY (region, id)",
		"CREATE TABLE tags (name STRING(MAX)) PRIMARY KEY (name)",
		"CREATE TABLE sharded (id INT64 NOT NULL, shard INT64 NOT NULL AS (MOD(id, " +
			"4)) STORED, note STRING(MAX)) PRIMARY KEY (shard, id)",
		"CREATE INDEX by_total ON orders (total)",
		"CREATE VIEW names SQL SECURITY INVOKER AS SELECT tags.name FROM tags",
		"CREATE SCHEMA sales",
		"CREATE TABLE sales.orders (code STRING(MAX), paid BOOL) PRIMARY KEY (code)",
		"CREATE TABLE tideline_versions (id INT64) PRIMARY KEY (id)",
		"CREATE CHANGE STREAM Everything FOR ALL OPTIONS (retention_period = '3d')",
		"CREATE CHANGE STREAM listed FOR orders(total), sharded(), tags",
		"CREATE CHANGE STREAM idle",
	},
	schema.PostgreSQL: {
		`CREATE TABLE orders (id bigint, region varchar, total bigint, "group" varchar, ` +
			`twice bigint GENERATED ALWAYS AS (total * 2) STORED, PRIMARY KEY (region, id))`,
		"CREATE TABLE tags (name varchar PRIMARY KEY)",
		"CREATE TABLE sharded (id bigint NOT NULL, shard bigint NOT NULL GENERATED ALWAYS AS (MOD(id, " +
			"4)) STORED, note varchar, PRIMARY KEY (shard, id))",
		"CREATE INDEX by_total ON orders (total)",
		"CREATE VIEW names SQL SECURITY INVOKER AS SELECT tags.name FROM tags",
		"CREATE SCHEMA sales",
		"CREATE TABLE sales.orders (code varchar PRIMARY KEY, paid boolean)",
		"CREATE TABLE tideline_versions (id bigint PRIMARY KEY)",
		`CREATE CHANGE STREAM "Everything" FOR ALL WITH (retention_period = '3d')`,
		"CREATE CHANGE STREAM listed FOR orders(total), sharded(), tags",
		"CREATE CHANGE STREAM idle",
	},
}

type fixture struct {
	*testing.T
	name    string
	dialect schema.Dialect
	client  *spanner.Client
}

func newFixture(t *testing.T, dialect schema.Dialect, ddl ...string) *fixture {
	name, err := emulator.CreateDatabase(t.Context(), fmt.Sprint("db", databases.Add(1)), dialect, ddl...)
	require.NoError(t, err)
	client, err := emulator.Client(t.Context(), name)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return &fixture{t, name, dialect, client}
}

func inBothDialects(t *testing.T, test func(*fixture)) {
	for dialect, ddl := range shop {
		t.Run(string(dialect), func(t *testing.T) { test(newFixture(t, dialect, ddl...)) })
	}
}

func (f *fixture) open(config tideline.Source) *source.Database {
	config.Database = f.name
	db, err := source.Open(f.Context(), config)
	require.NoError(f, err)
	f.Cleanup(db.Close)
	return db
}

func (f *fixture) apply(mutations ...*spanner.Mutation) time.Time {
	at, err := f.client.Apply(f.Context(), mutations)
	require.NoError(f, err)
	return at
}

func (f *fixture) table(db *source.Database, name string) schema.Table {
	tables, err := db.TablesAt(f.Context(), time.Time{}, name)
	require.NoError(f, err)
	require.Len(f, tables, 1)
	return tables[0]
}

func order(region string, id, total int) *spanner.Mutation {
	return spanner.InsertOrUpdate("orders", []string{"region", "id", "total"}, []any{region, id, total})
}

func key(table schema.Table, values ...string) (key tideline.Key) {
	for i, column := range table.KeyColumns() {
		key = append(key, tideline.KeyPart{Column: column, Value: json.RawMessage(values[i])})
	}
	return key
}

func collect(rows *[]string) source.Visit {
	return func(c rowcodec.Change) error {
		*rows = append(*rows, c.Key.String()+string(c.New))
		return nil
	}
}

func TestTablesAreExactlyThoseWatchedAndIncluded(t *testing.T) {
	inBothDialects(t, func(f *fixture) {
		describe := func(config tideline.Source) (described []string) {
			tables, err := f.open(config).Tables(f.Context())
			require.NoError(f, err)
			for _, table := range tables {
				described = append(described, fmt.Sprintf("{%s %v %v}", table.Name, table.Columns, table.PrimaryKey))
			}
			return described
		}
		require.Equal(f, []string{
			"{orders [{id INT64} {region STRING} {total INT64} {group STRING}] [region id]}",
			"{sales.orders [{code STRING} {paid BOOL}] [code]}",
			"{sharded [{id INT64} {shard INT64} {note STRING}] [shard id]}",
			"{tags [{name STRING}] [name]}",
		}, describe(tideline.Source{Stream: "everything"}))
		require.Equal(f, []string{
			"{orders [{id INT64} {region STRING} {total INT64}] [region id]}",
			"{sharded [{id INT64} {shard INT64}] [shard id]}",
			"{tags [{name STRING}] [name]}",
		}, describe(tideline.Source{Stream: "listed"}))
		require.Equal(f, []string{"{orders [{id INT64} {region STRING} {group STRING}] [region id]}"},
			describe(tideline.Source{
				Stream:  "Everything",
				Tables:  tideline.Filter{Include: []string{"ORDERS", "tags"}, Exclude: []string{"Tags"}},
				Columns: map[string]tideline.Filter{"Orders": {Exclude: []string{"TOTAL", "id"}}},
			}))
		require.Empty(f, describe(tideline.Source{Stream: "idle"}))
	})
}

func TestATableNamesTheDeliveredTablesThatItDependsOn(t *testing.T) {
	for dialect, ddl := range map[schema.Dialect][]string{
		schema.GoogleSQL: {
			"CREATE TABLE users (id INT64, boss INT64, FOREIGN KEY (boss) REFERENCES users (id)) PRIMARY KEY (id)",
			"CREATE TABLE hidden (id INT64) PRIMARY KEY (id)",
			"CREATE SCHEMA sales",
			"CREATE TABLE sales.items (id INT64, code INT64) PRIMARY KEY (id)",
			"CREATE TABLE sales.parts (id INT64, n INT64) PRIMARY KEY (id, n), INTERLEAVE IN PARENT sales.items",
			`CREATE TABLE carts (id INT64, n INT64, item INT64, FOREIGN KEY (item) REFERENCES sales.items (code),
				FOREIGN KEY (n) REFERENCES hidden (id),
				FOREIGN KEY (item) REFERENCES users (id)) PRIMARY KEY (id, n DESC), INTERLEAVE IN PARENT users`,
		},
		schema.PostgreSQL: {
			"CREATE TABLE users (id bigint PRIMARY KEY, boss bigint, FOREIGN KEY (boss) REFERENCES users (id))",
			"CREATE TABLE hidden (id bigint PRIMARY KEY)",
			"CREATE SCHEMA sales",
			"CREATE TABLE sales.items (id bigint PRIMARY KEY, code bigint)",
			"CREATE TABLE sales.parts (id bigint, n bigint, PRIMARY KEY (id, n)) INTERLEAVE IN PARENT sales.items",
			`CREATE TABLE carts (id bigint, n bigint, item bigint, FOREIGN KEY (item) REFERENCES sales.items (code),
				FOREIGN KEY (n) REFERENCES hidden (id),
				PRIMARY KEY (id, n)) INTERLEAVE IN PARENT users`,
		},
	} {
		t.Run(string(dialect), func(t *testing.T) {
			f := newFixture(t, dialect, append(ddl, "CREATE CHANGE STREAM s FOR ALL")...)
			db := f.open(tideline.Source{Stream: "s", Tables: tideline.Filter{Exclude: []string{"hidden"}}})
			require.Equal(t, []string{"sales.items", "users"}, f.table(db, "carts").References)
			require.Equal(t, []string{"sales.items"}, f.table(db, "sales.parts").References)
			require.Empty(t, f.table(db, "users").References)
			if dialect == schema.GoogleSQL { // the other has no descending keys
				require.Equal(t, []string{"n"}, f.table(db, "carts").Descending)
			}
		})
	}
}

func TestAStreamIsDescribedOrTheOthersAreNamed(t *testing.T) {
	inBothDialects(t, func(f *fixture) {
		stream, err := f.open(tideline.Source{Stream: "everything"}).Stream(f.Context())
		require.NoError(f, err)
		require.Equal(f, "Everything", stream.Name)
		require.Equal(f, f.dialect, stream.Form.Dialect)
		require.Equal(f, 72*time.Hour, stream.Retention)
		require.Empty(f, stream.Omits)
		require.Equal(f, source.OldAndNewValues, stream.Capture)

		require.NoError(f, emulator.UpdateDDL(f.Context(), f.name, stream.CaptureNewRow()))
		stream, err = f.open(tideline.Source{Stream: "everything"}).Stream(f.Context())
		require.NoError(f, err)
		require.Equal(f, source.NewRowAndOldValues, stream.Capture)

		stream, err = f.open(tideline.Source{Stream: "listed"}).Stream(f.Context())
		require.NoError(f, err)
		require.Equal(f, 7*24*time.Hour, stream.Retention, "of a stream that sets none")

		stream, err = f.open(tideline.Source{Stream: "x' OR '1' = '1"}).Stream(f.Context())
		require.ErrorIs(f, err, source.ErrNoStream)
		require.ElementsMatch(f, []string{"Everything", "listed", "idle"}, stream.Others)
	})
}

func TestARepairReadGivesTheWholeRowOrItsAbsence(t *testing.T) {
	inBothDialects(t, func(f *fixture) {
		db := f.open(tideline.Source{Stream: "Everything"})
		written := f.apply(order("eu", 1, 10),
			spanner.Insert("tags", []string{"name"}, []any{"a"}),
			spanner.Insert("sharded", []string{"id", "note"}, []any{6, "n"}),
			spanner.Insert("sales.orders", []string{"code", "paid"}, []any{"c", true}))
		expect := func(op tideline.Op, values, table string, parts ...string) {
			f.Helper()
			wanted := key(f.table(db, table), parts...)
			rows, err := db.ReadRows(f.Context(), table, []tideline.Key{wanted})
			require.NoError(f, err)
			row := rows[0]
			require.Equal(f, []any{table, wanted, op, values, true},
				[]any{row.Table, row.Key, row.Op, string(row.New), row.Snapshot})
			require.False(f, row.CommitTime.Before(written))
		}
		expect(tideline.Insert, `{"group":null,"total":"10"}`, "orders", `"1"`, `"eu"`)
		expect(tideline.Delete, "", "orders", `"2"`, `"eu"`)
		expect(tideline.Insert, "{}", "tags", `"a"`)
		expect(tideline.Insert, `{"note":"n"}`, "sharded", `"6"`, `"2"`)
		expect(tideline.Insert, `{"paid":true}`, "sales.orders", `"c"`)

		require.NoError(f,
			emulator.UpdateDDL(f.Context(), f.name, "ALTER TABLE orders DROP COLUMN "+f.dialect.Quote("group")))
		expect(tideline.Insert, `{"total":"10"}`, "orders", `"1"`, `"eu"`)

		_, err := db.ReadRows(f.Context(), "gone", nil)
		require.Equal(f, tideline.BadChange, sink.Classify(err).Class)
	})
}

func TestRowsReadTogetherComeInTheKeysOrderHoweverTheKeysAreSpelled(t *testing.T) {
	f := newFixture(t, schema.GoogleSQL, shop[schema.GoogleSQL]...)
	db := f.open(tideline.Source{Stream: "listed"})
	f.apply(order("eu", 1, 10), order("eu", 2, 20), order("eu", 3, 30))
	orders := f.table(db, "orders")
	for _, two := range []string{`"2"`, `"02"`} {
		var keys []tideline.Key
		for _, id := range []string{`"3"`, `"9"`, two, `"1"`} {
			keys = append(keys, key(orders, id, `"eu"`))
		}
		rows, err := db.ReadRows(t.Context(), "orders", keys)
		require.NoError(t, err)
		var got []string
		for _, row := range rows {
			got = append(got, string(row.Op)+string(row.New))
		}
		require.Equal(t,
			[]string{`insert{"total":"30"}`, "delete", `insert{"total":"20"}`, `insert{"total":"10"}`}, got)
	}
}

func TestEveryKindOfKeyIsPagedThroughAndFoundAgain(t *testing.T) {
	f := newFixture(t, schema.GoogleSQL,
		"CREATE TABLE t (a STRING(MAX), b INT64, c FLOAT64, d BOOL, e BYTES(MAX), "+
			"f DATE, g TIMESTAMP, h NUMERIC) PRIMARY KEY (b DESC, a, c, d, e, f, g, h)",
		"CREATE TABLE singleton (v INT64) PRIMARY KEY ()",
		"CREATE CHANGE STREAM s FOR ALL")
	_, err := f.client.ReadWriteTransaction(f.Context(),
		func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
			_, err := txn.Update(ctx, spanner.NewStatement(`INSERT INTO t (a, b, c, d, e, f, g, h) VALUES
			(NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
			('', 0, 0, false, b'', DATE '0001-01-01', TIMESTAMP '0001-01-01T00:00:00Z', 0),
			('é"', 9223372036854775807, 0.1, true, b'\xff', DATE '2026-12-01',
				TIMESTAMP '2026-12-01T01:02:03.000456Z', NUMERIC '1.50'),
			('x', 1, CAST('-inf' AS FLOAT64), NULL, NULL, NULL, NULL, NULL)`))
			return err
		})
	require.NoError(t, err)
	f.apply(spanner.Insert("singleton", []string{"v"}, []any{7}))
	db := f.open(tideline.Source{Stream: "s"})

	for name, rows := range map[string]int{"t": 4, "singleton": 1} {
		seen := make(map[string]bool)
		var last tideline.Key
		for range rows + 1 {
			require.NoError(t,
				db.Page(t.Context(), f.table(db, name), last, 1, time.Time{}, func(c rowcodec.Change) error {
					require.False(t, seen[c.Key.String()], "%s came twice", c.Key)
					last, seen[c.Key.String()] = c.Key, true
					again, err := db.ReadRows(t.Context(), name, []tideline.Key{c.Key})
					require.NoError(t, err)
					require.Equal(t, []any{tideline.Insert, c.Key, c.New},
						[]any{again[0].Op, again[0].Key, again[0].New})
					return nil
				}))
		}
		require.Len(t, seen, rows)
		count, err := db.Count(t.Context(), name)
		require.NoError(t, err)
		require.EqualValues(t, rows, count)
	}
}

func TestLookupReadsAtExactlyTheGivenTime(t *testing.T) {
	inBothDialects(t, func(f *fixture) {
		db := f.open(tideline.Source{Stream: "listed"})
		f.apply(order("eu", 1, 10))
		updated := f.apply(order("eu", 1, 11))
		orders := f.table(db, "orders")
		var rows []string
		for _, at := range []time.Time{updated.Add(-time.Nanosecond), updated} {
			_, err := db.Lookup(f.Context(), orders,
				[]tideline.Key{key(orders, `"1"`, `"eu"`), key(orders, `"2"`, `"eu"`)}, at, collect(&rows))
			require.NoError(f, err)
		}
		require.Equal(f,
			[]string{`{"id":"1","region":"eu"}{"total":"10"}`, `{"id":"1","region":"eu"}{"total":"11"}`}, rows)
	})
}

func TestAnotherClientReadsStoredChunksAfterTheirMakerHasGone(t *testing.T) {
	inBothDialects(t, func(f *fixture) {
		at := f.apply(order("eu", 1, 10), spanner.Insert("sales.orders", []string{"code"}, []any{"c"}))
		f.apply(order("eu", 1, 11), order("eu", 2, 20))
		maker := f.open(tideline.Source{Stream: "Everything"})
		var chunks []schema.Chunk
		for _, name := range []string{"orders", "sales.orders"} {
			cut, err := maker.Chunks(f.Context(), f.table(maker, name), at)
			require.NoError(f, err)
			chunks = append(chunks, cut...)
		}
		maker.Close()
		stored, err := json.Marshal(chunks)
		require.NoError(f, err)
		chunks = nil
		require.NoError(f, json.Unmarshal(stored, &chunks))

		var rows []string
		for _, chunk := range chunks {
			require.NoError(f, f.open(tideline.Source{}).ReadChunk(f.Context(), chunk, collect(&rows)))
		}
		require.Equal(f,
			[]string{`{"id":"1","region":"eu"}{"group":null,"total":"10"}`, `{"code":"c"}{"paid":null}`}, rows)
	})
}
