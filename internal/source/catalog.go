package source

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
)

// Tables returns the tables and columns that the pipeline delivers now.
func (d *Database) Tables(ctx context.Context) ([]schema.Table, error) {
	return d.TablesAt(ctx, time.Time{}, "")
}

// TablesAt returns the tables that the pipeline delivers at a time, or now if
// that is zero. If only is set, it returns that table or none.
func (d *Database) TablesAt(ctx context.Context, at time.Time, only string) ([]schema.Table, error) {
	c, err := d.catalogFor(ctx, at, only)
	if err != nil {
		return nil, err
	}
	selection := schema.Select(d.config)
	var names []string
	for name := range c.watched {
		if (only == "" || name == only) && selection.Table(name) {
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return nil, nil
	}
	slices.Sort(names)
	tables := make([]schema.Table, len(names))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(typeQueries)
	for i, name := range names {
		group.Go(func() (err error) {
			tables[i], err = d.describe(ctx, c, selection, name)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return tables, nil
}

// typeQueries is how many tables are asked for their types at once. One at a time,
// a few thousand round trips would outlast the checks of a pipeline's start.
const typeQueries = 8

func (d *Database) describe(
	ctx context.Context, c catalog, selection schema.Selection, name string,
) (schema.Table, error) {
	table := schema.Table{
		Name:       name,
		PrimaryKey: slices.Clone(c.keys[name]),
		Descending: slices.Clone(c.descending[name]),
	}
	for _, other := range slices.Compact(slices.Sorted(slices.Values(c.references[name]))) {
		if _, watched := c.whole[other]; watched && other != name && selection.Table(other) {
			table.References = append(table.References, other)
		}
	}
	for _, column := range c.filling[name] {
		if selection.Column(name, column) {
			table.Filling = append(table.Filling, column)
		}
	}
	inputs := d.shape.Inputs(name)
	columns, err := c.typed(ctx, name, slices.DeleteFunc(slices.Clone(c.watched[name]), func(column string) bool {
		return !table.IsKey(column) && !selection.Column(name, column) && !schema.Among(inputs, column)
	}))
	if err != nil {
		return table, fmt.Errorf("table %q: %w", name, err)
	}
	for _, column := range columns {
		if schema.Among(inputs, column.Name) {
			table.Reads = append(table.Reads, column)
		}
	}
	table.Columns = d.shape.Columns(name, columns, table.IsKey)
	return table, nil
}

// An Outline is the names in a database at one time, whatever the pipeline's filters.
type Outline struct {
	At time.Time
	// ForAll is true if the stream watches every table, from its creation.
	ForAll bool
	Tables map[string]TableOutline
}

// A TableOutline lists a table's columns.
type TableOutline struct {
	Columns, Key []string
	// Watched is empty if the stream does not watch the table.
	Watched []string
	// Whole is true if the stream watches every column, from its creation.
	Whole bool
	// Defaulted are the columns that have a default.
	Defaulted []string
	// Filling is as in [schema.Table].
	Filling []string
}

// Outline returns the database's names as they are now.
func (d *Database) Outline(ctx context.Context) (Outline, error) {
	c, err := d.readCatalog(ctx, time.Time{}, "")
	if err != nil {
		return Outline{}, err
	}
	outline := Outline{ForAll: c.forAll, Tables: make(map[string]TableOutline, len(c.columns))}
	for name, columns := range c.columns {
		outline.Tables[name] = TableOutline{
			Columns: columns, Key: c.keys[name], Watched: c.watched[name], Whole: c.whole[name],
			Defaulted: c.defaulted[name], Filling: c.filling[name],
		}
	}
	outline.At, err = c.snapshot.Timestamp()
	return outline, err
}

// ShapedTables returns the delivered tables that have a row filter or a mask,
// with all the columns that the stream watches, unshaped.
func (d *Database) ShapedTables(ctx context.Context) (tables []schema.Table, err error) {
	c, err := d.readCatalog(ctx, time.Time{}, "")
	if err != nil {
		return nil, err
	}
	selection := schema.Select(d.config)
	for _, name := range slices.Sorted(maps.Keys(c.watched)) {
		if selection.Table(name) && d.shape.Covers(name) {
			columns, err := c.typed(ctx, name, c.watched[name])
			if err != nil {
				return nil, fmt.Errorf("table %q: %w", name, err)
			}
			tables = append(tables, schema.Table{Name: name, Columns: columns, PrimaryKey: c.keys[name]})
		}
	}
	return tables, nil
}

type catalog struct {
	dialect  schema.Dialect
	snapshot *spannerdb.Snapshot
	forAll   bool
	// whole has the watched tables, and whether all their columns are.
	whole map[string]bool
	// These list columns by table: in table order, and in key order.
	columns, watched, defaulted map[string][]string
	keys, descending, filling   map[string][]string
	// references has, by table, its parent and the tables of its foreign keys. Only
	// [Database.catalogFor] reads them.
	references map[string][]string
}

func (c catalog) readReferences(ctx context.Context) (map[string][]string, error) {
	rows, err := texts(c.snapshot.Query(ctx, spanner.NewStatement(
		"SELECT table_schema, table_name, table_schema, "+
			"parent_table_name FROM information_schema.tables WHERE parent_table_name != ''"+
			" UNION ALL SELECT c.table_schema, c.table_name, u.table_schema, "+
			"u.table_name FROM information_schema.table_constraints AS c"+
			" JOIN information_schema.constraint_table_usage AS u ON u.constraint_schema "+
			"= c.constraint_schema AND u.constraint_name = c.constraint_name"+
			" WHERE c.constraint_type = 'FOREIGN KEY'")))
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
	var group errgroup.Group
	// ask begins a query. In its rows the first two cells, a schema and a table, are joined.
	ask := func(rows *[][]string, sql string, args ...string) {
		group.Go(func() (err error) {
			*rows, err = texts(c.snapshot.Query(ctx, statement(c.dialect, sql, args...)))
			for i, row := range *rows {
				(*rows)[i] = append([]string{c.tableName(row[0], row[1])}, row[2:]...)
			}
			return err
		})
	}
	ofStream, stream := " WHERE LOWER(change_stream_name) = @p1", strings.ToLower(d.config.Stream)
	var all, tables, streamTables, streamColumns, keys, columns [][]string
	ask(&all, "SELECT '', '', s."+c.dialect.Quote("all")+" FROM information_schema.change_streams AS s"+ofStream,
		stream)
	if err := group.Wait(); err != nil { // it has fixed the snapshot's time
		return c, err
	}
	ask(&tables, "SELECT table_schema, table_name FROM information_schema.tables WHERE table_type = 'BASE TABLE'")
	ask(&streamTables,
		"SELECT table_schema, table_name, all_columns FROM information_schema.change_stream_tables"+ofStream, stream)
	ask(&streamColumns,
		"SELECT table_schema, table_name, column_name FROM information_schema.change_stream_columns"+ofStream, stream)
	ofTables, names := userSchemas, []string(nil)
	if only != "" {
		ofTables += " AND table_name = @p1"
		names = []string{only[strings.LastIndexByte(only, '.')+1:]}
	}
	ask(&keys, "SELECT table_schema, table_name, column_name, "+
		"column_ordering FROM information_schema.index_columns WHERE index_type = 'PRIMARY_KEY'"+
		" AND "+ofTables+" ORDER BY ordinal_position", names...)
	ask(&columns,
		"SELECT table_schema, table_name, column_name, is_generated, column_default IS NOT NULL, spanner_state"+
			" FROM information_schema.columns WHERE "+ofTables+" ORDER BY ordinal_position", names...)
	if err := group.Wait(); err != nil {
		return c, err
	}

	c.whole, c.forAll = make(map[string]bool), len(all) > 0 && all[0][1] == yes
	isTable := make(map[string]bool)
	for _, row := range tables {
		isTable[row[0]] = true
		if c.forAll {
			c.whole[row[0]] = true
		}
	}
	for _, row := range streamTables {
		c.whole[row[0]] = row[1] == yes
	}
	named := make(map[[2]string]bool)
	for _, row := range streamColumns {
		named[[2]string(row)] = true
	}
	c.keys = make(map[string][]string)
	c.descending = make(map[string][]string)
	c.watched = make(map[string][]string)
	for _, row := range keys {
		c.keys[row[0]] = append(c.keys[row[0]], row[1])
		if row[2] == "DESC" {
			c.descending[row[0]] = append(c.descending[row[0]], row[1])
		}
	}
	c.columns = make(map[string][]string)
	c.defaulted = make(map[string][]string)
	c.filling = make(map[string][]string)
	for _, row := range columns {
		table, column := row[0], row[1]
		if !isTable[table] { // a view
			continue
		}
		if row[4] != "COMMITTED" {
			if c.whole[table] && row[3] == yes {
				c.filling[table] = append(c.filling[table], column)
			}
			continue
		}
		c.columns[table] = append(c.columns[table], column)
		if row[3] == yes {
			c.defaulted[table] = append(c.defaulted[table], column)
		}
		whole, watched := c.whole[table]
		// A stream leaves out generated columns, unless they are in the key.
		if watched && (slices.Contains(c.keys[table], column) ||
			row[2] != "ALWAYS" && (whole || named[[2]string{table, column}])) {
			c.watched[table] = append(c.watched[table], column)
		}
	}
	return c, nil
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
