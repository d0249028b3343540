package simulation

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// tick is the resolution of Spanner's commit times.
const tick = time.Microsecond

var (
	columns = []tideline.Column{
		{Name: "id", Type: tideline.TypeInt64}, {Name: "n", Type: tideline.TypeInt64},
		{Name: "tie", Type: tideline.TypeInt64}, {Name: maskedColumn, Type: tideline.TypeString},
	}
	tables = []schema.Table{tableNamed("items"), tableNamed("items2")}
)

func tableNamed(name string) schema.Table {
	return schema.Table{Name: name, PrimaryKey: []string{"id"}, Columns: columns}
}

// A rowKey names a row of the source.
type rowKey struct {
	table string
	id    int
}

func (k rowKey) String() string { return k.table + "/" + strconv.Itoa(k.id) }

func rowKeyOf(c *tideline.Change) rowKey {
	id, _ := strconv.Atoi(strings.Trim(string(c.Key[0].Value), `"`)) // the checker finds a change that has no such row
	return rowKey{c.Table, id}
}

// cells are a row's values without its key. An INT64 is in decimal, and NULL is "".
type cells map[string]string

func cellsOf(values tideline.Values) (c cells) {
	_ = json.Unmarshal(values, &c) // a delete has none
	return c
}

func (c cells) encode() tideline.Values {
	if c == nil {
		return nil
	}
	text, _ := json.Marshal(c) // strings always encode
	return text
}

// A mod is one committed change of a row.
type mod struct {
	row rowKey
	op  tideline.Op
	// number counts the row's changes, from 1.
	number      int
	transaction string
	at          time.Time
	written     cells
}

// change returns the mod as the stream's decoder would.
func (m mod) change() rowcodec.Change {
	key := tideline.Key{{Column: columns[0], Value: fmt.Appendf(nil, `"%d"`, m.row.id)}}
	return rowcodec.Change{Row: rowcodec.RowOf(m.row.table, key.String()), Change: tideline.Change{
		ID: fmt.Sprint(m.row, "#", m.number), Table: m.row.table, Op: m.op, Key: key, New: m.written.encode(),
		Partial: m.op == tideline.Update, CommitTime: m.at, Columns: columns,
	}}
}

// A partition has its records in the order in which a query returns them.
type partition struct {
	token string
	// end is zero if the partition never ends.
	start, end time.Time
	records    []stream.Record
}

func (p *partition) isLiveAt(t time.Time) bool {
	return !p.start.After(t) && (p.end.IsZero() || p.end.After(t))
}

// A timeline is the past and the future of a change stream. Nothing changes it once it is made.
type timeline struct {
	mutable, groupsChildren bool
	// start is that of the first partitions, and last is the time of the last record.
	start, last time.Time
	partitions  []*partition
	// mods are in commit order.
	mods []mod
}

// announcements returns the records that announce partitions.
func (t *timeline) announcements(at time.Time, children []*partition, parents []string) (records []stream.Record) {
	kind := stream.Children
	if t.mutable {
		kind = stream.PartitionStart
	}
	for i, child := range children {
		if i == 0 || !t.groupsChildren {
			records = append(records, stream.Record{Kind: kind, Time: at})
		}
		last := &records[len(records)-1]
		last.Partitions = append(last.Partitions, stream.Partition{Token: child.token, Parents: parents})
	}
	return records
}

// find returns nil for an unknown token. The root lists the partitions that can have changes at start.
func (t *timeline) find(token string, start time.Time) *partition {
	if token == stream.RootToken {
		first := slices.DeleteFunc(slices.Clone(t.partitions), func(p *partition) bool {
			endsThen := t.mutable && p.end.Equal(start)
			return !p.isLiveAt(start) && !endsThen
		})
		return &partition{start: start, end: start, records: t.announcements(start, first, nil)}
	}
	i := slices.IndexFunc(t.partitions, func(p *partition) bool { return p.token == token })
	if i < 0 {
		return nil
	}
	return t.partitions[i]
}

// rowsAt returns a table's rows as a snapshot has them, in the order of their keys.
func (t *timeline) rowsAt(table string, at time.Time) (rows []mod) {
	byID := make(map[int]cells)
	for _, m := range t.mods {
		switch {
		case m.row.table != table || m.at.After(at):
		case m.op == tideline.Delete:
			delete(byID, m.row.id)
		case m.op == tideline.Insert:
			byID[m.row.id] = maps.Clone(m.written)
		default:
			maps.Copy(byID[m.row.id], m.written)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		rows = append(rows, mod{row: rowKey{table, id}, op: tideline.Insert, at: at, written: byID[id]})
	}
	return rows
}
