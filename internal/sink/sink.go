// Package sink holds what the built-in sinks share: the environment that a
// worker gives them, and the extra abilities of those that keep a replica.
package sink

import (
	"context"
	"encoding/json"
	"iter"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/secret"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// Env is what a sink may use besides its settings.
type Env struct {
	// Pipeline is the pipeline's name.
	Pipeline string
	// FileRoot is the directory that file sinks stay under.
	FileRoot string
	Source   Source
	// Transactional is true under `sequencing: transaction`. Writes then come
	// one at a time, each with whole transactions in commit order, and a replica
	// must apply each in one commit. A write of snapshot rows is the exception:
	// those come concurrently, in no order between tables.
	Transactional bool
	// CutsColumns is true if source.columns may leave out columns that the stream watches.
	CutsColumns bool
	Hooks
}

// Hooks reach a running pipeline's stored state. They are nil in a check.
type Hooks struct {
	// ReadAhead, if not nil, is told before a transactional replica writes a row
	// that was read from the source at a later time than the write's last
	// commit. The replica is no state of the source until the stream gets there.
	ReadAhead func(ctx context.Context, at time.Time) error
	// Watermark returns the last one that any worker has sent, or zero.
	Watermark func() time.Time
	// Remember stores value under name for the pipeline, unless one is stored
	// already, and returns the stored one.
	Remember func(ctx context.Context, name, value string) (string, error)
}

// Atomic reports whether a write must be one commit or request.
func (e Env) Atomic(changes []tideline.Change) bool {
	return e.Transactional && slices.ContainsFunc(changes, func(c tideline.Change) bool { return !c.Snapshot })
}

// Source is the database that the changes come from.
type Source interface {
	// Tables returns the tables and columns that the pipeline delivers, as
	// they are now. A change can name a table or column that has since gone.
	Tables(ctx context.Context) ([]schema.Table, error)
	// ReadRows returns, for each of the distinct keys, its row as it is now: an
	// insert of the whole row, or a delete if there is none. CommitTime is the
	// read's timestamp.
	ReadRows(ctx context.Context, table string, keys []tideline.Key) ([]tideline.Change, error)
	// ReadRowsAt is ReadRows as of a past time. Its error wraps [ErrTooOld] if
	// the source no longer keeps that time.
	ReadRowsAt(ctx context.Context, table string, keys []tideline.Key, at time.Time) ([]tideline.Change, error)
	// Origin describes the change stream, before any filter.
	Origin(ctx context.Context) (schema.Origin, error)
	// Links returns the foreign keys and interleavings that the source enforces.
	Links(ctx context.Context) ([]schema.Link, error)
	// Renames leads from each name that a table has had in the last week to its present
	// one. It returns none if the source's schema changes cannot be listed.
	Renames(ctx context.Context) []schema.Rename
}

// A Checker can test its destination without writing a change.
type Checker interface {
	// Check returns a [tideline.SinkError] whose hint says what to fix. Class
	// NeedsOperator refuses the pipeline's start. A [Warning] does not.
	Check(ctx context.Context) error
}

// A Warning is the result of a check that passed, but found something that is
// probably not meant. It holds no row data.
type Warning string

func (w Warning) Error() string { return string(w) }

// A Preparer has tables to create.
type Preparer interface {
	// Prepare creates all the pipeline's missing tables in one batch, so that a
	// snapshot's empty tables exist too. It is harmless to repeat, on any number
	// of workers at once. A table that is unfit is left for its writes to report.
	Prepare(ctx context.Context) error
}

// A Replica is a sink that keeps one row for each source row, under a version
// that stops the row from going back.
type Replica interface {
	tideline.Sink
	// Lookup returns one Row for each key, in order. A row and its version
	// are read atomically.
	Lookup(ctx context.Context, table schema.Table, keys []tideline.Key) ([]Row, error)
	// Keys yields the key of every row of the table, in bounded memory. For a
	// row whose ID is no key it yields a [StrayRow], and goes on.
	Keys(ctx context.Context, table schema.Table) iter.Seq2[tideline.Key, error]
	// Equal reports whether stored, a value from Lookup, is what this sink
	// makes of the source value.
	Equal(t tideline.Type, source, stored json.RawMessage) bool
	// EraseDeleted empties the named non-key columns, and those that source.columns
	// leaves out, in the rows that sink.softDelete has marked. No backfill reaches
	// those. It changes no live row, version or mark, passes over what the target
	// lacks, and is harmless to repeat.
	EraseDeleted(ctx context.Context, table schema.Table, columns []string) error
}

// A Tracker is a [Replica] that shows when it has been tampered with. Any of its
// methods may return [errors.ErrUnsupported]. Their names are the source's.
type Tracker interface {
	// Beat adds one to the pipeline's mark in the target, and returns what that was. Unless
	// it was below least, it also stores the time through which the replica is complete.
	// That is NULL otherwise, and if through is zero.
	Beat(ctx context.Context, least int64, through time.Time) (found int64, err error)
	// Storage returns a text that changes when the table is truncated or made again, or "" if it is missing.
	Storage(ctx context.Context, table string) (string, error)
	// Has reports whether the target has the table, and the column if one is named.
	Has(ctx context.Context, table, column string) (bool, error)
}

// A Row is what a replica holds for one key.
type Row struct {
	// Found is false for a row that sink.softDelete has marked.
	Found bool
	// Version is the commit time of the last change applied, deletes
	// included; zero if there is no record of one.
	Version time.Time
	// Values has the non-key columns, encoded as in a change.
	Values tideline.Values
}

// Secret returns a secret's present value. Call it for each new connection or
// request, so that a rotation is followed.
func Secret(name string) (string, error) {
	value, err := secret.Read(name)
	if err != nil {
		return "", NeedsOperator(nil, "%v", err)
	}
	return value, nil
}

// JSONSize estimates the bytes of a change's JSON, so that a buffer need not grow by steps.
func JSONSize(c *tideline.Change) int {
	const besideValues = 450
	return len(c.New) + len(c.Old) + besideValues
}

// TimeText spells a time as a change's JSON does its commit time, so that the two compare as text.
func TimeText(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000000000Z") }

// Rank orders a row's changes of one commit time. A row that was read at that time has them all.
func Rank(c *tideline.Change) int64 {
	if c.Snapshot {
		return math.MaxInt64
	}
	sequence, _ := strconv.ParseInt(c.Transaction.Sequence, 10, 64) // Spanner's are decimal
	return sequence
}
