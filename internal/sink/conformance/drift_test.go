package conformance

import (
	"errors"
	"fmt"
	"strings"

	"cloud.google.com/go/bigtable"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// These cases are about a source or target that is not as it was, or as expected.
var driftPromises = []promise{
	{"a backlog catches up across a change of type", onSQL, catchesUpAcrossTypes},
	{"a backlog from before a key's type changed lands on the same rows", onSQL, func(f *fixture) {
		before := tableOf("Tags", 1, "Tag", "STRING", "N", "INT64")
		after := tableOf("Tags", 1, "Tag", "BYTES", "N", "INT64")
		f.source.tables = []schema.Table{after}
		last := changeOf(after, tideline.Update, keyOf(after, `"YQ=="`), 2, `{"N":"2"}`)
		f.write(changeOf(before, tideline.Insert, keyOf(before, `"a"`), 1, `{"N":"1"}`), last)
		f.delivered(after, last)
	}},
	{"preparing makes every table, though it gets no row", onSQL, func(f *fixture) {
		f.createUsers("")
		f.source.tables = []schema.Table{tableOf("Users", 1, "Id", "STRING"), tableOf("a b", 1, "Id", "INT64")}
		for i := range 3 {
			f.source.tables = append(f.source.tables, tableOf(fmt.Sprint("Empty", i), 1, "Id", "INT64"))
		}
		for range 2 {
			require.NoError(f, f.open().(sink.Preparer).Prepare(f.ctx))
		}
		require.Equal(f, "Empty0,Empty1,Empty2", f.queryText(
			"SELECT table_name FROM information_schema.tables WHERE table_name LIKE 'Empty%' ORDER BY table_name"))
	}},
	{"a descending key stays descending", []string{"spanner"}, func(f *fixture) {
		table := tableOf("Log", 2, "Host", "STRING", "At", "INT64")
		table.Descending = []string{"At"}
		f.source.tables = []schema.Table{table}
		f.write(changeOf(table, tideline.Insert, keyOf(table, `"a"`, `"1"`), 1, `{}`))
		require.Equal(f, "ASC,DESC", f.queryText("SELECT column_ordering FROM "+
			"information_schema.index_columns WHERE table_name = 'Log' ORDER BY ordinal_position"))
	}},
	{"a row whose ID is no key is listed as such, among the others",
		[]string{"bigtable", "firestore"}, func(f *fixture) {
			f.write(insert(1, 1, user("Ann", "Oslo")), insert(9, 1, user("Bo", "Bern")))
			ids := []string{"01", "1#2", "5x"}
			for _, id := range ids {
				if f.on("bigtable") {
					mutation := bigtable.NewMutation()
					mutation.Set("row", "Name", bigtable.ServerTime, nil)
					require.NoError(f, f.bigtable().Apply(f.ctx, "Users#"+id, mutation))
				} else {
					_, err := f.firestore().Doc("Users/"+id).Set(f.ctx, map[string]string{})
					require.NoError(f, err)
				}
			}
			var keys, strays []string
			for key, err := range f.replica().Keys(f.ctx, users) {
				if stray, ok := errors.AsType[*sink.StrayRow](err); ok {
					strays = append(strays, stray.ID)
				} else {
					keys = append(keys, key.String())
				}
			}
			require.Equal(f, ids, strays)
			require.Equal(f, `{"Id":"1"} {"Id":"9"}`, strings.Join(keys, " "))
		}},
}

func catchesUpAcrossTypes(f *fixture) {
	before := tableOf("Docs", 1, "Id", "INT64", "Body", "STRING", "Title", "BYTES", "Flag", "INT64")
	after := tableOf("Docs", 1, "Id", "INT64", "Body", "BYTES", "Title", "STRING", "Flag", "BOOL")
	f.source.tables = []schema.Table{after}
	// The target has followed the source, where Flag was dropped and added again.
	f.exec(f.pick("CREATE TABLE Docs (Id INT64, Body BYTES(MAX), Title STRING(MAX), Flag BOOL) PRIMARY KEY (Id)",
		`CREATE TABLE "Docs" ("Id" bigint PRIMARY KEY, "Body" bytea, "Title" text, "Flag" boolean)`))
	require.NoError(f, f.check())
	const old = `{"Body":"abcd","Title":"aMOp","Flag":"7"}`
	f.write(changeOf(before, tideline.Insert, userKey(1), 1, old))
	newer := changeOf(after, tideline.Update, userKey(2), 2, `{"Body":"/w=="}`)
	newer.Partial = true
	backlog := []tideline.Change{changeOf(before, tideline.Insert, userKey(2), 1, old), newer}
	f.write(backlog...)
	require.Equal(f, old, string(backlog[0].New), "a sink must not modify its changes")
	require.Equal(f, `{"Body":"YWJjZA==","Title":"hé","Flag":null}`, string(f.lookup(after, userKey(1)).Values))
	require.Equal(f, `{"Body":"/w==","Title":"hé","Flag":null}`, string(f.lookup(after, userKey(2)).Values))

	// It is the target that is out of date when the source still has the type.
	f.source.tables, f.opened = []schema.Table{before}, nil
	f.failsForTable(f.try(changeOf(before, tideline.Insert, userKey(3), 3, old)), "Docs", "change its type")
}
