//go:build replicas

package simulation

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

const columnDefault = "7"

// migrations are the schema changes of a year. Nothing changes them once they are made.
type migrations struct {
	// columns has the times at which the first table gets a column with a default, which the stream does not show.
	columns []time.Time
	// toggles has those at which the second joins the stream, and leaves it, in turn.
	toggles []time.Time
}

func countUpTo(times []time.Time, at time.Time) int {
	return len(slices.DeleteFunc(slices.Clone(times), at.Before))
}

func (m migrations) watches(table string, at time.Time) bool {
	return table == tables[0].Name || countUpTo(m.toggles, at)%2 == 1
}

// added returns the columns that a table has gained by a time.
func (m migrations) added(table string, at time.Time) (added []tideline.Column) {
	for i := 0; table == tables[0].Name && i < countUpTo(m.columns, at); i++ {
		added = append(added, tideline.Column{Name: fmt.Sprint("c", i), Type: tideline.TypeInt64})
	}
	return added
}

// widen gives a whole row its table's added columns.
func (m migrations) widen(row mod) mod {
	row.written = maps.Clone(row.written)
	for _, column := range m.added(row.row.table, row.at) {
		row.written[column.Name] = columnDefault
	}
	return row
}

// A migratingSource is the source as a year has it. It serves snapshots, repairs, reviews and audits.
type migratingSource struct {
	*year
	shape *shape.Shape
	// reach is the way to it.
	reach func(context.Context) error
}

func (s migratingSource) Shape() *shape.Shape { return s.shape }
func (migratingSource) Close()                {}

func (s migratingSource) Now(ctx context.Context) (time.Time, error) {
	return time.Now().UTC(), s.reach(ctx)
}

func (s migratingSource) Tables(ctx context.Context) ([]schema.Table, error) {
	return s.TablesAt(ctx, time.Time{}, "")
}

func (s migratingSource) TablesAt(ctx context.Context, at time.Time, only string) (found []schema.Table, err error) {
	at = orNow(at)
	for _, table := range tables {
		if s.migrations.watches(table.Name, at) && (only == "" || only == table.Name) {
			table.Columns = slices.Concat(columns, s.migrations.added(table.Name, at))
			found = append(found, table)
		}
	}
	return found, s.reach(ctx)
}

func orNow(at time.Time) time.Time {
	if at.IsZero() {
		return time.Now().UTC()
	}
	return at
}

func (s migratingSource) Outline(ctx context.Context) (source.Outline, error) {
	outline := source.Outline{At: time.Now().UTC(), Tables: make(map[string]source.TableOutline)}
	for _, table := range tables {
		added := schema.Table{Columns: s.migrations.added(table.Name, outline.At)}.ColumnNames()
		t := source.TableOutline{
			Columns: append(table.ColumnNames(), added...), Key: table.PrimaryKey, Defaulted: added,
		}
		if s.migrations.watches(table.Name, outline.At) {
			t.Watched, t.Whole = t.Columns, true
		}
		outline.Tables[table.Name] = t
	}
	return outline, s.reach(ctx)
}

func (s migratingSource) Stream(ctx context.Context) (source.Stream, error) {
	return source.Stream{Name: "changes", Retention: retention}, s.reach(ctx)
}

func (s migratingSource) Statements(ctx context.Context) (statements []source.Statement, err error) {
	for i, at := range slices.SortedFunc(slices.Values(s.migrations.columns), time.Time.Compare) {
		if !at.After(time.Now()) {
			text := fmt.Sprintf("ALTER TABLE %s ADD COLUMN c%d INT64 DEFAULT (%s)", tables[0].Name, i, columnDefault)
			statements = append(statements, source.Statement{At: at, Text: text})
		}
	}
	return statements, s.reach(ctx)
}

func (migratingSource) Renames(context.Context) []schema.Rename       { return nil }
func (migratingSource) Links(context.Context) ([]schema.Link, error)  { return nil, nil }
func (migratingSource) Origin(context.Context) (schema.Origin, error) { return schema.Origin{}, nil }

func (s migratingSource) Count(ctx context.Context, table string) (int64, error) {
	return int64(len(s.stream.rowsAt(table, time.Now()))), s.reach(ctx)
}

