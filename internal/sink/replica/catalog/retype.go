package catalog

import (
	"context"
	"encoding/hex"
	"slices"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// This file follows a column from STRING to BYTES or back, which Spanner does with no loss.
// Only a table that the pipeline has made is changed. Of any other, an operator is told the SQL.

// What is remembered of a table.
const made, renamed, found = "made", "renamed", "found"

// origin returns what is remembered of a table, which is the given word if nothing was.
func (c *Catalog) origin(ctx context.Context, name, word string) (string, error) {
	if c.remember == nil {
		return found, nil
	}
	digest := replica.DigestOf(c.config.URL, c.config.Database, name)
	return c.remember(ctx, "table/"+hex.EncodeToString(digest[:]), word)
}

// retypeSQL returns "" unless the column holds what Spanner converts to the type.
func (t *Table) retypeSQL(column *Column, to tideline.Type) string {
	from, converts := map[tideline.Type]tideline.Type{
		tideline.TypeBytes: tideline.TypeString, tideline.TypeProto: tideline.TypeString,
		tideline.TypeString: tideline.TypeBytes,
	}[to]
	if !converts || column.Key || !t.database.Accepts(column, from) {
		return ""
	}
	return t.database.RetypeSQL(t, column, to)
}

// retype changes one column whose type the source has changed, and reports whether it has tried.
func (c *Catalog) retype(ctx context.Context, table *Table, source schema.Table) (bool, error) {
	mistyped := table.mistypedColumns(source.Columns)
	i := slices.IndexFunc(mistyped, func(now tideline.Column) bool {
		return table.retypeSQL(table.Column(now.Name), now.Type) != ""
	})
	if i < 0 || c.config.FixedSchema {
		return false, nil
	}
	origin, err := c.origin(ctx, table.Name, found)
	if err != nil || origin == found {
		return false, err
	}
	now := mistyped[i]
	err = c.database.Alter(ctx, table.retypeSQL(table.Column(now.Name), now.Type))
	if err == nil {
		return true, nil
	}
	// Another worker may have been first.
	after, _ := c.Describe(ctx, table.Name)
	if after != nil && len(after.mistypedColumns([]tideline.Column{now})) == 0 {
		return true, nil
	}
	return true, err
}
