package conformance

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	bigquery "google.golang.org/api/bigquery/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/fakebigquery"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/samples"
)

// A warehouse is a fixture with its dataset.
type warehouse struct {
	*fixture
	*fakebigquery.Dataset
}

func TestBigQuery(t *testing.T) {
	var w warehouse
	prepare := func(f *fixture) { w = prepareBigQuery(f) }
	// BigQuery's types and names are narrower than JSON's, so these have cases of their own.
	own := map[string]func(warehouse){
		"every type arrives exactly": mapsEveryType,
		"awkward names stay text":    keepsNamesApart,
	}
	maps.Copy(own, bigQueryPromises)
	maps.Copy(own, bigQueryServicePromises)
	for _, p := range promises {
		if slices.Contains(p.backends, "bigquery") && own[p.name] == nil {
			own[p.name] = func(w warehouse) { p.run(w.fixture) }
		}
	}
	runPublicSuite(t, backend{"bigquery", prepare})
	for _, name := range slices.Sorted(maps.Keys(own)) {
		t.Run(name, func(t *testing.T) {
			newFixture(t, backend{"bigquery", prepare})
			own[name](w)
		})
	}
}

func prepareBigQuery(f *fixture) warehouse {
	server, err := fakebigquery.Start()
	require.NoError(f, err)
	f.Cleanup(server.Stop)
	web, rpc := f.link(server.HTTPAddr), f.link(server.GRPCAddr)
	f.Setenv("BIGQUERY_EMULATOR_HOST", web.addr())
	f.Setenv("BIGQUERY_STORAGE_EMULATOR_HOST", rpc.addr())
	f.config = tideline.SinkConfig{Type: "bigquery", Dataset: "projects/local/datasets/" + f.id}
	w := warehouse{f, server.CreateDataset(f.config.Dataset)}
	f.cut = func() func() {
		restoreWeb, restoreRPC := web.cut(), rpc.cut()
		return func() { restoreWeb(); restoreRPC() }
	}
	f.kept = func(c tideline.Change) tideline.Change {
		c.ID, c.CommitTime = "", c.CommitTime.Truncate(time.Microsecond)
		return c
	}
	f.received = func(int) (changes []tideline.Change) {
		for _, table := range f.source.tables {
			for _, row := range w.Rows(table.Name + "_changelog") {
				changes = append(changes, asChange(table, row))
			}
		}
		return changes
	}
	return w
}

// asChange reads a changelog's row of INT64 and STRING columns.
func asChange(table schema.Table, row fakebigquery.Row) tideline.Change {
	var parts, cells []string
	for _, column := range table.Columns {
		value := "null"
		if row[column.Name] != nil {
			value = quoted(fmt.Sprint(row[column.Name]))
		}
		if table.IsKey(column.Name) {
			parts = append(parts, value)
		} else {
			cells = append(cells, quoted(column.Name)+":"+value)
		}
	}
	op := tideline.Op(strings.ToLower(row["_metadata_spanner_mod_type"].(string)))
	change := changeOf(table, op, keyOf(table, parts...), 0, "{"+strings.Join(cells, ",")+"}")
	change.ID, change.CommitTime = "", row["_metadata_spanner_commit_timestamp"].(time.Time)
	return change
}

// columns returns a table's schema, as "name TYPE MODE".
func (w warehouse) columns(table string) (columns []string) {
	require.Contains(w, w.Tables(), table)
	for _, field := range w.Tables()[table].Schema.Fields {
		columns = append(columns, field.Name+" "+field.Type+" "+field.Mode)
	}
	return columns
}

// put takes columns as "name TYPE MODE", and perhaps a collation.
func (w warehouse) put(table string, columns ...string) {
	var fields []*bigquery.TableFieldSchema
	for _, column := range columns {
		words := strings.Fields(column)
		field := &bigquery.TableFieldSchema{Name: words[0], Type: words[1], Mode: words[2]}
		field.Collation = strings.Join(words[3:], "")
		fields = append(fields, field)
	}
	w.Put(table, fields...)
}

