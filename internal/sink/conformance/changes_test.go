package conformance

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

var users = tableOf("Users", 1, "Id", "INT64", "Name", "STRING", "City", "STRING")

// tableOf takes pairs of a name and a type. The first keys of them are the key.
func tableOf(name string, keys int, pairs ...string) schema.Table {
	table := schema.Table{Name: name}
	for i := 0; i < len(pairs); i += 2 {
		table.Columns = append(table.Columns, tideline.Column{Name: pairs[i], Type: tideline.Type(pairs[i+1])})
		if i/2 < keys {
			table.PrimaryKey = append(table.PrimaryKey, pairs[i])
		}
	}
	return table
}

// keyOf takes each part as JSON.
func keyOf(table schema.Table, parts ...string) tideline.Key {
	var key tideline.Key
	for i, column := range table.KeyColumns() {
		key = append(key, tideline.KeyPart{Column: column, Value: json.RawMessage(parts[i])})
	}
	return key
}

func userKey(id int) tideline.Key { return keyOf(users, quoted(strconv.Itoa(id))) }

func quoted(text string) string {
	encoded, _ := json.Marshal(text)
	return string(encoded)
}

// at counts nanoseconds, so a version that loses precision fails most cases.
func at(tick int) time.Time { return time.Date(2026, 12, 1, 0, 0, 0, tick, time.UTC) }

var changeIDs atomic.Int64

func changeOf(table schema.Table, op tideline.Op, key tideline.Key, tick int, values string) tideline.Change {
	change := tideline.Change{
		ID:         fmt.Sprint("change ", changeIDs.Add(1)),
		Table:      table.Name,
		Op:         op,
		Key:        key,
		CommitTime: at(tick),
		Columns:    table.Columns,
	}
	if op != tideline.Delete {
		change.New = tideline.Values(values)
	}
	return change
}

func user(name, city string) string {
	return fmt.Sprintf(`{"Name":%s,"City":%s}`, quoted(name), quoted(city))
}

func insert(id, tick int, values string) tideline.Change {
	return changeOf(users, tideline.Insert, userKey(id), tick, values)
}

func update(id, tick int, values string) tideline.Change {
	return changeOf(users, tideline.Update, userKey(id), tick, values)
}

func patch(id, tick int, values string) tideline.Change {
	change := update(id, tick, values)
	change.Partial = true
	return change
}

func remove(id, tick int) tideline.Change {
	return changeOf(users, tideline.Delete, userKey(id), tick, "")
}

func asRead(change tideline.Change) tideline.Change {
	change.Snapshot = true
	return change
}

// source is a [sink.Source] whose answers a case sets before it writes.
type source struct {
	tables []schema.Table
	rows   []tideline.Change
	// past has rows as they were, each at its CommitTime. Other times are too old.
	past    []tideline.Change
	origin  schema.Origin
	links   []schema.Link
	renames []schema.Rename
	reads   atomic.Int64
}

func (s *source) Origin(context.Context) (schema.Origin, error) { return s.origin, nil }

func (s *source) Links(context.Context) ([]schema.Link, error) { return s.links, nil }

func (s *source) Renames(context.Context) []schema.Rename { return s.renames }

func (s *source) ReadRowsAt(
	ctx context.Context, table string, keys []tideline.Key, at time.Time,
) ([]tideline.Change, error) {
	then := source{
		rows: slices.DeleteFunc(slices.Clone(s.past), func(row tideline.Change) bool {
			return !row.CommitTime.Equal(at)
		}),
	}
	if len(then.rows) == 0 {
		return nil, sink.ErrTooOld
	}
	return then.ReadRows(ctx, table, keys)
}

func (s *source) Tables(context.Context) ([]schema.Table, error) { return s.tables, nil }

func (s *source) ReadRows(_ context.Context, table string, keys []tideline.Key) (rows []tideline.Change, err error) {
	for _, key := range keys {
		s.reads.Add(1)
		i := slices.IndexFunc(s.rows, func(row tideline.Change) bool {
			return row.Table == table && row.Key.String() == key.String()
		})
		if i < 0 {
			return nil, fmt.Errorf("the source is down, and cannot read %s", planted)
		}
		rows = append(rows, asRead(s.rows[i]))
	}
	return rows, nil
}
