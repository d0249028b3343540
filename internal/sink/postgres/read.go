package postgres

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

const keysPerPage = 1000

// Equal implements [sink.Replica].
func (*Sink) Equal(t tideline.Type, source, stored json.RawMessage) bool {
	return replica.Equal(t, source, stored, time.Microsecond)
}

// read runs the queries on one snapshot of the database. Then, if it is not nil, gives those that follow.
func (s *Sink) read(ctx context.Context, queries []query, then func() []query) error {
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return classify(err)
	}
	defer release(ctx, conn)
	begin := []query{{sql: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"}, {sql: outputSettings}}
	err = send(ctx, conn, append(begin, queries...)...)
	if err == nil && then != nil {
		err = send(ctx, conn, then()...)
	}
	return classify(err)
}

// Lookup implements [sink.Replica].
func (s *Sink) Lookup(ctx context.Context, table schema.Table, keys []tideline.Key) ([]sink.Row, error) {
	name := s.rename.Target(table.Name)
	paths, err := replica.Paths(keys)
	if err != nil || len(keys) == 0 {
		return nil, err
	}
	target, err := s.catalog.Describe(ctx, name)
	if err != nil {
		return nil, err
	}
	maker, ids := versionIDs{pipeline: s.env.Pipeline}, make([][]byte, len(keys))
	for i, path := range paths {
		ids[i] = maker.of(name, path)
	}
	found, stored := make([]sink.Row, len(keys)), make(map[string]replica.Version, len(keys))
	var versions []query
	queries := []query{{
		sql: "SELECT WHERE to_regclass('" + schema.VersionsTable + "') IS NOT NULL",
		row: func([][]byte) { versions = []query{versionsOf(ids, stored)} },
	}}
	if target != nil {
		rows, err := s.lookupRows(table, target, keys, found)
		if err != nil {
			return nil, err
		}
		queries = append(queries, rows)
	}
	err = s.read(ctx, queries, func() []query { return versions })
	for i, id := range ids {
		found[i].Version = stored[string(id)].Time
	}
	return found, err
}

// lookupRows returns a query that fills in found.
func (s *Sink) lookupRows(
	table schema.Table, target *catalog.Table, keys []tideline.Key, found []sink.Row,
) (query, error) {
	wanted, err := newStatement(target, replica.Skip, keys[0], len(keys))
	if err != nil {
		return query{}, err
	}
	wanted.live = s.softDelete
	var positions []int
	for i, key := range keys {
		// A key that the target cannot hold is not there.
		if wanted.addKey(key) == nil {
			positions = append(positions, i)
		}
	}
	var c command
	sql := fmt.Sprintf("SELECT u.n%s FROM %s t, %s WHERE %s",
		selections(target, table.Columns), target.Stored, c.input(wanted), wanted.match())
	return query{sql: sql, params: c.params, row: func(values [][]byte) {
		row := &found[positions[integer(values[0])-1]]
		row.Found = true
		row.Values = replica.ValuesOf(table, func(column tideline.Column) json.RawMessage {
			return output(column, values[1+slices.Index(table.Columns, column)])
		})
	}}, nil
}

// selections returns the rest of a select list, with an item for each column.
func selections(target *catalog.Table, columns []tideline.Column) string {
	var items strings.Builder
	for _, source := range columns {
		item := "NULL"
		if column := target.Column(source.Name); column != nil {
			item = selection(column)
		}
		items.WriteString(", " + item)
	}
	return items.String()
}

// Keys implements [sink.Replica]. It holds no connection while it yields, so
// the caller can look rows up meanwhile.
func (s *Sink) Keys(ctx context.Context, table schema.Table) iter.Seq2[tideline.Key, error] {
	return func(yield func(tideline.Key, error) bool) {
		target, err := s.catalog.Describe(ctx, s.rename.Target(table.Name))
		var last tideline.Key
		for more := target != nil; more && err == nil; {
			var page []tideline.Key
			page, err = s.keysAfter(ctx, table, target, alive(target, s.softDelete), last)
			for _, last = range page {
				if !yield(last, nil) {
					return
				}
			}
			more = len(page) == keysPerPage
		}
		if err != nil {
			yield(nil, err)
		}
	}
}

// keysAfter returns the next page of the keys whose rows meet a condition on t.
func (s *Sink) keysAfter(ctx context.Context, table schema.Table, target *catalog.Table,
	condition string, last tideline.Key,
) ([]tideline.Key, error) {
	columns := table.KeyColumns()
	var order, bounds []string
	var c command
	for _, name := range table.PrimaryKey {
		i := slices.IndexFunc(columns, func(c tideline.Column) bool { return c.Name == name })
		column, err := target.Place(columns[i])
		if err != nil {
			return nil, err
		}
		order = append(order, operand(column))
		if last != nil {
			value, err := converter(column).Convert(table.Name, last[i])
			if err != nil {
				return nil, err
			}
			bounds = append(bounds, fmt.Sprintf("$%d::text::%s", c.param([]byte(value.String)), column.Type))
		}
	}
	sql := fmt.Sprintf("SELECT 0%s FROM %s t WHERE %s", selections(target, columns), target.Stored, condition)
	if len(bounds) > 0 {
		sql += fmt.Sprintf(" AND (%s) > (%s)", strings.Join(order, ", "), strings.Join(bounds, ", "))
	}
	if len(order) > 0 {
		sql += fmt.Sprintf(" ORDER BY %s LIMIT %d", strings.Join(order, ", "), keysPerPage)
	} else {
		sql += " LIMIT 1"
	}
	var page []tideline.Key
	err := s.read(ctx, []query{{sql: sql, params: c.params, row: func(values [][]byte) {
		key := make(tideline.Key, len(columns))
		for i, column := range columns {
			key[i] = replica.Cell{Column: column, Value: output(column, values[1+i])}
		}
		page = append(page, key)
	}}}, nil)
	if err != nil {
		return nil, err
	}
	return page, nil
}
