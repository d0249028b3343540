package source

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file reads what changes lack of their rows. A read has one timestamp, so there is
// one for each table and commit, and they run side by side.

const (
	// mostPastReads are under way at once. Google's client has four connections, of 100 streams each.
	mostPastReads = 128
	// mostKeysARead keeps the rows of a large transaction from coming one after another.
	mostKeysARead = 250
)

// A pastRead is some wants of one table and time, and the places for what is found.
type pastRead struct {
	at    time.Time
	wants []shape.Want
	into  []*shape.Found
	err   error
}

// History implements [shape.History].
func (d *Database) History(ctx context.Context, wants []shape.Want) []shape.Found {
	type moment struct {
		table string
		at    time.Time
	}
	found := make([]shape.Found, len(wants))
	open := make(map[moment]*pastRead)
	byTable := make(map[string][]*pastRead)
	for i, want := range wants {
		m := moment{want.Change.Table, want.At.UTC()}
		if open[m] == nil || len(open[m].wants) == mostKeysARead {
			open[m] = &pastRead{at: m.at}
			byTable[m.table] = append(byTable[m.table], open[m])
		}
		open[m].wants = append(open[m].wants, want)
		open[m].into = append(open[m].into, &found[i])
	}
	var tables sync.WaitGroup
	for name, reads := range byTable {
		tables.Go(func() {
			d.readPast(ctx, name, reads)
			for _, read := range reads {
				for _, into := range read.into {
					into.Err = explainPast(name, read.err)
				}
			}
		})
	}
	tables.Wait()
	return found
}

// readPast goes by the table as it is now. Spanner refuses a read from before a column was
// added, and the latest of those is then made again with the schema of its time, and so on back.
func (d *Database) readPast(ctx context.Context, name string, reads []*pastRead) {
	today, err := d.tableSince(ctx, name, reads)
	table, isToday := today, true
	for len(reads) > 0 {
		var all sync.WaitGroup
		for _, read := range reads {
			read.err = err
			if err == nil {
				read.err = d.pastReads.Acquire(ctx, 1)
			}
			if read.err == nil {
				all.Go(func() {
					defer d.pastReads.Release(1)
					read.err = d.readWants(ctx, table, today, read)
				})
			}
		}
		all.Wait()
		latest := latestOf(reads)
		reads = slices.DeleteFunc(slices.Clone(reads), func(read *pastRead) bool {
			isRefused := spanner.ErrCode(read.err) == codes.NotFound || errors.Is(read.err, schema.ErrNoTable)
			return !isRefused || read.at.IsZero() || !isToday && read.at.Equal(latest)
		})
		if len(reads) > 0 {
			table, err = d.tableAt(ctx, name, latestOf(reads))
			isToday = false
		}
	}
}

func latestOf(reads []*pastRead) time.Time {
	return slices.MaxFunc(reads, func(a, b *pastRead) int { return a.at.Compare(b.at) }).at
}

// tableSince returns the table as of the latest read or later, so that no new column is missed.
func (d *Database) tableSince(ctx context.Context, name string, reads []*pastRead) (schema.Table, error) {
	d.mu.Lock()
	cached := d.tables[name]
	d.mu.Unlock()
	isOfNow := slices.ContainsFunc(reads, func(read *pastRead) bool { return read.at.IsZero() })
	if !isOfNow && !cached.seen.Before(latestOf(reads)) && time.Since(cached.loaded) < tableCacheLife {
		return cached.table, nil
	}
	table, _, err := d.currentTable(ctx, name)
	return table, err
}

func (d *Database) tableAt(ctx context.Context, name string, at time.Time) (schema.Table, error) {
	tables, err := d.TablesAt(ctx, at, name)
	if err != nil {
		return schema.Table{}, err
	}
	if len(tables) == 0 {
		return schema.Table{}, schema.ErrNoTable
	}
	return tables[0], nil
}

func (d *Database) readWants(ctx context.Context, table, today schema.Table, read *pastRead) (err error) {
	var keys []tideline.Key
	places := make(map[string]int)
	for _, want := range read.wants {
		if _, seen := places[want.Change.Key.String()]; !seen {
			places[want.Change.Key.String()] = len(keys)
			keys = append(keys, want.Change.Key)
		}
	}
	rows := make([]tideline.Change, len(keys))
	// If the changes lack nothing, they are whole as they are.
	if narrow := narrowed(table, read.wants); len(columnsToRead(narrow)) > len(table.PrimaryKey) {
		rows, err = rowsAt(ctx, d.lookUpUnshaped, narrow, keys, read.at)
	}
	for i := 0; i < len(read.wants) && err == nil; i++ {
		found := shape.Found{Row: rows[places[read.wants[i].Change.Key.String()]], Delivered: table.Columns}
		err = addLaterInputs(&found.Row, table, today)
		*read.into[i] = found
	}
	return err
}

// narrowed leaves the key, and the columns that any of the wants is for.
func narrowed(table schema.Table, wants []shape.Want) schema.Table {
	isLacked := func(column string, isInput bool) bool {
		return slices.ContainsFunc(wants, func(want shape.Want) bool {
			return (isInput || !want.OnlyInputs) && !slices.Contains(want.Has, column)
		})
	}
	table.Columns = slices.DeleteFunc(slices.Clone(table.Columns), func(c tideline.Column) bool {
		return !table.IsKey(c.Name) && !isLacked(c.Name, false)
	})
	table.Reads = slices.DeleteFunc(slices.Clone(table.Reads), func(c tideline.Column) bool {
		return !isLacked(c.Name, true)
	})
	return table
}

// addLaterInputs gives a row the columns that conditions read, and that its table did not
// have yet. They are NULL, as they were once added.
func addLaterInputs(row *tideline.Change, table, today schema.Table) (err error) {
	later := slices.DeleteFunc(slices.Clone(today.Reads), func(c tideline.Column) bool {
		return slices.Contains(columnsToRead(table), c.Name)
	})
	if len(later) == 0 || row.Op == tideline.Delete {
		return nil
	}
	values := make(map[string]jsontext.Value)
	for _, column := range later {
		values[column.Name] = jsontext.Value("null")
	}
	for name, value := range row.New.All() {
		values[name] = jsontext.Value(value)
	}
	row.Columns = slices.Concat(row.Columns, later)
	row.New, err = json.Marshal(values, json.Deterministic(true))
	return err
}

func explainPast(table string, err error) error {
	const what = "a change of table %q lacks part of its row, "
	_, classed := errors.AsType[*tideline.SinkError](err)
	switch {
	case err == nil, classed, errors.Is(err, schema.ErrNoTable):
		return err
	case IsTooOld(err):
		return shape.ErrForgotten
	case spanner.ErrCode(err) == codes.PermissionDenied:
		return sink.InTable(table, sink.NeedsOperator(err, what+"and the worker may not read it; grant SELECT", table))
	default:
		return sink.Transient(err, what+"and reading it from the source has failed", table)
	}
}
