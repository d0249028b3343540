package source_test

import (
	"fmt"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

func describe(c tideline.Change) string { return fmt.Sprint(c.Op, string(c.New)) }

func TestEveryReadHonoursTheShape(t *testing.T) {
	t.Setenv("TIDELINE_SECRET_K", "key")
	inBothDialects(t, func(f *fixture) {
		grouped := func(id, total int, group string) *spanner.Mutation {
			return spanner.Insert("orders", []string{"region", "id", "total", "group"}, []any{"eu", id, total, group})
		}
		at := f.apply(grouped(1, 42, "a"), grouped(2, 42, "b"), grouped(3, 0, "a"))
		db := f.open(tideline.Source{
			Stream:     "Everything",
			MaskSecret: "k",
			Where:      map[string]string{"Orders": "row.group == 'a' && 42 / row.total == 1"},
			Columns:    map[string]tideline.Filter{"orders": {Exclude: []string{"group"}}},
			Mask:       map[string]map[string]tideline.Mask{"orders": {"total": tideline.MaskHash}},
		})
		orders := f.table(db, "orders")
		require.Equal(f, "[{id INT64} {region STRING} {total STRING}]", fmt.Sprint(orders.Columns))

		read := func(read func(source.Visit) error) (rows []string) {
			require.NoError(f, read(func(c rowcodec.Change) error {
				rows = append(rows, describe(c.Change))
				return nil
			}))
			return rows
		}
		const (
			matching = `insert{"total":"f2991b7ce981d0b5adc5e6a0f31acaeb407bfc21354bbcc31a0c43eaffa83d65"}`
			failing  = `undecided insert{"total":"089c386a9149b5cce5972bfe0f05c8d6e92de22e902457b3a23a69a79f85fa97"}`
		)
		all := []string{matching, "delete", failing}
		require.Equal(f, all, read(func(visit source.Visit) error {
			return db.Page(f.Context(), orders, nil, 10, at, visit)
		}))

		chunks, err := db.Chunks(f.Context(), orders, at)
		require.NoError(f, err)
		for removals, want := range map[bool][]string{false: {matching, failing}, true: all} {
			var rows []string
			for _, chunk := range chunks {
				chunk.Removals = removals
				rows = append(rows, read(func(visit source.Visit) error {
					return db.ReadChunk(f.Context(), chunk, visit)
				})...)
			}
			require.Equal(f, want, rows)
		}

		keys := []tideline.Key{key(orders, `"1"`, `"eu"`), key(orders, `"2"`, `"eu"`), key(orders, `"3"`, `"eu"`)}
		narrow := orders
		narrow.Columns = orders.KeyColumns()
		require.Equal(f, all, read(func(visit source.Visit) error {
			_, err := db.Lookup(f.Context(), narrow, keys, at, visit)
			return err
		}))

		rows, err := db.ReadRows(f.Context(), "orders", keys[:2])
		require.NoError(f, err)
		require.Equal(f, all[:2], []string{describe(rows[0]), describe(rows[1])})
		_, err = db.ReadRows(f.Context(), "orders", keys)
		require.True(f, sink.IsBadChange(err))
		require.ErrorContains(f, err, "source.where.Orders fails on this row")
	})
}

// A backlog can be older than the stream's capture type, or than a column.
func TestAChangeThatLacksTheFiltersColumnsIsJudgedByItsRowAtItsTime(t *testing.T) {
	f := newFixture(t, schema.GoogleSQL, shop[schema.GoogleSQL]...)
	var commits []time.Time
	for _, total := range []int{1, 20, 21, 2, 3} {
		commits = append(commits, f.apply(order("eu", 1, total)))
	}
	require.NoError(t, emulator.UpdateDDL(t.Context(), f.name, "ALTER TABLE orders ADD COLUMN gone BOOL"))
	db := f.open(tideline.Source{
		Stream: "Everything",
		Where:  map[string]string{"orders": "row.total > 10 && row.gone == null"},
	})
	orders := f.table(db, "orders")

	var stream []rowcodec.Change
	for _, at := range commits[1:] {
		stream = append(stream, rowcodec.Change{Change: tideline.Change{
			Table: "orders", Op: tideline.Update, Partial: true, CommitTime: at,
			Key: key(orders, `"1"`, `"eu"`), Columns: orders.KeyColumns(), New: tideline.Values("{}"),
		}})
	}
	stream, err := db.Shape().Apply(stream, false)
	require.NoError(t, err)
	var changes []tideline.Change
	for _, c := range stream {
		changes = append(changes, c.Change)
	}
	changes, err = db.Decide(t.Context(), changes, false)
	require.NoError(t, err)
	var got []string
	for _, c := range changes {
		require.False(t, c.Partial)
		got = append(got, describe(c))
	}
	require.Equal(t, []string{
		`insert{"gone":null,"group":null,"total":"20"}`, `update{"gone":null,"group":null,"total":"21"}`, "delete",
	}, got)
}

func TestWholeRowsHaveTheColumnsThatTheirTableHadAtTheirCommit(t *testing.T) {
	f := newFixture(t, schema.GoogleSQL, shop[schema.GoogleSQL]...)
	db := f.open(tideline.Source{Stream: "Everything", WholeRows: new(true)})
	orders := f.table(db, "orders")
	var changes []tideline.Change
	for total, ddl := range []string{"ADD COLUMN a BOOL", "ADD COLUMN b BOOL", "ADD COLUMN c BOOL"} {
		changes = append(changes, tideline.Change{
			Table: "orders", Op: tideline.Update, Partial: true, CommitTime: f.apply(order("eu", 1, total)),
			Key: key(orders, `"1"`, `"eu"`), Columns: orders.KeyColumns(), New: tideline.Values("{}"),
		})
		require.NoError(t, emulator.UpdateDDL(t.Context(), f.name, "ALTER TABLE orders "+ddl))
	}
	tooOld := changes[0]
	tooOld.CommitTime = tooOld.CommitTime.Add(-2 * time.Hour)
	changes, err := db.Decide(t.Context(), append(changes, tooOld), false)
	require.NoError(t, err)
	for i, c := range changes[:3] {
		total, _ := c.New.Get("total")
		require.Equal(t, fmt.Sprintf(`"%d"`, i), string(total))
		require.Zero(t, c.FilledAt)
	}
	require.Contains(t, string(changes[2].New), `"b":null`)
	require.True(t, changes[3].FilledAt.After(changes[2].CommitTime))
}
