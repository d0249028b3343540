package source

import (
	"context"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
)

// This file reads the names in a database from its information schema.

type catalog struct {
	dialect  schema.Dialect
	snapshot *spannerdb.Snapshot
	forAll   bool
	// whole has the watched tables, and whether all their columns are.
	whole map[string]bool
	// These list columns by table: in table order, and in key order.
	columns, watched, defaulted map[string][]string
	keys, descending, filling   map[string][]string
	// types is a hash of the watched columns' types.
	types uint32
	// references has, by table, its parent and the tables of its foreign keys. Only
	// [Database.catalogFor] reads them.
	references map[string][]string
}

const referencesQuery = `
SELECT table_schema, table_name, table_schema, parent_table_name
  FROM information_schema.tables WHERE parent_table_name != ''
UNION ALL SELECT c.table_schema, c.table_name, u.table_schema, u.table_name
  FROM information_schema.table_constraints AS c
  JOIN information_schema.constraint_table_usage AS u
    ON u.constraint_schema = c.constraint_schema AND u.constraint_name = c.constraint_name
  WHERE c.constraint_type = 'FOREIGN KEY'`

func (c catalog) readReferences(ctx context.Context) (map[string][]string, error) {
	rows, err := texts(c.snapshot.Query(ctx, spanner.NewStatement(referencesQuery)))
	references := make(map[string][]string)
	for _, row := range rows {
		from, to := c.tableName(row[0], row[1]), row[3]
		if !strings.Contains(to, ".") {
			to = c.tableName(row[2], to)
		}
		references[from] = append(references[from], to)
	}
	return references, err
}

// catalogQuery has six views in one, since each query of the information schema is dear.
// Its rows are [catalogRow]s. The blanks are the two conditions, of which GoogleSQL has a
// BOOL and PostgreSQL a YES or NO, and then the choice of tables.
const catalogQuery = `
SELECT 'stream' AS kind, '' AS table_schema, '' AS table_name, '' AS column_name,
    CASE WHEN %[1]s THEN 'YES' ELSE '' END AS flag, '' AS is_generated, '' AS spanner_state,
    '' AS spanner_type, 0 AS place
  FROM information_schema.change_streams AS s WHERE LOWER(change_stream_name) = @p1
UNION ALL SELECT 'table', table_schema, table_name, '', '', '', '', '', 0
  FROM information_schema.tables WHERE table_type = 'BASE TABLE'
UNION ALL SELECT 'watched table', table_schema, table_name, '',
    CASE WHEN %[2]s THEN 'YES' ELSE '' END, '', '', '', 0
  FROM information_schema.change_stream_tables WHERE LOWER(change_stream_name) = @p1
UNION ALL SELECT 'watched column', table_schema, table_name, column_name, '', '', '', '', 0
  FROM information_schema.change_stream_columns WHERE LOWER(change_stream_name) = @p1
UNION ALL SELECT 'key', table_schema, table_name, column_name,
    CASE WHEN column_ordering = 'DESC' THEN 'YES' ELSE '' END, '', '', '', ordinal_position
  FROM information_schema.index_columns WHERE index_type = 'PRIMARY_KEY' AND %[3]s
UNION ALL SELECT 'column', table_schema, table_name, column_name,
    CASE WHEN column_default IS NOT NULL THEN 'YES' ELSE '' END,
    is_generated, spanner_state, spanner_type, ordinal_position
  FROM information_schema.columns WHERE %[3]s
ORDER BY place`

// A catalogRow is a row of [catalogQuery].
type catalogRow struct {
	table, column, spannerType string
	// flag says that a stream is for all tables, a watched table whole, a key's column
	// descending, or that a column has a default.
	flag                     bool
	isGenerated, isCommitted bool
}

// readNames returns the rows by their kind.
func (c catalog) readNames(ctx context.Context, stream, only string) (map[string][]catalogRow, error) {
	isSet := ""
	if c.dialect == schema.PostgreSQL {
		isSet = " = 'YES'"
	}
	ofTables, args := userSchemas, []string{strings.ToLower(stream)}
	if only != "" {
		ofTables += " AND table_name = @p2"
		args = append(args, only[strings.LastIndexByte(only, '.')+1:])
	}
	sql := fmt.Sprintf(catalogQuery, "s."+c.dialect.Quote("all")+isSet, "all_columns"+isSet, ofTables)
	rows, err := texts(c.snapshot.Query(ctx, statement(c.dialect, sql, args...)))
	names := make(map[string][]catalogRow)
	for _, row := range rows {
		names[row[0]] = append(names[row[0]], catalogRow{
			table: c.tableName(row[1], row[2]), column: row[3], spannerType: row[7],
			flag: row[4] == yes, isGenerated: row[5] == "ALWAYS", isCommitted: row[6] == "COMMITTED",
		})
	}
	return names, err
}