func (s migratingSource) HasRows(ctx context.Context, table string) (bool, error) {
	count, err := s.Count(ctx, table)
	return count > 0, err
}

// read visits up to limit of the rows that are wanted, shaped and in the order of their keys.
func (s migratingSource) read(
	ctx context.Context, table string, at time.Time, limit int, wanted func(id int) bool, visit source.Visit,
) error {
	if err := s.reach(ctx); err != nil {
		return err
	}
	rows := slices.DeleteFunc(s.stream.rowsAt(table, at), func(m mod) bool { return !wanted(m.row.id) })
	for _, m := range rows[:min(len(rows), limit)] {
		row := s.migrations.widen(m).change()
		row.Snapshot = true
		row.Columns = slices.Concat(columns, s.migrations.added(table, at))
		if err := s.shape.Read(&row); err != nil {
			return err
		}
		if err := visit(row); err != nil {
			return err
		}
	}
	return nil
}

func idOf(key tideline.Key) int { return rowKeyOf(&tideline.Change{Key: key}).id }

func (s migratingSource) Page(
	ctx context.Context, table schema.Table, after tideline.Key, limit int, at time.Time, visit source.Visit,
) error {
	wanted := func(id int) bool { return after == nil || id > idOf(after) }
	return s.read(ctx, table.Name, orNow(at), limit, wanted, visit)
}

func (s migratingSource) Lookup(
	ctx context.Context, table schema.Table, keys []tideline.Key, at time.Time, visit source.Visit,
) (time.Time, error) {
	at = orNow(at)
	wanted := func(id int) bool {
		return slices.ContainsFunc(keys, func(key tideline.Key) bool { return idOf(key) == id })
	}
	return at, s.read(ctx, table.Name, at, len(keys), wanted, visit)
}

func (s migratingSource) Chunks(ctx context.Context, table schema.Table, at time.Time) ([]schema.Chunk, error) {
	return chunksOf(table, at), s.reach(ctx)
}

func (s migratingSource) ReadChunk(ctx context.Context, chunk schema.Chunk, visit source.Visit) error {
	wanted := func(id int) bool { return id%chunksATable == int(chunk.Partition[0]) }
	return s.read(ctx, chunk.Table.Name, chunk.At, s.plan.workload.keys, wanted, func(row rowcodec.Change) error {
		if row.Op == tideline.Delete && !chunk.Removals {
			return nil
		}
		return visit(row)
	})
}

func (s migratingSource) ReadRows(ctx context.Context, table string, keys []tideline.Key) ([]tideline.Change, error) {
	return s.ReadRowsAt(ctx, table, keys, time.Now().UTC())
}

func (s migratingSource) ReadRowsAt(
	ctx context.Context, table string, keys []tideline.Key, at time.Time,
) ([]tideline.Change, error) {
	rows := make([]tideline.Change, len(keys))
	for i, key := range keys {
		rows[i] = mod{row: rowKey{table, idOf(key)}, op: tideline.Delete, at: at}.change().Change
		rows[i].Snapshot = true
	}
	_, err := s.Lookup(ctx, tableNamed(table), keys, at, func(row rowcodec.Change) error {
		i := slices.IndexFunc(keys, func(key tideline.Key) bool { return idOf(key) == idOf(row.Key) })
		rows[i] = row.Change
		return nil
	})
	return rows, err
}

// streamed returns the changes that the migrating stream has of the timeline's, shaped.
func (s migratingSource) streamed(_ context.Context, changes []rowcodec.Change) ([]rowcodec.Change, error) {
	changes = slices.DeleteFunc(changes, func(c rowcodec.Change) bool {
		return !s.migrations.watches(c.Table, c.CommitTime)
	})
	for i := range changes {
		c := &changes[i]
		if c.Op == tideline.Insert {
			row := mod{row: rowKeyOf(&c.Change), at: c.CommitTime, written: cellsOf(c.New)}
			c.New = s.migrations.widen(row).written.encode()
			c.Columns = slices.Concat(columns, s.migrations.added(c.Table, c.CommitTime))
		}
	}
	return s.shape.Apply(changes, true)
}
