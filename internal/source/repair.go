package source

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// ReadRows implements [sink.Source].
func (d *Database) ReadRows(ctx context.Context, name string, keys []tideline.Key) ([]tideline.Change, error) {
	table, at, err := d.currentTable(ctx, name)
	if errors.Is(err, schema.ErrNoTable) {
		return nil, sink.BadChange(err,
			"table %q must be read to repair a row, but the source no longer has it or source.role cannot see it; "+
				"grant access, or skip the change", name)
	} else if err != nil {
		return nil, err
	}
	return d.decided(ctx, table, keys, at)
}

// decided reads rows for a caller that can do nothing with an undecided one.
func (d *Database) decided(
	ctx context.Context, table schema.Table, keys []tideline.Key, at time.Time,
) ([]tideline.Change, error) {
	rows, err := rowsAt(ctx, d.Lookup, table, keys, at)
	if err != nil {
		return nil, err
	}
	// As for a replica, so that no row is dropped. An error names a change that
	// the caller never sent, so only its class and hint are kept.
	rows, err = d.Decide(ctx, rows, true)
	if err != nil {
		failure := sink.Classify(err)
		failure.ChangeID = ""
		return nil, failure
	}
	return rows, nil
}

// A lookup is [Database.Lookup], shaped or not.
type lookup func(context.Context, schema.Table, []tideline.Key, time.Time, Visit) (time.Time, error)

// rowsAt returns a row or a delete for each of the distinct keys.
func rowsAt(
	ctx context.Context, lookUp lookup, table schema.Table, keys []tideline.Key, at time.Time,
) ([]tideline.Change, error) {
	places := make(map[string]int, len(keys))
	for i, key := range keys {
		places[key.String()] = i
	}
	rows, stray := make([]tideline.Change, len(keys)), false
	at, err := lookUp(ctx, table, keys, at, func(c rowcodec.Change) error {
		if i, ok := places[c.Key.String()]; ok || len(keys) == 1 {
			rows[i] = c.Change
		} else {
			stray = true
		}
		return nil
	})
	for i := 0; i < len(rows) && err == nil; i++ {
		switch {
		case rows[i].Table != "":
		case stray: // its key may have come back spelled otherwise, and must not be taken for a delete
			var alone []tideline.Change
			alone, err = rowsAt(ctx, lookUp, table, keys[i:i+1], at)
			copy(rows[i:], alone)
		default:
			rows[i], err = absence(table, keys[i], at)
		}
	}
	return rows, err
}

func absence(table schema.Table, key tideline.Key, at time.Time) (tideline.Change, error) {
	layout, err := rowcodec.TableLayout(table)
	if err != nil {
		return tideline.Change{}, err
	}
	header := rowcodec.Header{Op: tideline.Delete, Snapshot: true, CommitTime: at}
	changes, err := new(rowcodec.Encoder).Append(nil, layout, &header, rowcodec.Mod{Keys: []byte(key.String())})
	if err != nil {
		return tideline.Change{}, err
	}
	return changes[0].Change, nil
}

type cachedTable struct {
	table   schema.Table
	columns string // all of the table's columns, watched or not
	loaded  time.Time
	// seen is the latest time of the source at which it had those columns.
	seen time.Time
}

// How long a change to the stream's own definition can go unnoticed.
const tableCacheLife = time.Minute

// currentTable returns a table as it is at a current timestamp. A repaired row
// hides every earlier change, so a column list that was older than the read
// would lose a new column's value for good.
func (d *Database) currentTable(ctx context.Context, name string) (schema.Table, time.Time, error) {
	dialect, err := d.getDialect(ctx)
	if err != nil {
		return schema.Table{}, time.Time{}, err
	}
	txn := d.db.Single()
	rows, err := texts(txn.Query(ctx, statement(dialect,
		"SELECT column_name, spanner_type, spanner_state FROM information_schema.columns "+
			"WHERE table_name = @p1 ORDER BY table_schema, ordinal_position",
		name[strings.LastIndexByte(name, '.')+1:])))
	if err != nil {
		return schema.Table{}, time.Time{}, err
	}
	at, err := txn.Timestamp()
	if err != nil {
		return schema.Table{}, at, err
	}
	columns := fmt.Sprint(rows)
	d.mu.Lock()
	cached := d.tables[name]
	isCurrent := cached.columns == columns && time.Since(cached.loaded) < tableCacheLife
	if isCurrent {
		cached.seen = at
		d.tables[name] = cached
	}
	d.mu.Unlock()
	if isCurrent {
		return cached.table, at.UTC(), nil
	}
	tables, err := d.TablesAt(ctx, at, name)
	if err != nil {
		return schema.Table{}, at, err
	}
	if len(tables) == 0 {
		return schema.Table{}, at, schema.ErrNoTable
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.tables[name] = cachedTable{tables[0], columns, time.Now(), at}
	return tables[0], at.UTC(), nil
}
