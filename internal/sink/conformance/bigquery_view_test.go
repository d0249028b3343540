package conformance

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// viewIsRight runs the view that the sink made, over the rows that it wrote.
// The engine is the Spanner emulator's, which has the same language as BigQuery.
func viewIsRight(w warehouse) {
	spannerServer.await(w.T)
	database, err := spannerEmulator.CreateDatabase(w.ctx, w.id, schema.GoogleSQL)
	require.NoError(w, err)
	db, err := spannerEmulator.Client(w.ctx, database)
	require.NoError(w, err)
	defer db.Close()
	seed := rand.Uint64()
	w.Logf("seed %d", seed)
	random := rand.New(rand.NewPCG(seed, 0))

	pairs := tableOf("Pairs", 2, "Order", "STRING", "F", "FLOAT64", "V", "STRING")
	single := tableOf("Single", 0, "V", "STRING")
	timed := tableOf("Timed", 1, "T", "TIMESTAMP", "V", "STRING")
	theirs := tableOf("Theirs", 1, "K", "STRING", "V", "STRING")
	w.source.tables = []schema.Table{pairs, single, timed, theirs}
	w.put("Theirs_changelog", append([]string{"K STRING NULLABLE und:ci", "V STRING NULLABLE"}, templateColumns...)...)
	var withinAMicrosecond []tideline.Key
	for nanos := range 8 {
		withinAMicrosecond = append(withinAMicrosecond,
			keyOf(timed, fmt.Sprintf(`"2026-12-01T00:00:00.00000000%dZ"`, nanos)))
	}
	for table, keys := range map[*schema.Table][]tideline.Key{
		&pairs: {
			keyOf(pairs, `"a"`, "0.5"), keyOf(pairs, `"a"`, "1"), keyOf(pairs, "null", "1"),
			keyOf(pairs, `""`, "1"), keyOf(pairs, `"b"`, `"NaN"`), keyOf(pairs, `"c"`, "null"),
		},
		&single: {nil},
		&timed:  withinAMicrosecond,
		&theirs: {keyOf(theirs, `"a"`), keyOf(theirs, `"A"`), keyOf(theirs, "null")},
	} {
		changes, want := randomHistory(random, *table, keys)
		changes = append(changes, changes[:len(changes)/2]...)
		random.Shuffle(len(changes), func(i, j int) { changes[i], changes[j] = changes[j], changes[i] })
		w.write(changes...)

		var got []string
		rows := db.Single().Query(w.ctx, spanner.NewStatement(w.overOwnRows(table.Name)))
		require.NoError(w, rows.Do(func(row *spanner.Row) error {
			var names []string
			for _, column := range table.Columns {
				names = append(names, column.Name)
			}
			require.Equal(w, append(names, "_metadata_spanner_commit_timestamp"), row.ColumnNames())
			var value string
			err := row.ColumnByName("V", &value)
			got = append(got, value)
			return err
		}))
		require.ElementsMatch(w, want, got, table.Name)
	}
}

// randomHistory returns changes, and the V of each row that is left. Many share
// a commit time, with each other and with rows that were read from the source.
func randomHistory(
	random *rand.Rand, table schema.Table, keys []tideline.Key,
) (changes []tideline.Change, left []string) {
	for k, key := range keys {
		value := ""
		for step := range 6 {
			tick := 1000 * (step/3*9 + 1)
			op := tideline.Update // 1 and 10 µs: text order is not that of numbers
			value = fmt.Sprint("key ", k, " step ", step)
			if random.IntN(4) == 0 {
				op, value = tideline.Delete, ""
			}
			change := changeOf(table, op, key, tick, `{"V":`+quoted(value)+`}`)
			change.Transaction = tideline.Transaction{
				ID:       fmt.Sprint("txn", -tick),
				Sequence: fmt.Sprintf("%08d", step%3*5),
			}
			if step == 5 && k%2 == 0 { // the snapshot has seen the transaction's last record, and the stream has not
				change.Transaction, change.Snapshot = tideline.Transaction{}, true
			}
			changes = append(changes, change)
		}
		if value != "" {
			left = append(left, value)
		}
	}
	return changes, left
}

// overOwnRows returns a table's view with its changelog's rows in the place of the changelog's name.
func (w warehouse) overOwnRows(table string) string {
	var selects []string
	for _, row := range w.Rows(table + "_changelog") {
		var cells []string
		for _, column := range w.columns(table + "_changelog") {
			words := strings.Fields(column)
			literal := "NULL"
			if t, ok := row[words[0]].(time.Time); ok {
				literal = quoted(t.Format(time.RFC3339Nano))
			} else if row[words[0]] != nil {
				literal = quoted(fmt.Sprint(row[words[0]]))
			}
			sqlType := strings.NewReplacer("INTEGER", "INT64", "FLOAT", "FLOAT64", "BOOLEAN", "BOOL").Replace(words[1])
			cells = append(cells, fmt.Sprintf("CAST(%s AS %s) AS `%s`", literal, sqlType, words[0]))
		}
		selects = append(selects, "SELECT "+strings.Join(cells, ", "))
	}
	query, name := w.Tables()[table+"_latest"].View.Query, "`local."+w.id+"."+table+"_changelog`"
	require.Contains(w, query, name)
	return strings.Replace(query, name, "("+strings.Join(selects, " UNION ALL ")+")", 1)
}
