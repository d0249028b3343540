package source_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/replica/verify"
	"github.com/tideline-cdc/tideline/internal/schema"
)

var seed = flag.Uint64("seed", 1, "of the random streams and shapes")

// A condition is one predicate in both languages, so that Spanner itself says
// which rows match. In the SQL, <Name> is a column.
type condition struct{ cel, sql string }

var atoms = []condition{
	{"row.State == 'PAID'", "<State> = 'PAID'"},
	{"row.State != 'PAID'", "<State> != 'PAID'"},
	{"row.State in ['OPEN', 'PAID']", "<State> IN ('OPEN', 'PAID')"},
	{"row.State == null", "<State> IS NULL"},
	{"row.ItemCount > 0", "<ItemCount> > 0"},
	{"row.ItemCount + 2 >= row.Id", "<ItemCount> + 2 >= <Id>"},
	{"row.Email.startsWith('a')", "<Email> LIKE 'a%'"},
	{"row.Id != 2", "<Id> != 2"},
}

type dice struct{ *rand.Rand }

func pick[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

func (d dice) condition(depth int) condition {
	if depth == 0 {
		return pick(d, atoms...)
	}
	a, b := d.condition(depth-1), d.condition(depth-1)
	return pick(d, a,
		condition{"!(" + a.cel + ")", "NOT (" + a.sql + ")"},
		condition{"(" + a.cel + " && " + b.cel + ")", "(" + a.sql + " AND " + b.sql + ")"},
		condition{"(" + a.cel + " || " + b.cel + ")", "(" + a.sql + " OR " + b.sql + ")"})
}

// write returns a mutation of a row, and whether the row exists afterwards.
func (d dice) write(table string, id int, exists bool) (*spanner.Mutation, bool) {
	values := []any{
		id,
		pick[any](d, "PAID", "OPEN", "LOST", nil),
		pick[any](d, 0, 1, 2, nil),
		pick[any](d, "a@example.com", "b@example.com", nil),
	}
	switch n := d.IntN(6); {
	case !exists || n == 0:
		return spanner.Replace(table, columns, values), true
	case n == 1:
		return spanner.Delete(table, spanner.Key{id}), false
	default:
		column := 1 + d.IntN(len(columns)-1)
		return spanner.Update(table, []string{"Id", columns[column]}, []any{id, values[column]}), true
	}
}

func (b *bed) writeHistory(d dice, tables []string) (commits []time.Time) {
	const transactions, rows = 14, 5
	exists := make(map[string]bool)
	for range transactions {
		var mutations []*spanner.Mutation
		for _, table := range tables {
			for _, id := range d.Perm(rows)[:2] {
				var mutation *spanner.Mutation
				row := fmt.Sprint(table, "/", id)
				mutation, exists[row] = d.write(table, id, exists[row])
				mutations = append(mutations, mutation)
			}
		}
		commits = append(commits, b.apply(mutations...))
	}
	return commits
}

// shapeTables gives each table a shape of its own, and returns the SQL of its condition.
func (b *bed) shapeTables(d dice, tables []string) map[string]string {
	config, predicates := &b.Settings.Source, make(map[string]string)
	config.Where = map[string]string{}
	config.Mask = map[string]map[string]tideline.Mask{}
	config.Columns = map[string]tideline.Filter{}
	for _, table := range tables {
		c := d.condition(d.IntN(3))
		config.Where[table], predicates[table] = c.cel, c.sql
		config.Mask[table] = map[string]tideline.Mask{
			pick(d, "ItemCount", "Email"): pick(d, tideline.MaskRedact, tideline.MaskHash),
		}
		if d.IntN(3) == 0 {
			config.Columns[table] = tideline.Filter{Exclude: []string{"State"}}
		}
	}
	return predicates
}

// requireShaped compares a replica's table with what the source selects.
func (b *bed) requireShaped(replica *spanner.Client, table, predicate string) (matching int) {
	config, delivered := b.Settings.Source, slices.Clone(columns)
	if _, excluded := config.Columns[table]; excluded {
		delivered = slices.DeleteFunc(delivered, func(column string) bool { return column == "State" })
	}
	sql := "SELECT <" + strings.Join(delivered, ">, <") + "> FROM " +
		b.dialect.Quote(table) + " WHERE " + predicate + " ORDER BY 1"
	for _, column := range columns {
		sql = strings.ReplaceAll(sql, "<"+column+">", b.dialect.Quote(column))
	}
	want := b.query(b.db, sql)
	for _, row := range want {
		for i, column := range delivered {
			if mask := config.Mask[table][column]; mask == tideline.MaskRedact {
				row[i] = "NULL"
			} else if mask == tideline.MaskHash && row[i] != "NULL" {
				row[i] = hashOf(row[i])
			}
		}
	}
	sql = "SELECT " + strings.Join(delivered, ", ") + " FROM " + table
	if b.Settings.Sink.Naming == tideline.NamingSnakeCase {
		sql = strings.NewReplacer("ItemCount", "item_count", "Orders", "_orders").Replace(sql)
	}
	if b.Settings.Sink.SoftDelete {
		sql += " WHERE tideline_deleted_at IS NULL"
	}
	require.Equal(b.T, want, b.query(replica, sql+" ORDER BY 1"), "%s where %s", table, config.Where[table])
	return len(want)
}

func TestForAnyStreamSnapshotAndShapeTheReplicaIsTheShapedSource(t *testing.T) {
	t.Parallel()
	tables := []string{"RedOrders", "BlueOrders", "GreenOrders", "GreyOrders"}
	for i, sequencing := range sequencings {
		for j, dialect := range []schema.Dialect{schema.GoogleSQL, schema.PostgreSQL} {
			t.Run(fmt.Sprint(sequencing, "/", dialect), func(t *testing.T) {
				testbed.LongIf(t, (i+j)%2 == 1)
				t.Parallel()
				t.Logf("-seed %d", *seed)
				d := dice{rand.New(rand.NewPCG(*seed, uint64(2*i+j)))}
				b := newBed(t, sequencing, dialect, "FOR ALL OPTIONS (value_capture_type = '"+
					pick(d, "NEW_ROW", "NEW_ROW_AND_OLD_VALUES")+"')", tables...)
				replica := b.intoSpanner()
				b.Settings.Sink.Naming = pick(d, "", tideline.NamingSnakeCase, tideline.NamingLower)
				b.Settings.Sink.SoftDelete = pick(d, false, true)
				predicates := b.shapeTables(d, tables)
				commits := b.writeHistory(d, tables)
				b.Settings.Source.Start = tideline.Moment{Time: pick(d, commits[:len(commits)-1]...)}
				b.Settings.Source.Snapshot = true
				b.EndAt(commits[len(commits)-1])
				b.Run()

				matching := 0
				for _, table := range tables {
					matching += b.requireShaped(replica, table, predicates[table])
				}
				var report verify.Summary
				require.NoError(t, json.Unmarshal([]byte(b.must("verify", b.Name, "--json")), &report))
				report.AsOf = time.Time{}
				require.Equal(t, verify.Summary{Tables: len(tables), Rows: int64(matching)}, report)
			})
		}
	}
}
