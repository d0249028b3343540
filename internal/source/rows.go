package source

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
)

// A Visit receives a table's rows, each as an insert with Snapshot set and
// with the read's timestamp as its commit time. Rows are masked. One that
// source.where leaves out is a delete, and one on which it fails is undecided.
type Visit = func(rowcodec.Change) error

// Page reads up to limit rows in key order, at a time or now if that is zero.
// It begins after a key, or at the table's start if that is nil.
func (d *Database) Page(
	ctx context.Context, table schema.Table, after tideline.Key, limit int, at time.Time, visit Visit,
) error {
	keys := spanner.AllKeys()
	if after != nil {
		start, err := apiKey(table, after)
		if err != nil || len(start) == 0 { // a table without key columns has one row
			return err
		}
		keys = spanner.KeyRange{Start: start, End: spanner.Key{}, Kind: spanner.OpenClosed}
	}
	_, err := d.read(ctx, table, keys, limit, at, shaped(d.shape.Read, visit))
	return err
}

// Count returns how many rows a table has now.
func (d *Database) Count(ctx context.Context, table string) (count int64, err error) {
	dialect, err := d.getDialect(ctx)
	if err != nil {
		return 0, err
	}
	query := spanner.NewStatement("SELECT COUNT(*) FROM " + dialect.Quote(table))
	err = d.db.Single().Query(ctx, query).Do(func(row *spanner.Row) error { return row.Columns(&count) })
	return count, err
}

// HasRows reports whether a table has any row now.
func (d *Database) HasRows(ctx context.Context, table string) (bool, error) {
	dialect, err := d.getDialect(ctx)
	if err != nil {
		return false, err
	}
	rows, err := texts(d.db.Single().Query(ctx, spanner.NewStatement("SELECT 1 FROM "+dialect.Quote(table)+" LIMIT 1")))
	return len(rows) > 0, err
}

// Lookup reads the rows that exist of the given keys, at a time or now if that
// is zero, and returns the read's timestamp.
func (d *Database) Lookup(
	ctx context.Context, table schema.Table, keys []tideline.Key, at time.Time, visit Visit,
) (time.Time, error) {
	return d.lookUpUnshaped(ctx, table, keys, at, shaped(d.shape.Read, visit))
}

func (d *Database) lookUpUnshaped(
	ctx context.Context, table schema.Table, keys []tideline.Key, at time.Time, visit Visit,
) (time.Time, error) {
	if d.shape.HashesKey(table.Name, table.PrimaryKey) {
		return at, sink.BadChange(nil, "a row of table %q must be read from the source, "+
			"and source.mask has hashed its key; skip the change", table.Name)
	}
	set := make([]spanner.Key, len(keys))
	for i, key := range keys {
		var err error
		set[i], err = apiKey(table, key)
		if err != nil {
			return at, err
		}
	}
	return d.read(ctx, table, spanner.KeySetFromKeys(set...), 0, at, visit)
}

// read visits rows as they are in the source, unshaped.
func (d *Database) read(
	ctx context.Context, table schema.Table, keys spanner.KeySet, limit int, at time.Time, visit Visit,
) (time.Time, error) {
	if err := d.admit(ctx, table, at); err != nil {
		return at, err
	}
	txn := d.db.Snapshot(at)
	options := &spanner.ReadOptions{RequestTag: requestTag, Limit: limit}
	rows := txn.ReadWithOptions(ctx, table.Name, keys, columnsToRead(table), options)
	if err := visitRows(rows, table, txn.Timestamp, visit); err != nil {
		return at, err
	}
	at, err := txn.Timestamp()
	return at.UTC(), err
}

// requestTag names Tideline's reads in Spanner's statistics.
const requestTag = "tideline"

func columnsToRead(table schema.Table) []string {
	names := table.ColumnNames()
	for _, column := range table.Reads {
		if !slices.Contains(names, column.Name) {
			names = append(names, column.Name)
		}
	}
	return names
}

// layoutOf takes the types from a row, since the table's are those after masking.
func layoutOf(table schema.Table, names []string, row *spanner.Row) (*rowcodec.Layout, error) {
	if row.Size() != len(names) {
		return nil, fmt.Errorf("table %q: a row has %d columns, not %d", table.Name, row.Size(), len(names))
	}
	table.Columns = make([]tideline.Column, len(names))
	for i, name := range names {
		table.Columns[i] = tideline.Column{Name: name, Type: wire.TypeOf(row.ColumnType(i))}
	}
	return rowcodec.TableLayout(table)
}

func visitRows(rows *spanner.RowIterator, table schema.Table, readAt func() (time.Time, error), visit Visit) error {
	var (
		names        = columnsToRead(table)
		layout       *rowcodec.Layout
		encoder      rowcodec.Encoder
		keys, values []rowcodec.Cell
		one          [1]rowcodec.Change
	)
	return rows.Do(func(row *spanner.Row) error {
		at, err := readAt()
		if err == nil && layout == nil {
			layout, err = layoutOf(table, names, row)
		}
		if err != nil {
			return err
		}
		keys, values = keys[:0], values[:0]
		for i, name := range names {
			if cell := (rowcodec.Cell{Column: name, Value: row.ColumnValue(i)}); table.IsKey(name) {
				keys = append(keys, cell)
			} else {
				values = append(values, cell)
			}
		}
		header := rowcodec.Header{Op: tideline.Insert, Snapshot: true, CommitTime: at.UTC()}
		changes, err := encoder.Append(one[:0], layout, &header,
			rowcodec.Mod{Keys: rowcodec.Object(keys), New: rowcodec.Object(values)})
		if err != nil {
			return fmt.Errorf("table %q: %w", table.Name, err)
		}
		return visit(changes[0])
	})
}

// apiKey relies on keys being untyped in Spanner's API, where a value has the
// same spelling as in a change.
func apiKey(table schema.Table, key tideline.Key) (spanner.Key, error) {
	parts := make(spanner.Key, len(table.PrimaryKey))
	for i, name := range table.PrimaryKey {
		at := slices.IndexFunc(key, func(part tideline.KeyPart) bool { return part.Name == name })
		if at < 0 || json.Unmarshal(key[at].Value, &parts[i]) != nil {
			return nil, fmt.Errorf("the key has no value for %s.%s", table.Name, name)
		}
		if parts[i] == nil {
			parts[i] = spanner.NullString{}
		}
	}
	return parts, nil
}
