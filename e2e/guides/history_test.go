package guides_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

// duckDB returns the rows of the last statement, a line each.
func (g *guide) duckDB(sql string) string {
	command := exec.CommandContext(g.T.Context(), "duckdb", "-bail", "-list", "-noheader", "-nullvalue", "NULL", "-c",
		"SET autoinstall_known_extensions = false; SET TimeZone = 'UTC'; "+sql)
	command.Dir = g.Dir
	output, err := command.CombinedOutput()
	require.NoError(g.T, err, "%s\n`make test-more` puts duckdb on PATH", output)
	return string(output)
}

// ordersAt returns the source's rows as DuckDB prints them.
func (g *guide) ordersAt(at time.Time, columns string) (lines string) {
	query := spanner.NewStatement("SELECT " + columns + " FROM Orders ORDER BY Id")
	rows := g.db.Single().WithTimestampBound(spanner.ReadTimestamp(at)).Query(g.T.Context(), query)
	require.NoError(g.T, rows.Do(func(row *spanner.Row) error {
		cells := make([]string, row.Size())
		for i := range cells {
			cells[i] = cmp.Or(row.ColumnValue(i).GetStringValue(), "NULL")
		}
		lines += strings.Join(cells, "|") + "\n"
		return nil
	}))
	require.NotEmpty(g.T, lines)
	return lines
}

// trade writes some orders in part or whole, or deletes them, and returns the last commit's time.
func (g *guide) trade(dice *rand.Rand, column string) (last time.Time) {
	for range 25 {
		id := 2 + dice.IntN(15)
		switch dice.IntN(5) {
		case 0:
			last = g.commit(spanner.Delete("Orders", spanner.Key{id}))
		case 1:
			last = g.commit(order(id, "NEW"))
		default:
			text := fmt.Sprint("é", dice.Int())
			last = g.commit(spanner.InsertOrUpdate("Orders", []string{"Id", column}, []any{id, text}))
		}
	}
	return last
}

func TestQueryHistoryThroughKillsAndSchemaChanges(t *testing.T) {
	g := follow(t, "query-history")
	g.rename("flushInterval: 1m", "flushInterval: 3s")
	g.save()
	g.run()
	dice := rand.New(rand.NewPCG(1, 2))
	g.commit(set(1, "State", "PAID"))
	past := g.trade(dice, "State")
	thenRows := g.ordersAt(past, "Id, CustomerId, State")

	g.migrate("ALTER TABLE Orders ADD COLUMN Note STRING(MAX)")
	g.trade(dice, "Note")
	g.Until("there is a file of the stream", func() bool {
		files, _ := filepath.Glob(filepath.Join(g.Dir, "history/Orders/*/*.parquet"))
		return len(files) > 1
	})
	g.trade(dice, "State")
	g.workers[0].Kill()
	g.workers[1].Kill()
	g.StartWorker()
	g.StartWorker()
	g.migrate("ALTER TABLE Orders DROP COLUMN CustomerId")
	last := g.commit(set(1, "Total", "-99999999999999999999999999999.999999999"))
	g.Until("the marker has passed the last commit", func() bool {
		var marker struct{ Through time.Time }
		text, _ := os.ReadFile(filepath.Join(g.Dir, "history/_complete.json"))
		return json.Unmarshal(text, &marker) == nil && !marker.Through.Before(last)
	})

	g.rename("2026-12-01 09:00:00Z", past.Format(time.RFC3339Nano))
	view := g.next("sql")
	selecting := func(columns, order string) string {
		return g.duckDB(fmt.Sprintf("%s SELECT %s FROM (%s) ORDER BY %s",
			view, columns, strings.TrimSuffix(g.next("sql"), ";\n"), order))
	}
	require.Equal(t, g.ordersAt(last, "Id, State, Note"), selecting("Id, State, Note", "Id"))
	require.Equal(t, thenRows, selecting("Id, CustomerId, State", "Id"))
	require.Equal(t, "insert|NEW|20.000000000\nupdate|PAID|20.000000000\n"+
		"update|PAID|-99999999999999999999999999999.999999999\n", selecting("_op, State, Total", "_commit_time"))

	// BigQuery's DDL cannot run here. The files must have its columns, with its types.
	described := g.duckDB(view + "SELECT column_name, column_type FROM (DESCRIBE order_changes)")
	types := map[string]string{
		"INT64": "BIGINT", "STRING": "VARCHAR", "NUMERIC": "DECIMAL(38,9)", "TIMESTAMP": "TIMESTAMP WITH TIME ZONE",
	}
	columns := regexp.MustCompile(`(\w+) (INT64|STRING|NUMERIC|TIMESTAMP)`).FindAllStringSubmatch(g.next("sql"), -1)
	require.NotEmpty(t, columns)
	for _, column := range columns {
		require.Contains(t, described, column[1]+"|"+types[column[2]]+"\n")
	}
}

func TestDuckDBReadsEveryTypeExactly(t *testing.T) {
	g := newShop(t)
	g.migrate(`CREATE TABLE Types (Id INT64, B BOOL, F FLOAT64, Y BYTES(MAX), D DATE, T TIMESTAMP, J JSON,
		Numbers ARRAY<NUMERIC>, Texts ARRAY<STRING(MAX)>, Nothing ARRAY<INT64>) PRIMARY KEY (Id)`)
	g.EndAt(g.commit(spanner.Insert("Types",
		[]string{"Id", "B", "F", "Y", "D", "T", "J", "Numbers", "Texts"},
		[]any{math.MinInt64, true, 0.30000000000000004, []byte{0, 255}, "0001-01-01", "9999-12-31T23:59:59.999999789Z",
			`{"a":1}`, []*big.Rat{big.NewRat(-1, 1e9), nil}, []string{}})))
	g.Settings.Source.Stream = "Everything"
	g.Settings.Source.Start = g.Settings.Source.End
	g.Settings.Source.Snapshot = true
	g.Settings.Sink = tideline.SinkConfig{Type: "parquet", Path: "files", FlushInterval: tideline.Duration(time.Hour)}
	g.StartWorker()
	g.Run()
	require.Equal(t, `-9223372036854775808|true|0.30000000000000004|\x00\xFF|0001-01-01|9999-12-31 23:59:59.999999+00|`+
		`{"a":1}|[-0.000000001, NULL]|[]|NULL|{"T":[789]}`+"\n",
		g.duckDB("SELECT Id, B, F, Y, D, T, J, Numbers, Texts, \"Nothing\", _nanos FROM 'files/Types/*/*.parquet'"))
}
