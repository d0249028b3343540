package source

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline/internal/schema"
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
	// Types changes when the type of a watched column does.
	Types uint32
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
	outline := Outline{ForAll: c.forAll, Types: c.types, Tables: make(map[string]TableOutline, len(c.columns))}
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
