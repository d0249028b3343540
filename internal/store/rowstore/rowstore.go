// Package rowstore is the little of a database that the metadata needs: reads by
// key, and transactions of mutations. Spanner is beneath it in the programs, and
// package memory in the simulation, so both run the same logic above it.
//
// A cell's value is a string, an integer, a bool, a time, bytes, a list of strings,
// or one of database/sql's NullString, NullInt64 and NullTime.
package rowstore

import (
	"context"
	"time"
)

// A DB is safe for concurrent use.
type DB interface {
	// Snapshot returns a reader that sees every commit before its first read, and none after.
	Snapshot() Snapshot
	// Transact runs fn in a serializable transaction, and commits unless fn fails. fn
	// may run more than once. After an error the commit may have happened, or yet happen.
	Transact(ctx context.Context, fn func(context.Context, Txn) error) error
	Close()
}

// A Reader visits rows in the order of their keys, until visit fails.
type Reader interface {
	Read(ctx context.Context, read Read, visit func(Row) error) error
}

// A Snapshot reads at one timestamp.
type Snapshot interface {
	Reader
	// Timestamp is known once a read has succeeded.
	Timestamp() (time.Time, error)
}

// A Txn does not see its own writes. They are applied in their order at the commit.
type Txn interface {
	Reader
	Write(mutations ...Mutation) error
}

// A Read asks for some columns of some rows.
type Read struct {
	Table string
	// Index, if set, is the one whose keys Keys names.
	Index   string
	Keys    KeySet
	Columns []string
	// Limit is the most rows to read; zero is none.
	Limit int
	// ForUpdate says that the transaction goes on to write the rows.
	ForUpdate bool
}

// A Row is one result of a Read.
type Row interface {
	// Column stores the value of the ith column that was asked for in a pointer.
	Column(i int, into any) error
}

// A KeySet is a [Key], [Keys], a [Prefix], a [Range] or a [Union].
type KeySet interface{ isKeySet() }

type (
	// A Key has a value for each of the key's columns, whose types differ.
	Key []any
	// Keys are whole keys.
	Keys []Key
	// A Prefix is the keys that begin with its values. The empty one is all of them.
	Prefix []any
	// A Range is from Start up to, and without, End. Either may be a prefix.
	Range struct{ Start, End Key }
	// A Union is the keys of any of its sets.
	Union []KeySet
)

func (Key) isKeySet()    {}
func (Keys) isKeySet()   {}
func (Prefix) isKeySet() {}
func (Range) isKeySet()  {}
func (Union) isKeySet()  {}

// Cells are a row's values by column name. Their types are as mixed as the columns'.
type Cells = map[string]any

// CommitTimestamp, as a cell's value, stands for the time of its commit.
var CommitTimestamp = time.Unix(0, 0).In(time.FixedZone("commit", 0))

// An Op is a kind of mutation.
type Op int

const (
	// OpInsert fails the commit if the row exists, and OpUpdate if it does not.
	OpInsert Op = iota
	OpUpdate
	// OpUpsert does either, and like OpInsert needs every column that cannot be NULL.
	OpUpsert
	OpDelete
)

// A Mutation has Keys if it deletes, and otherwise Cells.
type Mutation struct {
	Op    Op
	Table string
	Cells Cells
	Keys  KeySet
}

// Insert adds a row.
func Insert(table string, cells Cells) Mutation {
	return Mutation{Op: OpInsert, Table: table, Cells: cells}
}

// Update sets some cells of a row.
func Update(table string, cells Cells) Mutation {
	return Mutation{Op: OpUpdate, Table: table, Cells: cells}
}

// Upsert is Update for a row that exists, and otherwise Insert.
func Upsert(table string, cells Cells) Mutation {
	return Mutation{Op: OpUpsert, Table: table, Cells: cells}
}

// Delete removes those of the rows that exist.
func Delete(table string, keys KeySet) Mutation {
	return Mutation{Op: OpDelete, Table: table, Keys: keys}
}
