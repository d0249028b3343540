package catalog

import (
	"context"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// This file follows a table that the source has renamed. Only one that the pipeline has made
// is renamed in the target. Of any other, an operator is told the SQL. Its rows have no
// versions under the new name, until the backfill that any new name is owed.

// renames returns those that the target can follow: the former name is gone from the
// source, and the new one is delivered. The source is asked once for each read of its tables.
func (c *Catalog) renames(ctx context.Context, tables []schema.Table) ([]schema.Rename, error) {
	if err := c.reading.Acquire(ctx, 1); err != nil {
		return nil, sink.Transient(err, "cannot read the source's schema")
	}
	defer c.reading.Release(1)
	if !c.recent.hasRenames {
		c.recent.renames = c.source.Renames(ctx)
		c.recent.hasRenames = true
	}
	return slices.DeleteFunc(slices.Clone(c.recent.renames), func(r schema.Rename) bool {
		return find(tables, r.From).Name != "" || find(tables, r.To).Name == "" ||
			schemaOf(r.From) != schemaOf(r.To) || replica.Rename(c.config.Rename).Places(r)
	}), nil
}

func schemaOf(table string) string { return table[:strings.IndexByte(table, '.')+1] }

// former returns the target's table that has the rows of one which it lacks, or nil. With
// an error, that table is not the pipeline's to rename.
func (c *Catalog) former(ctx context.Context, name string, tables []schema.Table) (*Table, error) {
	renames, err := c.renames(ctx, tables)
	if err != nil {
		return nil, err
	}
	for _, r := range slices.Backward(renames) {
		if r.To != name {
			continue
		}
		table, err := c.Describe(ctx, r.From)
		if err != nil {
			return nil, err
		}
		if table != nil {
			return c.inherit(ctx, table, name)
		}
	}
	return nil, nil
}

// inherit passes a table's origin on to its new name. It returns nil if the pipeline has
// made a table of that name since, which has left this one out of date.
func (c *Catalog) inherit(ctx context.Context, table *Table, name string) (*Table, error) {
	origin, err := c.origin(ctx, table.Name, found)
	if err != nil {
		return nil, err
	}
	if origin == made {
		origin = renamed
	}
	origin, err = c.origin(ctx, name, origin)
	switch {
	case err != nil, origin == made:
		return nil, err
	case origin == found, c.config.FixedSchema:
		return table, sink.NeedsOperator(nil, "the source has renamed table %q to %q; "+
			"do the same in the target, and delivery resumes by itself: %s",
			table.Name, name, c.database.RenameSQL(table, name))
	default:
		return table, nil
	}
}

// followRename is for a table that the target lacks. It reports whether it has made it by
// a rename. Its error is a [replica.Renamed] if the need is a former name.
func (c *Catalog) followRename(ctx context.Context, need schema.Table, tables []schema.Table) (bool, error) {
	renames, err := c.renames(ctx, tables)
	if err != nil {
		return false, err
	}
	if i := slices.IndexFunc(renames, func(r schema.Rename) bool { return r.From == need.Name }); i >= 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.formerNames[need.Name] = renames[i]
		return false, new(replica.Renamed(renames[i]))
	}
	table, err := c.former(ctx, need.Name, tables)
	if table == nil || err != nil {
		return false, err
	}
	err = c.database.Alter(ctx, c.database.RenameSQL(table, need.Name))
	// Another worker may have been first.
	if after, _ := c.Describe(ctx, need.Name); after != nil {
		return true, nil
	}
	return true, err
}

// checkFormerNames spares a backlog under a former name a look at the source for each write.
func (c *Catalog) checkFormerNames(rows []*replica.Row) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range c.formerNames {
		isOfTable := func(row *replica.Row) bool { return row.Table == r.From }
		isLater := func(row *replica.Row) bool { return isOfTable(row) && !row.Last().CommitTime.Before(r.At) }
		if slices.ContainsFunc(rows, isOfTable) && !slices.ContainsFunc(rows, isLater) {
			return new(replica.Renamed(r))
		}
	}
	return nil
}