// holdsTable requires an error of the class that names the source table.
func (w warehouse) holdsTable(table string, err error, class tideline.ErrorClass, words ...string) {
	w.Helper()
	w.fails(err, class, words...)
	require.Equal(w, table, sink.Classify(err).Table)
}

var templateColumns = []string{
	"_metadata_spanner_mod_type STRING REQUIRED", "_metadata_spanner_table_name STRING REQUIRED",
	"_metadata_spanner_commit_timestamp TIMESTAMP REQUIRED", "_metadata_spanner_server_transaction_id STRING REQUIRED",
	"_metadata_spanner_record_sequence STRING REQUIRED",
	"_metadata_spanner_is_last_record_in_transaction_in_partition BOOLEAN REQUIRED",
	"_metadata_spanner_number_of_records_in_transaction INTEGER REQUIRED",
	"_metadata_spanner_number_of_partitions_in_transaction INTEGER REQUIRED",
	"_metadata_big_query_commit_timestamp TIMESTAMP REQUIRED",
}

var usersColumns = []string{"Id INTEGER NULLABLE", "Name STRING NULLABLE", "City STRING NULLABLE"}

var bigQueryPromises = map[string]func(warehouse){
	"a changelog has the columns of Google's template": func(w warehouse) {
		require.NoError(w, w.sink().(sink.Preparer).Prepare(w.ctx))
		require.Equal(w, slices.Concat(usersColumns, templateColumns), w.columns("Users_changelog"))
		require.Contains(w, w.Tables()["Users_latest"].View.Query, "`local."+w.id+".Users_changelog`")
		change := remove(7, 5000)
		change.Old = tideline.Values(user("Ann", "Oslo"))
		change.Transaction = tideline.Transaction{
			ID:              "dHg=",
			Sequence:        "00000002",
			Records:         3,
			Partitions:      2,
			LastInPartition: true,
		}
		w.write(change)
		row := maps.Clone(w.Rows("Users_changelog")[0])
		require.WithinDuration(w, time.Now(), row["_metadata_big_query_commit_timestamp"].(time.Time), patience)
		delete(row, "_metadata_big_query_commit_timestamp")
		require.Equal(w, fakebigquery.Row{
			"Id":                                      int64(7),
			"_metadata_spanner_mod_type":              "DELETE",
			"_metadata_spanner_table_name":            "Users",
			"_metadata_spanner_commit_timestamp":      at(5000),
			"_metadata_spanner_server_transaction_id": "dHg=", "_metadata_spanner_record_sequence": "00000002",
			"_metadata_spanner_is_last_record_in_transaction_in_partition": true,
			"_metadata_spanner_number_of_records_in_transaction":           int64(3),
			"_metadata_spanner_number_of_partitions_in_transaction":        int64(2),
		}, row)
	},
	"a table that the template made is carried on": func(w warehouse) {
		w.config.Changelog = "cdc_{table}"
		theirs := slices.Concat([]string{
			"name STRING NULLABLE", "ID INTEGER REQUIRED", "Theirs DATE NULLABLE", "City STRING NULLABLE",
		}, templateColumns[:5])
		w.put("cdc_Users", theirs...)
		w.put("Users_latest", "Mine STRING NULLABLE")
		require.NoError(w, w.check())
		w.write(insert(1, 1, user("Ann", "Oslo")))
		require.Equal(w, theirs, w.columns("cdc_Users"))
		require.Subset(w, w.Rows("cdc_Users")[0], fakebigquery.Row{"ID": int64(1), "name": "Ann", "City": "Oslo"})
		require.Equal(w, []string{"Mine STRING NULLABLE"}, w.columns("Users_latest"))
	},
	"an unfit table is held, with the way to mend it": func(w warehouse) {
		for cause, columns := range map[string][]string{
			"must be STRING":   append([]string{"Name BYTES NULLABLE"}, templateColumns...),
			"is ARRAY<STRING>": append([]string{"Name STRING REPEATED"}, templateColumns...),
			"make it NULLABLE": append([]string{"Name STRING REQUIRED"}, templateColumns...),
			"not a changelog":  usersColumns,
		} {
			w.put("Users_changelog", columns...)
			w.fails(w.check(), tideline.NeedsOperator, cause)
			w.holdsTable("Users", w.try(insert(1, 1, user(planted, ""))),
				tideline.NeedsOperator, cause, "Users_changelog")
			require.NoError(w, w.sink().(sink.Preparer).Prepare(w.ctx))
		}
		w.Drop("Users_changelog")
		w.write(insert(1, 1, user("Ann", "Oslo")))
	},
	"a fixed schema is not changed": func(w warehouse) {
		w.config.FixedSchema = true
		change := insert(1, 1, user("Ann", "Oslo"))
		w.fails(w.check(), tideline.NeedsOperator, "does not exist", "fixedSchema")
		w.put("Users_changelog", slices.Concat(usersColumns[:2], templateColumns)...)
		w.holdsTable("Users", w.try(change), tideline.NeedsOperator, `"City"`, "add it as STRING")
		w.put("Users_changelog", slices.Concat(usersColumns, templateColumns)...)
		w.write(change)
		require.Len(w, w.Tables(), 1)
	},
	"an added column holds only its table until BigQuery knows it": func(w warehouse) {
		w.SetFaults(fakebigquery.Faults{SchemaLag: 2})
		w.write(insert(1, 1, user("Ann", "Oslo")))
		wider := tableOf("Users", 1, "Id", "INT64", "Name", "STRING", "Age", "INT64")
		w.source.tables = []schema.Table{wider}
		change := changeOf(wider, tideline.Insert, userKey(2), 2, `{"Name":"Bo","Age":"7"}`)
		w.holdsTable("Users", w.try(change), tideline.Transient, "new column")
		// from before City was dropped
		require.NoError(w, w.persist(w.sink(), change, insert(3, 1, user("Cy", "Rome"))))
		rows := w.Rows("Users_changelog")
		require.Len(w, rows, 3)
		require.Equal(w, []any{int64(7), "Rome"}, []any{rows[1]["Age"], rows[2]["City"]})
	},
	"a dropped table is made again": func(w warehouse) {
		w.write(insert(1, 1, user("Ann", "Oslo")))
		w.Drop("Users_changelog")
		change := insert(2, 1, user("Bo", "Bern"))
		require.NoError(w, w.persist(w.sink(), change))
		w.delivered(users, change)
	},
	"the rows that BigQuery refuses are named": func(w warehouse) {
		w.SetFaults(fakebigquery.Faults{Row: func(row fakebigquery.Row) string {
			return map[any]string{planted: "invalid value " + planted}[row["Name"]]
		}})
		changes := []tideline.Change{
			insert(1, 1, user("Ann", "")),
			insert(2, 1, user(planted, "")),
			insert(3, 1, user("Cy", "")),
			insert(4, 1, user(planted, "")),
		}
		var named []string
		for _, failure := range sink.Failures(w.try(changes...)) {
			w.fails(failure, tideline.BadChange)
			require.ErrorContains(w, failure, "invalid value")
			named = append(named, failure.ChangeID)
		}
		require.Equal(w, []string{changes[1].ID, changes[3].ID}, named)
		w.write(changes[0], changes[2])
		w.delivered(users, changes[0], changes[2])
	},
	"a quota slows the writer, and a hung request ends with its write": func(w warehouse) {
		change := insert(1, 1, user("Ann", "Oslo"))
		w.SetFaults(fakebigquery.Faults{Append: func(string) error {
			return status.Error(codes.ResourceExhausted, "Exceeds quota")
		}})
		require.True(w, sink.Classify(w.try(change)).SlowDown)

		ctx, cancel := context.WithCancel(w.ctx)
		var requests atomic.Int64
		w.SetFaults(fakebigquery.Faults{Append: func(string) error {
			if requests.Add(1) == 1 {
				w.write(change) // meanwhile
				cancel()
				<-w.ctx.Done()
			}
			return w.ctx.Err()
		}})
		large := insert(2, 1, user(strings.Repeat("x", 9_000_000), "")) // so that sending blocks too
		w.fails(w.sink().Write(ctx, []tideline.Change{large, large, large}), tideline.Transient)
		w.delivered(users, change)
	},
	"check names a missing dataset or permission, and the DDL for whole rows": func(w warehouse) {
		w.write(insert(1, 1, user("Ann", "Oslo")))
		w.SetFaults(fakebigquery.Faults{ReadOnly: true})
		w.fails(w.check(), tideline.NeedsOperator, "roles/bigquery.dataEditor")
		w.fails(w.try(insert(2, 1, user(planted, ""))), tideline.NeedsOperator, "roles/bigquery.dataEditor")
		w.config.Dataset += "_gone"
		w.fails(w.check(), tideline.NeedsOperator, w.config.Dataset, "does not exist")
		w.source.origin.WholeRowsDDL = "ALTER CHANGE STREAM Everything"
		w.fails(w.check(), tideline.NeedsOperator, w.source.origin.WholeRowsDDL)
	},
	"a partial update becomes its whole row": func(w warehouse) {
		updates := []tideline.Change{patch(1, 1000, `{"Name":"a"}`), patch(1, 2000, `{"Name":"b"}`)}
		w.fails(w.try(updates...), tideline.Transient, "source")
		w.source.rows = []tideline.Change{insert(1, 9000, user("b", "Oslo"))}
		w.write(updates...)
		w.delivered(users, w.source.rows...)
	},
	"the view has each row's latest state, whatever the order and the repeats": viewIsRight,
}

