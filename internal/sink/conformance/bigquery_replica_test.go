package conformance

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	bigquery "google.golang.org/api/bigquery/v2"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/fakebigquery"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestBigQueryReplica(t *testing.T) {
	for name, run := range upsertPromises {
		t.Run(name, func(t *testing.T) {
			var w warehouse
			newFixture(t, backend{"bigquery", func(f *fixture) { w = prepareBigQuery(f) }})
			w.config.Mode = "replica"
			run(w)
		})
	}
}

// ago moves a change to a time before the present.
func ago(d time.Duration, c tideline.Change) tideline.Change {
	c.CommitTime = time.Now().Add(-d).Truncate(time.Hour).Add(time.Duration(c.CommitTime.Nanosecond()))
	return c
}

func (w warehouse) hasUsers(names ...string) {
	w.Helper()
	var have []string
	for _, row := range w.Rows("Users") {
		have = append(have, fmt.Sprint(row["Id"], " ", row["Name"]))
	}
	require.Equal(w, names, have)
}

var upsertPromises = map[string]func(warehouse){
	"a table gets its key and its staleness": func(w warehouse) {
		require.NoError(w, w.check())
		require.Empty(w, w.Tables())
		w.write(ago(0, insert(1, 1, user("Ann", "Oslo"))))
		require.Len(w, w.Tables(), 1)
		require.Equal(w, []string{"Id INTEGER NULLABLE", "Name STRING NULLABLE", "City STRING NULLABLE"},
			w.columns("Users"))
		require.Equal(w, []string{"Id"}, w.Tables()["Users"].TableConstraints.PrimaryKey.Columns)
		require.Equal(w, "0-0 0 0:15:0", w.Tables()["Users"].MaxStaleness)
		require.NoError(w, w.check())
	},
	"repeats and any order give the last state": func(w warehouse) {
		second := update(1, 2, user("Bo", "Oslo"))
		third := update(1, 2, user("Cy", "Oslo"))
		second.Transaction.Sequence, third.Transaction.Sequence = "00000009", "00000010"
		tied := update(3, 7, user("Streamed", "Oslo"))
		tied.Transaction.Sequence = "99999999"
		changes := []tideline.Change{
			insert(1, 1, user("Ann", "Oslo")), second, third,
			insert(2, 1, user("Di", "Rome")), remove(2, 3),
			tied, asRead(insert(3, 7, user("Read", "Oslo"))),
			remove(4, 1), insert(4, 2, user("Ed", "Bern")),
		}
		for i := range changes {
			changes[i] = ago(time.Hour, changes[i])
		}
		workers, dice := []tideline.Sink{w.open(), w.open()}, rand.New(rand.NewPCG(1, 2))
		for range 10 {
			for _, i := range dice.Perm(len(changes)) {
				require.NoError(w, workers[i%2].Write(w.ctx, changes[i:i+1]))
			}
			w.hasUsers("1 Cy", "3 Read", "4 Ed")
		}
		require.Zero(w, w.source.reads.Load())
	},
	"a change from before a delete that BigQuery has forgotten revives nothing": func(w warehouse) {
		w.write(ago(0, insert(1, 1, user("Ann", "Oslo"))), ago(0, remove(1, 2)))
		w.Age(49 * time.Hour)
		w.source.rows = []tideline.Change{ago(0, remove(1, 9)), ago(0, insert(2, 9, user("Now", "Rome")))}
		const then = 50 * time.Hour
		w.write(ago(then, insert(1, 1, user("Ann", "Oslo"))), ago(then, update(2, 1, user("Then", "Rome"))))
		w.write(ago(then, asRead(insert(1, 1, user("Ann", "Oslo")))), ago(then, remove(2, 2)))
		w.hasUsers("2 Now")
	},
	"an added column is followed, once BigQuery knows it": func(w warehouse) {
		w.write(ago(0, insert(1, 1, user("Ann", "Oslo"))))
		w.SetFaults(fakebigquery.Faults{SchemaLag: 2})
		wider := tableOf("Users", 1, "Id", "INT64", "Name", "STRING", "City", "STRING", "Age", "INT64")
		w.source.tables = []schema.Table{wider}
		later := ago(0, changeOf(wider, tideline.Update, userKey(1), 2, `{"Name":"Ann","City":null,"Age":"7"}`))
		require.NoError(w, w.persist(w.sink(), later))
		require.Equal(w, []fakebigquery.Row{{"Id": int64(1), "Name": "Ann", "Age": int64(7)}}, w.Rows("Users"))
	},
	"keys within a microsecond stay apart": func(w warehouse) {
		table := tableOf("Ticks", 1, "At", "TIMESTAMP")
		for _, key := range []string{`"2026-12-01T00:00:00.000000001Z"`, `"2026-12-01T00:00:00.000000002Z"`} {
			w.write(ago(0, changeOf(table, tideline.Insert, keyOf(table, key), 1, `{}`)))
		}
		require.Len(w, w.Rows("Ticks"), 2)
	},
	"a key that BigQuery cannot have is refused": func(w warehouse) {
		var many []string
		for i := range 17 {
			many = append(many, fmt.Sprint("K", i), "INT64")
		}
		for cause, table := range map[string]schema.Table{
			"FLOAT64":       tableOf("T", 1, "K", "FLOAT64"),
			"no key column": tableOf("T", 0, "V", "INT64"),
			"17 columns":    tableOf("T", 17, many...),
		} {
			w.source.tables = []schema.Table{table}
			w.holdsTable("T", w.check(), tideline.NeedsOperator, cause)
		}
		null := changeOf(users, tideline.Insert, keyOf(users, "null"), 1, `{}`)
		w.fails(w.try(ago(0, null)), tideline.BadChange, "NULL")
	},
	"a table of the user's must have the same key": func(w warehouse) {
		w.put("Users", "Id INTEGER REQUIRED", "Name STRING NULLABLE")
		w.holdsTable("Users", w.check(), tideline.NeedsOperator, "PRIMARY KEY (Id)")
		w.Amend("Users", func(t *bigquery.Table) {
			t.TableConstraints = &bigquery.TableConstraints{
				PrimaryKey: &bigquery.TableConstraintsPrimaryKey{Columns: []string{"Id"}},
			}
		})
		w.write(ago(0, insert(1, 1, user("Ann", "Oslo"))))
		w.hasUsers("1 Ann")
	},
}
