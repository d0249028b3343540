// Package rowcodec turns Spanner's spellings of a row into a change. The stream
// and the snapshot both pass through it, so a value has one spelling wherever
// it came from. Its errors name columns, never values.
package rowcodec

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// A Column is an entry of a record's column list.
type Column struct {
	tideline.Column
	Key     bool
	Ordinal int64
}

// A Layout is one column list, prepared for decoding. Every record brings its
// own, since columns come and go without a record of their own. A stream may
// have a million columns, so a layout keeps little for each.
type Layout struct {
	table     string
	delivered []tideline.Column
	// fields are the key's columns and then the others, each part sorted by name.
	fields []field
	// keys are the first of those, in the key's order.
	keys []*field
}

type field struct {
	*tideline.Column
	label   []byte // the name as JSON, and a colon
	keyPart int32  // index in the key, or -1
	form    form
	isArray bool
	keep    bool
}

// NewLayout prepares a table's column list.
func NewLayout(table string, columns []Column, selection schema.Selection) (*Layout, error) {
	l := &Layout{table: table, fields: make([]field, len(columns))}
	// Key columns cannot be added or dropped, so although ordinals shift,
	// their order is the same in every record.
	inOrder := slices.Clone(columns)
	slices.SortStableFunc(inOrder, func(a, b Column) int { return cmp.Compare(a.Ordinal, b.Ordinal) })
	seen := make(map[string]bool, len(columns))
	delivered := make([]tideline.Column, 0, len(columns)) // fields point into it, so it must not grow
	keys := 0
	for i, column := range inOrder {
		if column.Name == "" || column.Type == "" || seen[column.Name] {
			return nil, fmt.Errorf("column %q is unnamed, untyped or listed twice", column.Name)
		}
		seen[column.Name] = true
		f := &l.fields[i]
		f.label = append(appendQuoted(make([]byte, 0, len(column.Name)+len(`"":`)), column.Name), ':')
		f.form, f.isArray = formOf(column.Type)
		f.keep = !column.Key && selection.Column(table, column.Name)
		f.keyPart = -1
		if column.Key {
			f.keyPart = int32(keys)
			keys++
		}
		if f.keep || column.Key {
			delivered = append(delivered, column.Column)
			f.Column = &delivered[len(delivered)-1]
		} else {
			f.Column = new(column.Column)
		}
	}
	l.delivered = slices.Clip(delivered)
	slices.SortFunc(l.fields, func(a, b field) int {
		return cmp.Or(cmp.Compare(min(b.keyPart, 0), min(a.keyPart, 0)), strings.Compare(a.Name, b.Name))
	})
	l.keys = make([]*field, keys)
	for i := range keys {
		l.keys[l.fields[i].keyPart] = &l.fields[i]
	}
	return l, nil
}

// find returns the index of a column's field, or -1.
func (l *Layout) find(name []byte) int {
	keys := len(l.keys)
	byName := func(f field, name string) int { return strings.Compare(f.Name, name) }
	if i, ok := slices.BinarySearchFunc(l.fields[keys:], string(name), byName); ok {
		return keys + i
	}
	return slices.IndexFunc(l.fields[:keys], func(f field) bool { return f.Name == string(name) })
}

// TableLayout prepares the layout of whole rows of a table.
func TableLayout(table schema.Table) (*Layout, error) {
	columns := make([]Column, len(table.Columns))
	for i, column := range table.Columns {
		columns[i] = Column{Column: column, Key: table.IsKey(column.Name)}
	}
	return NewLayout(table.Name, columns, schema.Selection{})
}

// TypeName builds a type's name from Spanner's code, its annotation and, for
// an array, the name of its element type.
func TypeName(code, annotation string, element tideline.Type) tideline.Type {
	switch {
	case code == "ARRAY":
		return "ARRAY<" + element + ">"
	case annotation == string(tideline.TypePGNumeric), annotation == string(tideline.TypePGJSONB):
		return tideline.Type(annotation)
	default:
		return tideline.Type(code)
	}
}