func mapsEveryType(w warehouse) {
	day := func(year int, month time.Month, d int) time.Time {
		return time.Date(year, month, d, 0, 0, 0, 0, time.UTC)
	}
	// Values that are not listed must arrive as their text.
	converted := map[tideline.Type][]any{
		tideline.TypeBool: {true, false}, tideline.TypeEnum: {int64(3), int64(0)},
		tideline.TypeInt64:   {int64(math.MaxInt64), int64(math.MinInt64), int64(9007199254740993)},
		tideline.TypeFloat32: {0.1, 3.4028235e+38, math.NaN(), math.Inf(-1)},
		tideline.TypeFloat64: {0.30000000000000004, 1e-07, 5e-324, math.NaN(), math.Inf(1)},
		tideline.TypeBytes:   {[]byte{0, 0xff, 0x10, 0x5c, 0x22}, []byte{}},
		tideline.TypeProto:   {[]byte{0x0a, 1, 'x'}, []byte{8, 1}},
		tideline.TypeDate:    {day(2026, 12, 1), day(1, 1, 1), day(9999, 12, 31)},
		tideline.TypeTimestamp: {
			time.Date(2026, 12, 1, 10, 20, 30, 123456000, time.UTC), day(1, 1, 1),
			time.Date(9999, 12, 31, 23, 59, 59, 999999000, time.UTC),
		},
	}
	names := map[tideline.Type]string{
		"BOOL":       "BOOLEAN",
		"INT64":      "INTEGER",
		"ENUM":       "INTEGER",
		"FLOAT32":    "FLOAT",
		"FLOAT64":    "FLOAT",
		"PG_NUMERIC": "STRING",
		"UUID":       "STRING", "PROTO": "BYTES", "PG_JSONB": "JSON",
	}
	for _, sample := range samples.All {
		name := "T_" + string(sample.Type)
		table := tableOf(name, 1, "Id", "INT64", "One", string(sample.Type), "Many", "ARRAY<"+string(sample.Type)+">")
		changes := []tideline.Change{
			changeOf(table, tideline.Insert, userKey(0), 1,
				`{"One":null,"Many":[`+strings.Join(sample.Values, ",")+`]}`),
		}
		want := converted[sample.Type]
		for i, value := range sample.Values {
			changes = append(changes,
				changeOf(table, tideline.Insert, userKey(i+1), 1, `{"One":`+value+`,"Many":null}`))
			if converted[sample.Type] == nil {
				var text string
				require.NoError(w, json.Unmarshal([]byte(value), &text))
				want = append(want, text)
			}
		}
		w.write(changes...)
		stored := names[sample.Type]
		if stored == "" {
			stored = string(sample.Type)
		}
		require.Equal(w, []string{"One " + stored + " NULLABLE", "Many " + stored + " REPEATED"},
			w.columns(name + "_changelog")[1:3])
		rows := w.Rows(name + "_changelog")
		var ones []any
		for _, row := range rows[1:] {
			require.NotContains(w, row, "Many")
			ones = append(ones, row["One"])
		}
		require.NotContains(w, rows[0], "One")
		// as text, for NaN
		require.Equal(w, fmt.Sprintf("%v %[1]v", want), fmt.Sprintf("%v %v", ones, rows[0]["Many"]), sample.Type)
	}

	table := tableOf("Gaps", 1, "Id", "INT64", "Many", "ARRAY<STRING>")
	gap := changeOf(table, tideline.Insert, userKey(1), 1, `{"Many":["`+planted+`",null]}`)
	w.fails(w.try(gap), tideline.BadChange, "NULL element", `"Many"`, "JSON")
	w.put("Gaps_changelog", append([]string{"Id INTEGER NULLABLE", "Many JSON NULLABLE"}, templateColumns...)...)
	w.write(gap) // as the hint says, and by the same sink
	require.Equal(w, `["`+planted+`",null]`, w.Rows("Gaps_changelog")[0]["Many"])
}

