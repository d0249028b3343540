package conformance

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/samples"
)

var valuePromises = []promise{
	{"every type arrives exactly", onAll, everyType},
	{"keys of every type are found again", onTables, func(f *fixture) {
		table := tableOf("Keys", 8, "B", "BOOL", "I", "INT64", "F", "FLOAT64", "N", "NUMERIC",
			"Y", "BYTES", "D", "DATE", "T", "TIMESTAMP", "U", "UUID", "V", "STRING")
		key := keyOf(table, `true`, `"-7"`, `1e-07`, `"1.5"`, `"/+8="`, `"2026-12-01"`,
			`"2026-12-01T10:20:30.5Z"`, `"6f1c2b9e-8a47-4c1d-9f3a-0b5d7e2c4a10"`)
		later := changeOf(table, tideline.Update, key, 2, `{"V":"b"}`)
		later.Partial = true
		f.write(changeOf(table, tideline.Insert, key, 1, `{"V":"a"}`))
		f.write(later)
		f.delivered(table, later)
		f.write(changeOf(table, tideline.Delete, key, 3, ""))
		f.delivered(table)
	}},
	{"keys that look alike stay apart", onAll, lookalikeKeys},
	{"awkward names stay text", onAll, awkwardNames},
	{"an over-long key is a bad change", onTables, func(f *fixture) {
		table := tableOf("Long", 1, "K", "STRING")
		text := planted
		for len(text) < 9000 { // PostgreSQL compresses an index entry, if it can
			sum := sha256.Sum256([]byte(text))
			text += base64.RawURLEncoding.EncodeToString(sum[:])
		}
		long := keyOf(table, quoted(text))
		fitting := changeOf(table, tideline.Insert, keyOf(table, quoted(text[:1400])), 1, `{}`)
		f.fails(f.try(changeOf(table, tideline.Insert, long, 1, `{}`)), tideline.BadChange, "key")
		f.write(changeOf(table, tideline.Delete, long, 2, ""), fitting) // what cannot be there needs no deleting
		f.delivered(table, fitting)
		require.False(f, f.lookup(table, long).Found)
	}},
	{"a column of an unknown type holds only its key", onTables, func(f *fixture) {
		table := tableOf("Users", 1, "Id", "INT64", "Name", "STRING", "City", "STRING", "Shape", "GEOGRAPHY")
		f.source.tables = []schema.Table{table}
		f.fails(f.try(changeOf(table, tideline.Insert, userKey(1), 1, `{"Shape":"`+planted+`"}`)),
			tideline.BadChange, `"Shape"`, "GEOGRAPHY")
		good := changeOf(table, tideline.Insert, userKey(2), 1, user("Ann", "Oslo"))
		f.write(good)
		f.delivered(users, good)
	}},
	{"a value that would be changed is a bad change", []string{"postgres", "spanner", "firestore"}, func(f *fixture) {
		refused := map[string][][3]string{
			"postgres": {{"JSON", `"\"\\u0000` + planted + `\""`, "NUL"}, {"ARRAY<STRING>", `["\u0000"]`, "NUL"}},
			"spanner": {
				{"PG_NUMERIC", `"NaN"`, "NaN"}, {"PG_NUMERIC", quoted(strings.Repeat("9", 30)), ""},
				{"PG_NUMERIC", `"0.0000000001"`, "9 decimal"}, {"PG_JSONB", `"[0.12345678901234567890123]"`, "round"},
			},
			"firestore": {{"BYTES", quoted(strings.Repeat("AAAA", 350_000)), "1 MiB"}},
		}
		for i, value := range refused[f.backend] {
			table := tableOf(fmt.Sprint("T", i), 1, "Id", "INT64", "V", value[0])
			f.fails(f.try(changeOf(table, tideline.Insert, userKey(1), 1, `{"V":`+value[1]+`}`)),
				tideline.BadChange, value[2])
		}
	}},
}

// typesTable has a column and an array of each type.
func typesTable() schema.Table {
	table := tableOf("Types", 1, "Id", "INT64")
	table.Columns = append(table.Columns, samples.Columns()...)
	return table
}

