// Package metadata is pipelines' durable state: partitions and their positions,
// shards and their leases, queues, and dead letters.
//
// It owns every rule about that state, and runs on any [rowstore.DB]: Spanner in the
// programs, and memory in the simulation. The engine, the detector's steps and the
// commands call it.
//
// Whatever a worker caches is checked by the commit that relies on it: every write
// checks the pipeline's term, and a reader's also its read span and its shard's lease.
//
// It uses reads by key and mutations rather than SQL. They lock only the rows that
// they name, and users' text never meets a parser.
package metadata

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"math/rand/v2"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

var (
	// ErrNotFound reports that a pipeline, partition or dead letter does not exist.
	ErrNotFound = errors.New("not found")
	// ErrSuperseded reports that the caller's copy of the pipeline is out of date:
	// another execution owns it now, or for a reader, the next read span has begun.
	ErrSuperseded = errors.New("another execution owns the pipeline")
	// ErrLeaseLost reports that another attempt has the shard now.
	ErrLeaseLost = errors.New("another worker has taken the shard's lease")
)

// A Store is one metadata database, shared by pipelines. It is safe for
// concurrent use.
type Store struct{ db rowstore.DB }

// New returns a store on a database that has the tables of [DDL].
func New(db rowstore.DB) *Store { return &Store{db} }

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

type cells = rowstore.Cells

// A layout is the columns that a struct is read from, and the place of each in it.
type layout struct {
	columns []string
	paths   [][]int
}

// layouts has a layout for each type that has been read.
var layouts sync.Map

// layoutOf takes the columns from the field names, or their column tags.
func layoutOf(t reflect.Type) layout {
	if known, ok := layouts.Load(t); ok {
		return known.(layout)
	}
	var l layout
	for _, field := range reflect.VisibleFields(t) {
		if !field.Anonymous {
			l.columns = append(l.columns, cmp.Or(field.Tag.Get("column"), field.Name))
			l.paths = append(l.paths, field.Index)
		}
	}
	layouts.Store(t, l)
	return l
}

// each reads rows into a struct.
func each[Row any](
	ctx context.Context, txn rowstore.Reader, table string, keys rowstore.KeySet, limit int, visit func(Row) error,
) error {
	l := layoutOf(reflect.TypeFor[Row]())
	read := rowstore.Read{Table: table, Keys: keys, Columns: l.columns, Limit: limit}
	return txn.Read(ctx, read, func(r rowstore.Row) error {
		var row Row
		for i, path := range l.paths {
			if err := r.Column(i, reflect.ValueOf(&row).Elem().FieldByIndex(path).Addr().Interface()); err != nil {
				return err
			}
		}
		return visit(row)
	})
}

func all[Row any](
	ctx context.Context, txn rowstore.Reader, table string, keys rowstore.KeySet,
) (rows []Row, err error) {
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