func keepsNamesApart(w warehouse) {
	row := func(table schema.Table) tideline.Change {
		return changeOf(table, tideline.Insert, keyOf(table, `"1"`), 1, "{}")
	}
	dotted := tableOf("sales.Order", 1, "Select", "INT64")
	plain := tableOf("sales_Order", 1, "From", "INT64")
	odd := tableOf("a`; DROP TABLE x/ü", 1, "k", "INT64")
	oddColumn := tableOf("Odd", 1, "k` FROM x --", "INT64")
	w.source.tables = []schema.Table{dotted, plain}
	w.fails(w.check(), tideline.NeedsOperator, "sales.Order", "sales_Order", "sink.rename")
	w.holdsTable(plain.Name, w.try(row(plain)), tideline.NeedsOperator, "share a name")
	w.holdsTable(odd.Name, w.try(row(odd)), tideline.NeedsOperator, "sink.rename")
	w.holdsTable(oddColumn.Name, w.try(row(oddColumn)), tideline.NeedsOperator, "exclude the column")
	require.Empty(w, w.Tables())

	w.config.Rename, w.opened = map[string]string{"sales_order": "orders"}, nil
	w.write(row(dotted), row(plain))
	require.ElementsMatch(w, []string{
		"sales_Order_changelog", "sales_Order_latest", "orders_changelog", "orders_latest",
	}, slices.Collect(maps.Keys(w.Tables())))

	w.config.Rename = nil
	w.config.Naming = "snake_case"
	w.opened = nil
	paid := tableOf("PaidOrders", 1, "OrderID", "INT64")
	w.source.tables = []schema.Table{paid}
	w.write(row(paid))
	require.Equal(w, int64(1), w.Rows("paid_orders_changelog")[0]["order_id"])
}