func everyType(f *fixture) {
	table := typesTable()
	var changes []tideline.Change
	for row := range samples.Rows {
		values := samples.Row(samples.Columns(), row)
		changes = append(changes, changeOf(table, tideline.Insert, userKey(row), 1, string(values)))
	}
	f.write(changes...)
	f.delivered(table, changes...)
	if f.on(onEvents...) {
		return
	}
	stored := f.lookup(table, userKey(0)).Values
	for _, sample := range samples.All {
		first, _ := stored.Get("One_" + string(sample.Type))
		for _, other := range append([]string{"null"}, sample.Values[1:]...) {
			require.False(f, f.replica().Equal(sample.Type, []byte(other), first), "%s: %s passes for %s",
				sample.Type, first, other)
		}
	}
}

func lookalikeKeys(f *fixture) {
	table := tableOf("Pairs", 2, "A", "STRING", "B", "STRING", "V", "INT64")
	table.PrimaryKey = []string{"B", "A"}
	f.source.tables = []schema.Table{table}
	var changes []tideline.Change
	for i, pair := range [][2]string{
		{"a", ""}, {"a", "null"}, {"a", "%null"}, {"", "a"}, {"", ""}, {"a#b", "c"}, {"a", "b#c"}, {"a%23b", "c"},
		{"a/b/c", "d"}, {".", ".."}, {"__x", "y__"}, {"A", ""}, {"a ", ""}, {"é", "'; --"},
	} {
		changes = append(changes, changeOf(table, tideline.Insert,
			keyOf(table, quoted(pair[0]), quoted(pair[1])), 1, fmt.Sprintf(`{"V":"%d"}`, i)))
	}
	null := changeOf(table, tideline.Insert, keyOf(table, `"a"`, "null"), 1, `{"V":"-1"}`)
	if f.on("postgres", "spanner-pg") {
		f.fails(f.try(null), tideline.BadChange, `"B"`, "NULL")
		require.False(f, f.lookup(table, null.Key).Found)
		f.write(changeOf(table, tideline.Delete, null.Key, 2, ""))
	} else {
		changes = append(changes, null)
	}
	f.write(changes...)
	f.delivered(table, changes...)
}

func awkwardNames(f *fixture) {
	long := strings.Repeat("n", 127)
	tables := []schema.Table{
		tableOf("Order", 1, "Select", "INT64", "From", "STRING", "xmin", "STRING"),
		tableOf("sales.Order", 1, "Select", "INT64", "Group", "STRING"),
		tableOf(long+"a", 1, long+"k", "INT64", long+"a", "STRING", long+"b", "STRING"),
		tableOf(long+"b", 1, long+"k", "INT64", long+"a", "STRING"),
	}
	odd := tableOf("a\"b`c'; DROP TABLE x/ü", 1, "k\"`", "INT64",
		"a.b $1 名前", "STRING", strings.Repeat("é", 40), "STRING")
	switch {
	case f.on(onSpanner...):
		f.fails(f.try(changeOf(odd, tideline.Insert, keyOf(odd, `"1"`), 1, `{}`)),
			tideline.NeedsOperator, "sink.rename")
		odd.Name = "Odd"
		f.fails(f.try(changeOf(odd, tideline.Insert, keyOf(odd, `"1"`), 1, `{}`)), tideline.NeedsOperator, "a name is")
	default:
		tables = append(tables, odd)
	}
	f.source.tables = tables
	var changes []tideline.Change
	for i, table := range tables {
		var cells []string
		for j, column := range table.Columns[1:] {
			cells = append(cells, fmt.Sprintf(`%s:"%d.%d"`, quoted(column.Name), i, j))
		}
		changes = append(changes,
			changeOf(table, tideline.Insert, keyOf(table, `"1"`), 1, "{"+strings.Join(cells, ",")+"}"))
	}
	f.write(changes...)
	if f.on(onEvents...) {
		f.delivered(schema.Table{}, changes...)
		return
	}
	f.opened = nil // another worker must find the same tables
	for i, table := range tables {
		changes[i].Op = tideline.Update
		changes[i].Partial = true
		changes[i].CommitTime = at(2)
		f.write(changes[i])
		f.delivered(table, changes[i])
	}
}
