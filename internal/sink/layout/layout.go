// Package layout serves the sinks that write every column of a row, whichever
// ones a change carries. It keeps what they work out for each table, and
// notices when the table's columns change.
package layout

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// A Cache holds a layout for each table. It is safe for concurrent use.
type Cache[L any] struct {
	source sink.Source
	build  func(context.Context, schema.Table) (L, error)
	slots  sync.Map // of *slot[L], by table

	// reading lets one table at a time find that known is out of date.
	reading *semaphore.Weighted
	known   atomic.Pointer[[]schema.Table]
}

type slot[L any] struct {
	building *semaphore.Weighted
	built    atomic.Pointer[built[L]]
}

type built[L any] struct {
	table  schema.Table
	layout L
}

// NewCache returns a cache that calls build for one table at most once at a time.
func NewCache[L any](source sink.Source, build func(context.Context, schema.Table) (L, error)) *Cache[L] {
	return &Cache[L]{source: source, build: build, reading: semaphore.NewWeighted(1)}
}

// For returns a layout that has all the change's columns, with their types.
func (c *Cache[L]) For(ctx context.Context, change *tideline.Change) (layout L, err error) {
	s := c.slot(change.Table)
	if b := s.built.Load(); b != nil && fits(b.table, change) {
		return b.layout, nil
	}
	if err := s.building.Acquire(ctx, 1); err != nil {
		return layout, sink.Transient(err, "table %q is still being set up; delivery resumes by itself", change.Table)
	}
	defer s.building.Release(1)
	if b := s.built.Load(); b != nil && fits(b.table, change) {
		return b.layout, nil
	}
	table, err := c.describe(ctx, change)
	if err != nil {
		return layout, err
	}
	layout, err = c.build(ctx, table)
	if err == nil {
		s.built.Store(&built[L]{table, layout})
	}
	return layout, err
}

// Read returns the source's tables as they are now.
func (c *Cache[L]) Read(ctx context.Context) ([]schema.Table, error) {
	tables, err := c.source.Tables(ctx)
	if err != nil {
		return nil, Unreadable(err)
	}
	c.known.Store(&tables)
	return tables, nil
}

// Known returns the source's tables as they were last read.
func (c *Cache[L]) Known() []schema.Table {
	if tables := c.known.Load(); tables != nil {
		return *tables
	}
	return nil
}

// Forget makes the table's next change build its layout again.
func (c *Cache[L]) Forget(table string) { c.slot(table).built.Store(nil) }

// Unreadable classes a failure to read the source on a sink's behalf.
func Unreadable(err error) error {
	return sink.Transient(err, "the sink cannot read the source database; delivery resumes by itself")
}

func (c *Cache[L]) slot(table string) *slot[L] {
	s, ok := c.slots.Load(table)
	if !ok {
		s, _ = c.slots.LoadOrStore(table, &slot[L]{building: semaphore.NewWeighted(1)})
	}
	return s.(*slot[L])
}

// describe returns the change's table as the source has it, together with
// whatever the change has and the source has since dropped or altered.
func (c *Cache[L]) describe(ctx context.Context, change *tideline.Change) (schema.Table, error) {
	if err := c.reading.Acquire(ctx, 1); err != nil {
		return schema.Table{}, Unreadable(err)
	}
	defer c.reading.Release(1)
	named := func(t schema.Table) bool { return t.Name == change.Table }
	known := c.Known()
	if i := slices.IndexFunc(known, named); i >= 0 && fits(known[i], change) {
		return known[i], nil
	}
	tables, err := c.Read(ctx)
	if err != nil {
		return schema.Table{}, err
	}
	table := schema.Table{Name: change.Table}
	if i := slices.IndexFunc(tables, named); i >= 0 {
		table = tables[i]
	}
	if !hasKey(table, change.Key) { // the table has gone, and another may have its name
		table.PrimaryKey = nil
		for _, part := range change.Key {
			table.PrimaryKey = append(table.PrimaryKey, part.Name)
		}
	}
	table.Columns = slices.Clone(table.Columns)
	for _, column := range change.Columns {
		if i := slices.IndexFunc(table.Columns, func(c tideline.Column) bool { return c.Name == column.Name }); i >= 0 {
			table.Columns[i] = column
		} else {
			table.Columns = append(table.Columns, column)
		}
	}
	return table, nil
}

func fits(table schema.Table, change *tideline.Change) bool {
	return covers(table.Columns, change.Columns) && hasKey(table, change.Key)
}

func hasKey(table schema.Table, key tideline.Key) bool {
	return len(key) == len(table.PrimaryKey) &&
		!slices.ContainsFunc(key, func(part tideline.KeyPart) bool { return !table.IsKey(part.Name) })
}

// covers reports whether all has each of some. Both are usually in the table's
// order, and it then takes one pass.
func covers(all, some []tideline.Column) bool {
	rest := all
	for _, column := range some {
		if i := slices.Index(rest, column); i >= 0 {
			rest = rest[i+1:]
		} else if !slices.Contains(all, column) {
			return false
		}
	}
	return true
}
