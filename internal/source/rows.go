package source

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// A Visit receives a table's rows, each as an insert with Snapshot set and
// with the read's timestamp as its commit time.
type Visit func(rowcodec.Change) error

// Page reads up to limit rows in key order, at a time or now if that is zero.
// It begins after a key, or at the table's start if that is nil.
func (d *Database) Page(ctx context.Context, table schema.Table, after tideline.Key, limit int, at time.Time, visit Visit) error {
	keys := spanner.AllKeys()
	if after != nil {
		start, err := apiKey(table, after)
		if err != nil || len(start) == 0 { // a table without key columns has one row
			return err
		}
		keys = spanner.KeyRange{Start: start, End: spanner.Key{}, Kind: spanner.OpenClosed}
	}
	_, err := d.read(ctx, table, keys, limit, at, visit)
	return err
}

// Count returns how many rows a table has now.
func (d *Database) Count(ctx context.Context, table string) (count int64, err error) {
	dialect, err := d.getDialect(ctx)
	if err != nil {
		return 0, err
	}
	query := spanner.NewStatement("SELECT COUNT(*) FROM " + dialect.Quote(table))
	err = d.db.Single().QueryWithOptions(ctx, query, spanner.QueryOptions{Priority: d.readOptions().Priority}).
		Do(func(row *spanner.Row) error { return row.Columns(&count) })
	return count, err
}

// Lookup reads the rows that exist of the given keys, at a time or now if that
// is zero, and returns the read's timestamp.
func (d *Database) Lookup(ctx context.Context, table schema.Table, keys []tideline.Key, at time.Time, visit Visit) (time.Time, error) {
	set := make([]spanner.Key, len(keys))
	for i, key := range keys {
		var err error
		if set[i], err = apiKey(table, key); err != nil {
			return at, err
		}
	}
	return d.read(ctx, table, spanner.KeySetFromKeys(set...), 0, at, visit)
}

func (d *Database) read(ctx context.Context, table schema.Table, keys spanner.KeySet, limit int, at time.Time, visit Visit) (time.Time, error) {
	txn := d.db.Snapshot(at)
	options := d.readOptions()
	options.Limit = limit
	rows := txn.ReadWithOptions(ctx, table.Name, keys, columnNames(table), options)
	if err := visitRows(rows, table, txn.Timestamp, visit); err != nil {
		return at, err
	}
	at, err := txn.Timestamp()
	return at.UTC(), err
}

func (d *Database) readOptions() *spanner.ReadOptions {
	return &spanner.ReadOptions{Priority: changestream.Priority(d.config.Priority), RequestTag: "tideline"}
}

func columnNames(table schema.Table) []string {
	names := make([]string, len(table.Columns))
	for i, column := range table.Columns {
		names[i] = column.Name
	}
	return names
}

func visitRows(rows *spanner.RowIterator, table schema.Table, readAt func() (time.Time, error), visit Visit) error {
	defer rows.Stop()
	layout, err := rowcodec.TableLayout(table)
	if err != nil {
		return err
	}
	var (
		encoder      rowcodec.Encoder
		keys, values []rowcodec.Cell
		one          [1]rowcodec.Change
	)
	return rows.Do(func(row *spanner.Row) error {
		at, err := readAt()
		if err != nil {
			return err
		}
		keys, values = keys[:0], values[:0]
		for i, column := range table.Columns {
			if cell := (rowcodec.Cell{Column: column.Name, Value: row.ColumnValue(i)}); table.IsKey(column.Name) {
				keys = append(keys, cell)
			} else {
				values = append(values, cell)
			}
		}
		header := rowcodec.Header{Op: tideline.Insert, Snapshot: true, CommitTime: at.UTC()}
		changes, err := encoder.Append(one[:0], layout, &header, rowcodec.Mod{Keys: rowcodec.Object(keys), New: rowcodec.Object(values)})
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
