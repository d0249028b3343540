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
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"

	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

var (
	// ErrNotFound reports that a pipeline, partition or dead letter does not exist.
	ErrNotFound = errors.New("not found")
	// ErrSuperseded reports that the caller's copy of the pipeline is out of date:
	// another execution owns it now, or for a reader, the next read span has begun.
	ErrSuperseded = errors.New("another execution owns the pipeline")
	// ErrLeaseLost reports that another reader has the partition now.
	ErrLeaseLost = errors.New("another reader holds the partition's lease")
)

// A Store is one metadata database, shared by pipelines. It is safe for
// concurrent use.
type Store struct {
	db *spannerdb.DB
	// current is true once the tables are known to be of this version.
	current atomic.Bool
}

// Open returns a store, without waiting to learn whether its database exists.
func Open(ctx context.Context, database string) (*Store, error) {
	db, err := spannerdb.Open(ctx, database, "")
	if err != nil {
		return nil, err
	}
	return &Store{db: db}, nil
}

// Close releases the store's client.
func (s *Store) Close() { s.db.Close() }

// A reader is a transaction of either kind.
type reader interface {
	ReadWithOptions(ctx context.Context, table string, keys spanner.KeySet, columns []string, opts *spanner.ReadOptions) *spanner.RowIterator
}

// forUpdate reads rows that its transaction goes on to write. Two transactions
// that each held a shared lock on such a row would abort one another.
type forUpdate struct{ *spanner.ReadWriteTransaction }

func (f forUpdate) ReadWithOptions(ctx context.Context, table string, keys spanner.KeySet, columns []string, opts *spanner.ReadOptions) *spanner.RowIterator {
	opts.LockHint = spannerpb.ReadRequest_LOCK_HINT_EXCLUSIVE
	return f.ReadWriteTransaction.ReadWithOptions(ctx, table, keys, columns, opts)
}

// byIndex reads through an index.
type byIndex struct {
	reader
	index string
}

func (b byIndex) ReadWithOptions(ctx context.Context, table string, keys spanner.KeySet, columns []string, opts *spanner.ReadOptions) *spanner.RowIterator {
	opts.Index = b.index
	return b.reader.ReadWithOptions(ctx, table, keys, columns, opts)
}

// transact runs fn in a read-write transaction, on tables of this version.
func (s *Store) transact(ctx context.Context, fn func(context.Context, *spanner.ReadWriteTransaction) error) error {
	if err := s.upgrade(ctx, func() {}); err != nil {
		return err
	}
	return s.db.Transact(ctx, fn)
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

// some returns those of a pipeline's rows with the given second key parts that exist.
func some[Row any](ctx context.Context, txn reader, table, pipeline string, ids []string) ([]Row, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	return all[Row](ctx, txn, table, keysOf(pipeline, ids))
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
