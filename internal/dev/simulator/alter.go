package simulator

import (
	"encoding/base64"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// An alteration is the step from one version of a table to the next.
type alteration struct {
	at       instant
	from, to *Table
}

// Alter replaces a table by a later version, to which the commits after it must
// go. As in the service it leaves no record. The rows lose the dropped columns,
// have NULL in the added ones, and are converted between STRING and BYTES.
func (t *Timeline) Alter(at time.Time, table *Table) time.Time {
	return t.edit(at, func(at instant) {
		i := slices.IndexFunc(t.tables, func(known *Table) bool { return known.Name == table.Name })
		if i < 0 {
			panic(fmt.Sprintf("simulator: there is no table %s to alter", table.Name))
		}
		a := alteration{at, t.tables[i], table}
		t.tables[i], t.alterations = table, append(t.alterations, a)
		for id, row := range t.rows {
			if strings.HasPrefix(string(id), table.Name+"{") {
				t.rows[id] = a.convert(row)
			}
		}
	})
}

// FillDefault stages what follows ADD COLUMN with a DEFAULT, once [Timeline.Alter] has
// brought the column in: the service writes the value to each row in system
// transactions, which the stream has as updates. home names a row's partition.
func (t *Timeline) FillDefault(at time.Time, table *Table, column string, value any, home func(Row) string) time.Time {
	return t.edit(at, func(at instant) {
		for _, id := range slices.Sorted(maps.Keys(t.rows)) {
			row := t.rows[id]
			if !strings.HasPrefix(string(id), table.Name+"{") || row[column] != nil {
				continue
			}
			written := Row{column: value}
			for _, c := range table.Columns {
				if c.Key {
					written[c.Name] = row[c.Name]
				}
			}
			t.transact(at, &Transaction{Records: []Record{table.Update(home(row), written)}, System: true})
		}
	})
}

func (a alteration) convert(row Row) Row {
	row = maps.Clone(row)
	for _, c := range a.from.Columns {
		if !a.to.has(c.Name) {
			delete(row, c.Name)
		}
	}
	for _, c := range a.to.Columns {
		value, isText := row[c.Name].(string)
		switch {
		case !a.from.has(c.Name):
			row[c.Name] = nil
		case isText && a.from.column(c.Name).Type == String && c.Type == Bytes:
			row[c.Name] = base64.StdEncoding.EncodeToString([]byte(value))
		case isText && a.from.column(c.Name).Type == Bytes && c.Type == String:
			row[c.Name] = string(must(base64.StdEncoding.DecodeString(value)))
		}
	}
	return row
}

// A SchemaChange is a change of a generated workload's first table.
type SchemaChange string

// The schema changes.
const (
	AddColumn  SchemaChange = "add the column c"
	DropColumn SchemaChange = "drop the column b"
	ChangeType SchemaChange = "change the column a to BYTES"
)

func (change SchemaChange) appliedTo(table *Table) *Table {
	columns := slices.Clone(table.Columns)
	switch change {
	case AddColumn:
		columns = append(columns, Col("c", String))
	case DropColumn:
		columns = slices.DeleteFunc(columns, func(c Column) bool { return c.Name == "b" })
	case ChangeType:
		columns[slices.Index(columns, Col("a", String))].Type = Bytes
	}
	return NewTable(table.Name, columns...)
}
