package postgres

import (
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// A statement does one action to rows of one table that have the same columns.
// Each column travels as one array.
type statement struct {
	table  *catalog.Table
	action replica.Action
	// keys is how many of the fields, from the first, are the key's.
	keys   int
	fields []field
	rows   []*replica.Row
}

type field struct {
	source    tideline.Column
	column    *catalog.Column
	converter replica.Converter[pgtype.Text]
	values    pgtype.FlatArray[pgtype.Text]
}

func newStatement(table *catalog.Table, action replica.Action, key tideline.Key, cells []replica.Cell) (*statement, error) {
	s := &statement{table: table, action: action, keys: len(key)}
	for _, cell := range slices.Concat(key, cells) {
		column, err := table.Place(cell.Column)
		if err != nil {
			return nil, err
		}
		s.fields = append(s.fields, field{source: cell.Column, column: column, converter: converter(column)})
	}
	return s, nil
}

func (s *statement) reserve(rows int) {
	for i := range s.fields {
		s.fields[i].values = slices.Grow(s.fields[i].values, rows)
	}
}

func (s *statement) fits(table *catalog.Table, write replica.Write) bool {
	return s.table == table && s.action == write.Action &&
		slices.EqualFunc(s.fields[s.keys:], write.Cells, func(f field, c replica.Cell) bool { return f.source == c.Column })
}

// add appends a row's values, or on an error none of them.
func (s *statement) add(key tideline.Key, cells []replica.Cell) error {
	var buffer [16]pgtype.Text
	values := buffer[:0]
	for i := range s.fields {
		var cell replica.Cell
		if i >= s.keys {
			cell = cells[i-s.keys]
		} else if cell = key[i]; replica.IsNull(cell.Value) {
			return replica.Refuse(s.table.Name, cell.Column, replica.Refusal("a PostgreSQL key cannot be NULL"))
		}
		value, err := s.fields[i].converter.Convert(s.table.Name, cell)
		if err != nil {
			return err
		}
		values = append(values, value)
	}
	for i, value := range values {
		s.fields[i].values = append(s.fields[i].values, value)
	}
	return nil
}

func (s *statement) arguments() []any {
	arguments := make([]any, len(s.fields))
	for i, f := range s.fields {
		arguments[i] = f.values
	}
	return arguments
}

// input is the rows as relation u, with columns c0, c1… and the position n.
func (s *statement) input() string {
	arrays, names := make([]string, len(s.fields)), make([]string, len(s.fields))
	for i := range s.fields {
		arrays[i], names[i] = fmt.Sprintf("$%d::text[]", i+1), fmt.Sprintf("c%d", i)
	}
	return fmt.Sprintf("unnest(%s) WITH ORDINALITY u(%s, n)", strings.Join(arrays, ", "), strings.Join(names, ", "))
}

// value casts to a type without a length: a cast to varchar(n) would cut a
// value, where the assignment that follows refuses it.
func (s *statement) value(i int) string { return fmt.Sprintf("u.c%d::%s", i, s.fields[i].column.Type) }

// match joins u to the table as t.
func (s *statement) match() string {
	terms := make([]string, s.keys)
	for i := range terms {
		terms[i] = "t." + quote(s.fields[i].column.Name) + " = " + s.value(i)
	}
	return strings.Join(terms, " AND ")
}

// sql returns the statement. That of a patch gives the positions of the rows it found.
func (s *statement) sql() string {
	switch s.action {
	case replica.Delete:
		return fmt.Sprintf("DELETE FROM %s t USING %s WHERE %s", s.table.Stored, s.input(), s.match())
	case replica.Patch:
		return s.update()
	default:
		return s.upsert()
	}
}

func (s *statement) update() string {
	var sets []string
	for i := s.keys; i < len(s.fields); i++ {
		if column := s.fields[i].column; !column.Generated {
			sets = append(sets, quote(column.Name)+" = "+s.value(i))
		}
	}
	if len(sets) == 0 {
		return fmt.Sprintf("SELECT u.n FROM %s t, %s WHERE %s", s.table.Stored, s.input(), s.match())
	}
	return fmt.Sprintf("UPDATE %s t SET %s FROM %s WHERE %s RETURNING u.n", s.table.Stored, strings.Join(sets, ", "), s.input(), s.match())
}

func (s *statement) insert() string {
	var names, values []string
	for i, f := range s.fields {
		if f.column.Key || !f.column.Generated {
			names, values = append(names, quote(f.column.Name)), append(values, s.value(i))
		}
	}
	return fmt.Sprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s FROM %s",
		s.table.Stored, strings.Join(names, ", "), strings.Join(values, ", "), s.input())
}

func (s *statement) upsert() string {
	var key, sets []string
	// Columns that the change lacks go back to their defaults, as in a new row.
	for _, column := range s.table.Columns {
		if name := quote(column.Name); column.Key {
			key = append(key, name)
		} else if !column.Generated {
			sets = append(sets, name+" = excluded."+name)
		}
	}
	onConflict := "NOTHING"
	if len(sets) > 0 {
		onConflict = "UPDATE SET " + strings.Join(sets, ", ")
	}
	return fmt.Sprintf("%s ON CONFLICT (%s) DO %s", s.insert(), strings.Join(key, ", "), onConflict)
}
