// Package metadata keeps pipelines' durable state in a row store, which is a Spanner database:
// partitions and their positions, keys' queues, and dead letters.
//
// It uses reads by key and mutations rather than SQL. They lock only the rows
// that they name, and users' text never meets a parser.
package metadata

import (
	"context"
	"database/sql"
	"errors"
	"math/rand/v2"
	"reflect"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline/internal/rowstore"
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
	db rowstore.DB
	// database is the name in Spanner, if that is beneath the store.
	database string
	// current is true once the tables are known to be of this version.
	current atomic.Bool
}

// Open returns a store, without waiting to learn whether its database exists.
func Open(ctx context.Context, database string) (*Store, error) {
	db, err := spannerdb.Open(ctx, database, "")
	if err != nil {
		return nil, err
	}
	return &Store{db: db.Rows(), database: database}, nil
}

// New returns a store on a database that has the tables of [DDL].
func New(db rowstore.DB) *Store {
	s := &Store{db: db}
	s.current.Store(true)
	return s
}

// Close releases the store's client.
func (s *Store) Close() { s.db.Close() }

// forUpdate reads rows that its transaction goes on to write. Two transactions
// that each held a shared lock on such a row would abort one another.
type forUpdate struct{ txn rowstore.Txn }

func (f forUpdate) Read(ctx context.Context, read rowstore.Read, visit func(rowstore.Row) error) error {
	read.ForUpdate = true
	return f.txn.Read(ctx, read, visit)
}

// byIndex reads through an index.
type byIndex struct {
	reader rowstore.Reader
	index  string
}

func (b byIndex) Read(ctx context.Context, read rowstore.Read, visit func(rowstore.Row) error) error {
	read.Index = b.index
	return b.reader.Read(ctx, read, visit)
}

// transact runs fn in a read-write transaction, on tables of this version.
func (s *Store) transact(ctx context.Context, fn func(context.Context, rowstore.Txn) error) error {
	if err := s.upgrade(ctx, func() {}); err != nil {
		return err
	}
	return s.db.Transact(ctx, fn)
}

type cells = rowstore.Cells

// each reads rows into a struct whose field names, or column tags, are the
// columns to read.
func each[Row any](ctx context.Context, txn rowstore.Reader, table string, keys rowstore.KeySet, limit int, visit func(Row) error) error {
	var columns []string
	var paths [][]int
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Row]()) {
		if field.Anonymous {
			continue
		}
		name := field.Tag.Get("column")
		if name == "" {
			name = field.Name
		}
		columns, paths = append(columns, name), append(paths, field.Index)
	}
	read := rowstore.Read{Table: table, Keys: keys, Columns: columns, Limit: limit}
	return txn.Read(ctx, read, func(r rowstore.Row) error {
		var row Row
		for i, path := range paths {
			if err := r.Column(i, reflect.ValueOf(&row).Elem().FieldByIndex(path).Addr().Interface()); err != nil {
				return err
			}
		}
		return visit(row)
	})
}

func all[Row any](ctx context.Context, txn rowstore.Reader, table string, keys rowstore.KeySet) (rows []Row, err error) {
	err = each(ctx, txn, table, keys, 0, func(row Row) error {
		rows = append(rows, row)
		return nil
	})
	return rows, err
}

func one[Row any](ctx context.Context, txn rowstore.Reader, table string, key rowstore.Key) (row Row, err error) {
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
func some[Row any](ctx context.Context, txn rowstore.Reader, table, pipeline string, ids []string) ([]Row, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	return all[Row](ctx, txn, table, keysOf(pipeline, ids))
}

// keysOf returns the keys of a pipeline's rows with the given second parts.
func keysOf(pipeline string, ids []string) rowstore.KeySet {
	keys := make([]rowstore.Key, len(ids))
	for i, id := range ids {
		keys[i] = rowstore.Key{pipeline, id}
	}
	return rowstore.Keys(keys)
}

func rowsOf(pipeline string) rowstore.KeySet { return rowstore.Prefix{pipeline} }

func nullable(t time.Time) sql.NullTime { return sql.NullTime{Time: t, Valid: !t.IsZero()} }

// random returns a positive number with room to count upward from it, which
// also survives JSON readers that use floats.
func random() int64 { return 1 + rand.Int64N(1<<52) }

// clip makes text from outside fit to store.
func clip(text string) string {
	const limit = 4096
	return strings.ToValidUTF8(text[:min(len(text), limit)], "\uFFFD")
}
