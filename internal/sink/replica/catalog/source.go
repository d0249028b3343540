package catalog

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// This file reads the source's schema. A read takes time for each table, so one
// for each table would be quadratic.

// A read of the source is used for at least this many times as long as it took.
const reuseFactor = 10

// A sourceRead is the source's tables as they were lately.
type sourceRead struct {
	tables  []schema.Table
	expires time.Time
	// renames are read after the tables, and only once the target lacks one.
	renames    []schema.Rename
	hasRenames bool
}

// has reports whether the read has the table, with each of its columns at its type.
func (r sourceRead) has(need schema.Table) bool {
	columns := find(r.tables, need.Name).Columns
	return len(columns) > 0 && !slices.ContainsFunc(need.Columns, func(c tideline.Column) bool {
		return !slices.Contains(columns, c)
	})
}

// find returns the zero table if none has the name.
func find(tables []schema.Table, name string) schema.Table {
	if i := slices.IndexFunc(tables, func(t schema.Table) bool { return t.Name == name }); i >= 0 {
		return tables[i]
	}
	return schema.Table{}
}

// RecentTables returns the pipeline's tables, with the columns that the sink adds. It reads
// the source unless a recent read has all that is needed. The caller must not modify them.
func (c *Catalog) RecentTables(ctx context.Context, needed ...schema.Table) ([]schema.Table, error) {
	if err := c.reading.Acquire(ctx, 1); err != nil {
		return nil, sink.Transient(err, "cannot read the source's schema")
	}
	defer c.reading.Release(1)
	lacks := func(need schema.Table) bool { return !c.recent.has(need) }
	if time.Now().Before(c.recent.expires) && !slices.ContainsFunc(needed, lacks) {
		return c.recent.tables, nil
	}
	return c.readAndKeep(ctx)
}

// presentTables is [Catalog.RecentTables] for a caller that needs them as they are now.
func (c *Catalog) presentTables(ctx context.Context) ([]schema.Table, error) {
	if err := c.reading.Acquire(ctx, 1); err != nil {
		return nil, sink.Transient(err, "cannot read the source's schema")
	}
	defer c.reading.Release(1)
	return c.readAndKeep(ctx)
}

func (c *Catalog) readAndKeep(ctx context.Context) ([]schema.Table, error) {
	began := time.Now()
	tables, err := c.sourceTables(ctx)
	if err == nil {
		c.recent = sourceRead{tables: tables, expires: time.Now().Add(max(maxAge, reuseFactor*time.Since(began)))}
	}
	return tables, err
}

// sourceTables returns the pipeline's tables, with the columns that the sink adds.
func (c *Catalog) sourceTables(ctx context.Context) ([]schema.Table, error) {
	tables, err := c.source.Tables(ctx)
	if _, classed := errors.AsType[*tideline.SinkError](err); err != nil && !classed {
		return nil, sink.Transient(err, "cannot read the source's schema")
	}
	if c.config.SoftDelete {
		tables = slices.Clone(tables)
		for i := range tables {
			tables[i].Columns = withColumn(slices.Clip(tables[i].Columns), replica.DeletedAt)
		}
	}
	return tables, err
}
