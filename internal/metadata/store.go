// Package metadata keeps pipelines' durable state in a Spanner database:
// partitions and their positions, keys' queues, and dead letters.
//
// It uses reads by key and mutations rather than SQL. They lock only the rows
// that they name, and users' text never meets a parser.
package metadata

import (
	"context"
	"errors"
	"math/rand/v2"
	"reflect"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

var (
	// ErrNotFound reports that a pipeline, partition or dead letter does not exist.
	ErrNotFound = errors.New("not found")
	// ErrSuperseded reports that another execution owns the pipeline now.
	ErrSuperseded = errors.New("another execution owns the pipeline")
	// ErrLeaseLost reports that another reader has the partition now.
	ErrLeaseLost = errors.New("another reader holds the partition's lease")
)

// A Store is one metadata database, shared by pipelines. It is safe for
// concurrent use.
type Store struct{ db *spannerdb.DB }

// Open returns a store, without waiting to learn whether its database exists.
func Open(ctx context.Context, database string) (*Store, error) {
	db, err := spannerdb.Open(ctx, database, "")
	if err != nil {
		return nil, err
	}
	return &Store{db}, nil
}

// Close releases the store's client.
func (s *Store) Close() { s.db.Close() }

// A reader is a transaction of either kind.
type reader interface {
	ReadWithOptions(ctx context.Context, table string, keys spanner.KeySet, columns []string, opts *spanner.ReadOptions) *spanner.RowIterator
}

// cells are a row's values by column name. Their types are as mixed as the columns'.
type cells = map[string]any

// each reads rows into a struct whose field names, or spanner tags, are the
// columns to read.
func each[Row any](ctx context.Context, txn reader, table string, keys spanner.KeySet, limit int, visit func(Row) error) error {
	var columns []string
	var paths [][]int
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Row]()) {
		if field.Anonymous {
			continue
		}
		name := field.Tag.Get("spanner")
		if name == "" {
			name = field.Name
		}
		columns, paths = append(columns, name), append(paths, field.Index)
	}
	return txn.ReadWithOptions(ctx, table, keys, columns, &spanner.ReadOptions{Limit: limit}).Do(func(r *spanner.Row) error {
		var row Row
		for i, path := range paths {
			if err := r.Column(i, reflect.ValueOf(&row).Elem().FieldByIndex(path).Addr().Interface()); err != nil {
				return err
			}
		}
		return visit(row)
	})
}

func all[Row any](ctx context.Context, txn reader, table string, keys spanner.KeySet) (rows []Row, err error) {
	err = each(ctx, txn, table, keys, 0, func(row Row) error {
		rows = append(rows, row)
		return nil
	})
	return rows, err
}

func one[Row any](ctx context.Context, txn reader, table string, key spanner.Key) (row Row, err error) {
	rows, err := all[Row](ctx, txn, table, key)
	if err != nil {
		return row, err
	}
	if len(rows) == 0 {
		return row, ErrNotFound
	}
	return rows[0], nil
}

// keysOf returns the keys of a pipeline's rows with the given second parts.
func keysOf(pipeline string, ids []string) spanner.KeySet {
	keys := make([]spanner.Key, len(ids))
	for i, id := range ids {
		keys[i] = spanner.Key{pipeline, id}
	}
	return spanner.KeySetFromKeys(keys...)
}

func rowsOf(pipeline string) spanner.KeySet { return spanner.Key{pipeline}.AsPrefix() }

func write(txn *spanner.ReadWriteTransaction, mutations ...*spanner.Mutation) error {
	return txn.BufferWrite(mutations)
}

func nullable(t time.Time) spanner.NullTime { return spanner.NullTime{Time: t, Valid: !t.IsZero()} }

// random returns a positive number with room to count upward from it, which
// also survives JSON readers that use floats.
func random() int64 { return 1 + rand.Int64N(1<<52) }

// clip makes text from outside fit to store.
func clip(text string) string {
	const limit = 4096
	return strings.ToValidUTF8(text[:min(len(text), limit)], "\uFFFD")
}