// readCatalog may leave out the columns of other tables than only, if that is set.
func (d *Database) readCatalog(ctx context.Context, at time.Time, only string) (c catalog, err error) {
	c.snapshot = d.db.Snapshot(at)
	c.dialect, err = d.getDialect(ctx)
	if err != nil {
		return c, err
	}
	if err := d.CheckRole(ctx); err != nil {
		return c, err
	}
	names, err := c.readNames(ctx, d.config.Stream, only)
	if err != nil {
		return c, err
	}
	c.forAll = len(names["stream"]) > 0 && names["stream"][0].flag
	c.whole = make(map[string]bool)
	isTable := make(map[string]bool)
	for _, n := range names["table"] {
		isTable[n.table] = true
		if c.forAll {
			c.whole[n.table] = true
		}
	}
	for _, n := range names["watched table"] {
		c.whole[n.table] = n.flag
	}
	c.addKeys(names["key"])
	ofTables := slices.DeleteFunc(names["column"], func(n catalogRow) bool { return !isTable[n.table] }) // of views
	c.addColumns(ofTables, names["watched column"])
	return c, nil
}

func (c *catalog) addKeys(keys []catalogRow) {
	c.keys = make(map[string][]string)
	c.descending = make(map[string][]string)
	for _, n := range keys {
		c.keys[n.table] = append(c.keys[n.table], n.column)
		if n.flag {
			c.descending[n.table] = append(c.descending[n.table], n.column)
		}
	}
}

// addColumns is also given those that the stream lists by name.
func (c *catalog) addColumns(columns, listed []catalogRow) {
	isListed := make(map[[2]string]bool)
	for _, n := range listed {
		isListed[[2]string{n.table, n.column}] = true
	}
	c.columns = make(map[string][]string)
	c.watched = make(map[string][]string)
	c.defaulted = make(map[string][]string)
	c.filling = make(map[string][]string)
	for _, n := range columns {
		table, column := n.table, n.column
		whole, watched := c.whole[table]
		if !n.isCommitted {
			if whole && n.flag {
				c.filling[table] = append(c.filling[table], column)
			}
			continue
		}
		c.columns[table] = append(c.columns[table], column)
		if n.flag {
			c.defaulted[table] = append(c.defaulted[table], column)
		}
		// A stream leaves out generated columns, unless they are in the key.
		isStreamed := !n.isGenerated && (whole || isListed[[2]string{table, column}])
		if watched && (isStreamed || slices.Contains(c.keys[table], column)) {
			c.watched[table] = append(c.watched[table], column)
			c.types += crc32.ChecksumIEEE([]byte(table + " " + column + " " + n.spannerType)) // in any order
		}
	}
}

const userSchemas = "LOWER(table_schema) NOT IN ('information_schema', 'spanner_sys', 'pg_catalog')"

func (c catalog) tableName(namespace, table string) string {
	if namespace == "" || namespace == "public" && c.dialect == schema.PostgreSQL {
		return table
	}
	return namespace + "." + table
}

// typed asks for the columns' types with a query that returns no row. The
// information schema only has them as DDL text, which differs by dialect.
func (c catalog) typed(ctx context.Context, table string, names []string) ([]tideline.Column, error) {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = "t." + c.dialect.Quote(name)
	}
	rows := c.snapshot.Query(ctx, spanner.NewStatement(
		"SELECT "+strings.Join(quoted, ", ")+" FROM "+c.dialect.Quote(table)+" AS t LIMIT 0"))
	if err := rows.Do(func(*spanner.Row) error { return nil }); err != nil {
		return nil, err
	}
	var columns []tideline.Column
	for i, field := range rows.Metadata.GetRowType().GetFields() {
		columns = append(columns, tideline.Column{Name: names[i], Type: wire.TypeOf(field.GetType())})
	}
	return columns, nil
}
