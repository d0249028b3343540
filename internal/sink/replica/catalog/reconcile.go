package catalog

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

func (c *Catalog) reconcile(ctx context.Context, name string, need *schema.Table) (*Table, error) {
	var last error
	for range raceAttempts {
		table, err := c.step(ctx, name, need)
		if err != nil && !errors.Is(err, ErrRace) {
			return nil, err
		} else if table != nil {
			return table, nil
		}
		last = err
		if err != nil {
			select {
			case <-time.After(rand.N(racePause)):
			case <-ctx.Done():
			}
		}
	}
	return nil, sink.Transient(last,
		"the target keeps refusing to change the schema of table %q; delivery resumes when it accepts", name)
}

// step returns the table if it is ready, and otherwise makes one change to it.
func (c *Catalog) step(ctx context.Context, name string, need *schema.Table) (*Table, error) {
	table, err := c.inspect(ctx, name)
	switch {
	case err != nil:
		return nil, err
	case need == nil && table == nil && !c.config.FixedSchema:
		return nil, c.database.CreateVersions(ctx)
	case need == nil:
		return table, c.judge(name, table, nil)
	case table != nil && len(table.missing(need.Columns))+len(table.mistypedColumns(need.Columns)) == 0:
		return table, sink.InTable(need.Name, c.judge(name, table, need))
	}
	var tables []schema.Table
	if table != nil && len(table.mistypedColumns(need.Columns)) > 0 {
		tables, err = c.presentTables(ctx) // which tell whether the change is out of date, or the target
	} else {
		tables, err = c.RecentTables(ctx, *need)
	}
	if err != nil {
		return nil, err
	}
	table, err = c.mend(ctx, name, table, *need, tables)
	if _, isRenamed := errors.AsType[*replica.Renamed](err); isRenamed || errors.Is(err, ErrRace) {
		return nil, err
	}
	return table, sink.InTable(need.Name, err)
}

// mend is step for a table that is nil or does not fit, given the source's tables.
func (c *Catalog) mend(
	ctx context.Context, name string, table *Table, need schema.Table, tables []schema.Table,
) (*Table, error) {
	source := find(tables, need.Name)
	if table == nil {
		tried, err := c.followRename(ctx, need, tables)
		if tried || err != nil {
			return nil, err
		}
	} else {
		tried, err := c.retype(ctx, table, source)
		if tried || err != nil {
			return nil, err
		}
		table.findOutdated(need, source)
	}
	if err := c.judge(name, table, &need); err != nil {
		return nil, err
	}
	if table == nil {
		return nil, c.create(ctx, definition(name, need, source), tables)
	}
	var missing []tideline.Column
	for _, column := range table.missing(need.Columns) {
		missing = withColumn(missing, asItIsNow(column, source))
	}
	if len(missing) > 0 {
		return nil, c.database.AddColumns(ctx, table, missing)
	}
	return table, nil
}

// judge returns what only an operator can fix about a table, which may be nil.
func (c *Catalog) judge(name string, table *Table, need *schema.Table) error {
	if table == nil && c.config.FixedSchema {
		return sink.NeedsOperator(nil, "table %q is missing in the target and sink.fixedSchema is set; "+
			"create it, and delivery resumes by itself", name)
	}
	if table == nil || need == nil {
		return nil
	}
	if err := table.accepts(*need, c.allowsConstraints()); err != nil {
		return err
	}
	if missing := table.missing(need.Columns); len(missing) > 0 && c.config.FixedSchema {
		_, err := table.Place(missing[0])
		return err
	}
	return nil
}

// definition prefers the source's table, for its key order and full column list.
func definition(name string, need, source schema.Table) schema.Table {
	table := schema.Table{Name: name, PrimaryKey: need.PrimaryKey}
	sameKey := len(source.PrimaryKey) == len(need.PrimaryKey) &&
		!slices.ContainsFunc(need.KeyColumns(), func(old tideline.Column) bool {
			now := asItIsNow(old, source)
			return !source.IsKey(old.Name) || now != old && !replica.Converts(old.Type, now.Type)
		})
	if sameKey {
		table.PrimaryKey = source.PrimaryKey
		table.Descending = source.Descending
		table.Columns = slices.Clone(source.Columns)
	}
	for _, column := range need.Columns {
		table.Columns = withColumn(table.Columns, column)
	}
	table.Columns = slices.DeleteFunc(table.Columns, func(c tideline.Column) bool { return !replica.Known(c.Type) })
	return table
}

// create makes a table, and if the target can do so at once, all the other
// source tables that it lacks.
func (c *Catalog) create(ctx context.Context, table schema.Table, tables []schema.Table) error {
	if _, err := c.origin(ctx, table.Name, made); err != nil {
		return err
	}
	batcher, ok := c.database.(Batcher)
	if !ok {
		return c.database.Create(ctx, table)
	}
	if err := batcher.CheckCreate(ctx, table); err != nil {
		return err
	}
	c.creating.Lock()
	defer c.creating.Unlock()
	// The batch that held the lock may have made it.
	if existing, err := c.Describe(ctx, table.Name); existing != nil || err != nil {
		return err
	}
	renames, err := c.renames(ctx, tables)
	if err != nil {
		return err
	}
	batch, places := []schema.Table{table}, map[string]bool{replica.Place(table.Name): true}
	for _, source := range tables {
		other := definition(c.target(source), source, source)
		if places[replica.Place(other.Name)] || checkName(other.Name) != nil || batcher.CheckCreate(ctx, other) != nil {
			continue
		}
		if slices.ContainsFunc(renames, func(r schema.Rename) bool { return r.To == source.Name }) {
			continue // it may come of a rename
		}
		places[replica.Place(other.Name)] = true
		existing, err := c.Describe(ctx, other.Name)
		if err == nil && existing == nil {
			batch = append(batch, other)
			_, err = c.origin(ctx, other.Name, made)
		}
		if err != nil {
			return err
		}
	}
	err = batcher.CreateAll(ctx, batch)
	if err == nil || len(batch) == 1 {
		return err
	}
	// The fault may be another table's, and a batch can stop half way.
	if existing, err := c.Describe(ctx, table.Name); existing != nil || err != nil {
		return err
	}
	return c.database.Create(ctx, table)
}
