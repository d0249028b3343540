package catalog

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// A Probe tests the rights to one table, which is nil if it is yet to be
// created. Alter is true if it will need more columns.
type Probe func(ctx context.Context, name string, table *Table, alter bool) error

// Check tests every table that the pipeline delivers, and changes nothing. It
// reports all the tables that need an operator at once.
func (c *Catalog) Check(ctx context.Context, probe Probe) error {
	var hints []string
	var causes []error
	check := func(name string, need *schema.Table) error {
		err := c.check(ctx, name, need, probe)
		if err == nil || sink.Classify(err).Class == tideline.Transient {
			return err
		}
		if classed := sink.Classify(err); !slices.Contains(hints, classed.Hint) {
			hints, causes = append(hints, classed.Hint), append(causes, classed.Err)
		}
		return nil
	}
	if err := check(schema.VersionsTable, nil); err != nil {
		return err
	}
	tables, err := c.sourceTables(ctx)
	for i := 0; err == nil && i < len(tables); i++ {
		err = check(c.target(tables[i]), &tables[i])
	}
	if len(hints) > 0 {
		return sink.NeedsOperator(errors.Join(causes...), "%s", strings.Join(hints, ". Also, "))
	}
	return err
}

func (c *Catalog) check(ctx context.Context, name string, need *schema.Table, probe Probe) error {
	if err := checkName(name); need != nil && err != nil {
		return err
	}
	table, err := c.inspect(ctx, name)
	if err != nil {
		return err
	}
	// Only a running pipeline knows which tables it has made.
	if table == nil && need != nil && (c.remember != nil || c.config.FixedSchema) {
		tables, err := c.RecentTables(ctx, *need)
		if err == nil {
			_, err = c.former(ctx, need.Name, tables)
		}
		if err != nil {
			return err
		}
	}
	if err := c.judge(name, table, need); err != nil {
		return err
	}
	if batcher, ok := c.database.(Batcher); ok && table == nil && need != nil {
		err = batcher.CheckCreate(ctx, definition(name, *need, *need))
	} else if table != nil && need != nil {
		err = table.takesWholeRows(*need)
	}
	if err != nil {
		return err
	}
	return probe(ctx, name, table, table != nil && need != nil && len(table.missing(need.Columns)) > 0)
}

// Unfit looks for a fault of a whole table behind a refusal of some rows, which
// the rows alone do not show. It returns nil if it finds none.
func (c *Catalog) Unfit(ctx context.Context, rows []*replica.Row) error {
	suspects := make(map[string]*Table)
	c.mu.Lock()
	for _, row := range rows {
		table := c.tables[row.Target]
		if table != nil && slices.ContainsFunc(table.Columns, func(c Column) bool { return c.Required && !c.Key }) {
			suspects[row.Table] = table
		}
	}
	c.mu.Unlock()
	if len(suspects) == 0 {
		return nil
	}
	tables, err := c.sourceTables(ctx)
	for _, source := range tables {
		if table := suspects[source.Name]; table != nil && err == nil {
			err = sink.InTable(source.Name, table.takesWholeRows(source))
		}
	}
	return err
}
