// Package memory is a row store in memory, for tests and the simulation. It has no
// goroutine and never waits, so it runs on a fake clock.
//
// It refuses what Spanner does: an unknown column, a NULL where none may be, and a
// commit past the limit of mutations. Where Spanner would make a transaction wait for
// a lock, this aborts the one that commits second.
package memory

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// mostMutations is Spanner's limit for a commit.
const mostMutations = 80_000

// ErrAborted reports that a cell which a transaction has read has changed since.
var ErrAborted = errors.New("the transaction was aborted")

// A DB implements [rowstore.DB].
type DB struct {
	mu sync.Mutex
	// tables is replaced by each commit, and never changed.
	tables tables
	// last is the latest timestamp that a read or a commit has had.
	last time.Time
}

// New returns an empty database with the tables and indexes of some GoogleSQL statements.
func New(ddl []string) (*DB, error) {
	tables, err := parse(ddl)
	return &DB{tables: tables}, err
}

// Close implements [rowstore.DB].
func (*DB) Close() {}

// Snapshot implements [rowstore.DB].
func (db *DB) Snapshot() rowstore.Snapshot { return &snapshot{db: db} }

// Transact implements [rowstore.DB].
func (db *DB) Transact(ctx context.Context, fn func(context.Context, rowstore.Txn) error) error {
	for {
		txn := db.Begin()
		if err := fn(ctx, txn); err != nil {
			return err
		}
		if err := txn.Commit(); !errors.Is(err, ErrAborted) {
			return err
		}
	}
}

// nextTimestamp is in whole microseconds, as Spanner's are.
func (db *DB) nextTimestamp() time.Time {
	now := time.Now().UTC().Truncate(time.Microsecond)
	if !now.After(db.last) {
		now = db.last.Add(time.Microsecond)
	}
	db.last = now
	return now
}

type snapshot struct {
	db *DB
	// The database's lock guards these, which the first read sets.
	tables tables
	at     time.Time
}

func (s *snapshot) find(ctx context.Context, read rowstore.Read) ([]row, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	s.db.mu.Lock()
	if s.tables == nil {
		s.tables, s.at = s.db.tables, s.db.nextTimestamp()
	}
	tables := s.tables
	s.db.mu.Unlock()
	return tables.read(read)
}

func (s *snapshot) Read(ctx context.Context, read rowstore.Read, visit func(rowstore.Row) error) error {
	rows, err := s.find(ctx, read)
	if err != nil {
		return err
	}
	return visitAll(rows, visit)
}

func (s *snapshot) Timestamp() (time.Time, error) {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	return s.at, nil
}

func visitAll(rows []row, visit func(rowstore.Row) error) error {
	for _, r := range rows {
		if err := visit(r); err != nil {
			return err
		}
	}
	return nil
}

// A Txn is one attempt at a transaction. It is not safe for concurrent use.
type Txn struct {
	snapshot  snapshot
	seen      []result
	mutations []rowstore.Mutation
}

type result struct {
	read rowstore.Read
	rows []row
}

// Begin is for a caller that puts time or faults between an attempt and its commit.
func (db *DB) Begin() *Txn { return &Txn{snapshot: snapshot{db: db}} }

// Read implements [rowstore.Txn].
func (t *Txn) Read(ctx context.Context, read rowstore.Read, visit func(rowstore.Row) error) error {
	rows, err := t.snapshot.find(ctx, read)
	if err != nil {
		return err
	}
	t.seen = append(t.seen, result{read, rows})
	return visitAll(rows, visit)
}

// Write implements [rowstore.Txn]. The caller may change its values afterwards.
func (t *Txn) Write(mutations ...rowstore.Mutation) error {
	for _, m := range mutations {
		cells := make(rowstore.Cells, len(m.Cells))
		for column, cell := range m.Cells {
			cells[column] = stored(cell)
		}
		m.Cells = cells
		t.mutations = append(t.mutations, m)
	}
	return nil
}

// Commit applies the mutations, or returns [ErrAborted] if any read would now give another result.
func (t *Txn) Commit() error {
	db := t.snapshot.db
	db.mu.Lock()
	defer db.mu.Unlock()
	for _, seen := range t.seen {
		if db.tables[seen.read.Table] == t.snapshot.tables[seen.read.Table] {
			continue
		}
		rows, err := db.tables.read(seen.read)
		if err != nil || !reflect.DeepEqual(rows, seen.rows) {
			return ErrAborted
		}
	}
	next := maps.Clone(db.tables)
	at := db.nextTimestamp()
	count := 0
	for _, m := range t.mutations {
		if next[m.Table] == nil {
			return fmt.Errorf("there is no table %s", m.Table)
		}
		if next[m.Table] == db.tables[m.Table] {
			next[m.Table] = next[m.Table].clone()
		}
		cost, err := next[m.Table].apply(m, at)
		if err != nil {
			return err
		}
		count += cost
	}
	if count > mostMutations {
		return fmt.Errorf("the commit has %d mutations, and may have %d", count, mostMutations)
	}
	db.tables = next
	return nil
}
