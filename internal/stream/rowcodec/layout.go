// Package rowcodec turns Spanner's spellings of a row into a change. The stream
// and the snapshot both pass through it, so a value has one spelling wherever
// it came from. Its errors name columns, never values.
package rowcodec

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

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
// own, since columns come and go without a record of their own.
type Layout struct {
	table     string
	keys      []*field
	delivered []tideline.Column
	byName    map[string]*field
	// These are the first by name of the key's columns and of the others.
	firstKey, firstValue *field
}

type field struct {
	tideline.Column
	label   []byte // the name as JSON, and a colon
	form    form
	isArray bool
	keyPart int // index in the key, or -1
	keep    bool
	next    *field // by name, among the key's columns or among the others
}

// NewLayout prepares a table's column list.
func NewLayout(table string, columns []Column, selection schema.Selection) (*Layout, error) {
	l := &Layout{table: table, byName: make(map[string]*field, len(columns))}
	// Key columns cannot be added or dropped, so although ordinals shift,
	// their order is the same in every record.
	inOrder := slices.SortedStableFunc(slices.Values(columns), func(a, b Column) int {
		return cmp.Compare(a.Ordinal, b.Ordinal)
	})
	for _, column := range inOrder {
		if column.Name == "" || column.Type == "" || l.byName[column.Name] != nil {
			return nil, fmt.Errorf("column %q is unnamed, untyped or listed twice", column.Name)
		}
		f := &field{Column: column.Column, label: append(appendQuoted(nil, column.Name), ':'), keyPart: -1}
		f.form, f.isArray = formOf(column.Type)
		if column.Key {
			f.keyPart = len(l.keys)
			l.keys = append(l.keys, f)
		}
		f.keep = !column.Key && selection.Column(table, column.Name)
		if f.keep || column.Key {
			l.delivered = append(l.delivered, column.Column)
		}
		l.byName[column.Name] = f
	}
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(l.byName))) {
		f, first := l.byName[name], &l.firstValue
		if f.keyPart >= 0 {
			first = &l.firstKey
		}
		f.next, *first = *first, f
	}
	return l, nil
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
