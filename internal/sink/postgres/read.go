package postgres

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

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

// read runs fn on one snapshot of the database.
func (s *Sink) read(ctx context.Context, fn func(pgx.Tx) error) error {
	options := pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}
	return classify(pgx.BeginTxFunc(ctx, s.pool, options, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, outputSettings); err != nil {
			return err
		}
		return fn(tx)
	}))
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
	found := make([]sink.Row, len(keys))
	err = s.read(ctx, func(tx pgx.Tx) error {
		if target != nil {
			if err := lookupRows(ctx, tx, table, target, keys, found); err != nil {
				return err
			}
		}
		var versioned bool
		if err := tx.QueryRow(ctx, "SELECT to_regclass($1) IS NOT NULL", schema.VersionsTable).Scan(&versioned); err != nil || !versioned {
			return err
		}
		stored, err := versions(ctx, tx.Conn(), ids)
		for i, id := range ids {
			found[i].Version = stored[string(id)].Time
		}
		return err
	})
	return found, err
}

func lookupRows(ctx context.Context, tx pgx.Tx, table schema.Table, target *catalog.Table, keys []tideline.Key, found []sink.Row) error {
	wanted, err := newStatement(target, replica.Skip, keys[0], nil)
	if err != nil {
		return err
	}
	var positions []int
	for i, key := range keys {
		// A key that the target cannot hold is not there.
		if wanted.add(key, nil) == nil {
			positions = append(positions, i)
		}
	}
	query := fmt.Sprintf("SELECT u.n, %s FROM %s t, %s WHERE %s", selections(target, table.Columns), target.Stored, wanted.input(), wanted.match())
	rows, err := tx.Query(ctx, query, wanted.arguments()...)
	if err != nil {
		return err
	}
	var n int64
	var selected [][]byte
	_, err = pgx.ForEachRow(rows, []any{&n, &selected}, func() error {
		row := &found[positions[n-1]]
		row.Found = true
		row.Values = replica.ValuesOf(table, func(column tideline.Column) json.RawMessage {
			return output(column, selected[slices.Index(table.Columns, column)])
		})
		return nil
	})
	return err
}

// selections returns SQL for an array with one element for each column.
func selections(target *catalog.Table, columns []tideline.Column) string {
	list := make([]string, len(columns))
	for i, source := range columns {
		list[i] = "NULL"
		if column := target.Column(source.Name); column != nil {
			list[i] = selection(column)
		}
	}
	return "ARRAY[" + strings.Join(list, ", ") + "]::text[]"
}

// Keys implements [sink.Replica]. It holds no connection while it yields, so
// the caller can look rows up meanwhile.
func (s *Sink) Keys(ctx context.Context, table schema.Table) iter.Seq2[tideline.Key, error] {
	return func(yield func(tideline.Key, error) bool) {
		target, err := s.catalog.Describe(ctx, s.rename.Target(table.Name))
		var last tideline.Key
		for more := target != nil; more && err == nil; {
			var page []tideline.Key
			err = s.read(ctx, func(tx pgx.Tx) (err error) {
				page, err = keysAfter(ctx, tx, table, target, last)
				return err
			})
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

func keysAfter(ctx context.Context, tx pgx.Tx, table schema.Table, target *catalog.Table, last tideline.Key) ([]tideline.Key, error) {
	columns := table.KeyColumns()
	var order, bounds []string
	var arguments []any
	for _, name := range table.PrimaryKey {
		i := slices.IndexFunc(columns, func(c tideline.Column) bool { return c.Name == name })
		column, err := target.Place(columns[i])
		if err != nil {
			return nil, err
		}
		order = append(order, "t."+quote(column.Name))
		if last != nil {
			value, err := converter(column).Convert(table.Name, last[i])
			if err != nil {
				return nil, err
			}
			arguments = append(arguments, value)
			bounds = append(bounds, fmt.Sprintf("$%d::text::%s", len(arguments), column.Type))
		}
	}
	key, after := strings.Join(order, ", "), "true"
	if last != nil {
		after = fmt.Sprintf("(%s) > (%s)", key, strings.Join(bounds, ", "))
	}
	query := fmt.Sprintf("SELECT %s FROM %s t WHERE %s ORDER BY %s LIMIT %d", selections(target, columns), target.Stored, after, key, keysPerPage)
	rows, err := tx.Query(ctx, query, arguments...)
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (tideline.Key, error) {
		var selected [][]byte
		err := row.Scan(&selected)
		key := make(tideline.Key, len(selected))
		for i, value := range selected {
			key[i] = replica.Cell{Column: columns[i], Value: output(columns[i], value)}
		}
		return key, err
	})
}
