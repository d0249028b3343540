package postgres

import (
	"bytes"
	"slices"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// maxReservedBytes bounds the room that a column's first value reserves for the others.
const maxReservedBytes = 256 << 10

// A statement does one action to rows of one table. Each column travels as one
// array of text, which costs the server no more than typed values do.
type statement struct {
	table  *catalog.Table
	action replica.Action
	// fresh rows are taken to be new, and live ones must not be soft-deleted.
	fresh, live bool
	// resets and clears are as in a [replica.Write].
	resets bool
	clears []string
	// keys is how many of the fields, from the first, are the key's.
	keys   int
	fields []*field
	// rows counts those added, of about expected. Entries has them, in a write.
	rows, expected int
	entries        []*entry
	// reinserts deletes the rows and inserts them again; see [transaction.untangle].
	reinserts bool
}

type field struct {
	source    tideline.Column
	column    *catalog.Column
	converter replica.Converter[pgtype.Text]
	verbatim  bool
	values    array
	// given has a 1 for each row with a value, and a 0 for a patch that leaves the column alone.
	given []byte
}

func newStatement(table *catalog.Table, action replica.Action, key tideline.Key, expected int) (*statement, error) {
	s := &statement{table: table, action: action, keys: len(key), expected: expected}
	for i, part := range key {
		if _, err := s.field(i, part); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// field finds or adds a cell's field, which is most often at the position.
func (s *statement) field(position int, cell replica.Cell) (*field, error) {
	if position < len(s.fields) && s.fields[position].source == cell.Column {
		return s.fields[position], nil
	}
	column, err := s.table.Place(cell.Column)
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(s.fields, func(f *field) bool { return f.column == column })
	if i < 0 {
		room := newArray(pgtype.TextOID, s.expected, min(len(cell.Value), maxReservedBytes/s.expected))
		i = len(s.fields)
		s.fields = append(s.fields, &field{column: column, converter: converter(column), values: room})
	}
	f := s.fields[i]
	f.source, f.verbatim = cell.Column, verbatim(column, cell.Type)
	return f, nil
}

// fits reports whether the entry can join. Whole rows must have the same
// columns, since those that they lack take their defaults.
func (s *statement) fits(e *entry) bool {
	if s.table != e.table || s.action != e.write.Action || s.fresh != e.fresh {
		return false
	}
	return s.action != replica.Replace || s.resets == e.write.Resets && slices.Equal(s.clears, e.write.Clears) &&
		slices.EqualFunc(s.fields[s.keys:], e.write.Cells, func(f *field, c replica.Cell) bool {
			return f.source == c.Column
		})
}

// defaults reports whether the statement sets a column, for which it has no values, back to its default.
func (s *statement) defaults(column *catalog.Column) bool {
	return !column.Key && !column.Generated && s.fieldOf(column.Name) < 0 &&
		(s.resets || s.table.Among(s.clears, column))
}

// addKey begins a row, or on an error changes nothing.
func (s *statement) addKey(key tideline.Key) error {
	before := make([]field, 0, 2)
	for i, part := range key {
		f := s.fields[i]
		before = append(before, *f)
		var err error
		if replica.IsNull(part.Value) {
			err = replica.Refuse(s.table.Name, part.Column, replica.Refusal("a PostgreSQL key cannot be NULL"))
		} else {
			err = f.add(s.table.Name, s.rows, part)
		}
		if err != nil {
			for j := range before {
				*s.fields[j] = before[j]
			}
			return err
		}
	}
	s.rows++
	return nil
}

func (s *statement) add(e *entry) error {
	if err := s.addKey(e.Key); e.write.Deletes() && sink.IsBadChange(err) {
		e.unfitKey = true
		return nil
	} else if err != nil {
		return e.Blame(err)
	}
	for i, cell := range e.write.Cells {
		f, err := s.field(s.keys+i, cell)
		if err == nil {
			err = f.add(s.table.Name, s.rows-1, cell)
		}
		if err != nil {
			return e.BlameCell(cell, err)
		}
	}
	s.entries = append(s.entries, e)
	return nil
}

// add gives a row, counted from 0, its value.
func (f *field) add(table string, row int, cell replica.Cell) error {
	f.padTo(row)
	f.given = append(f.given, 1)
	if text := []byte(cell.Value); f.verbatim && len(text) > 1 && text[0] == '"' && bytes.IndexByte(text, '\\') < 0 {
		add(&f.values, text[1:len(text)-1])
		return nil
	}
	value, err := f.converter.Convert(table, cell)
	if value.Valid {
		add(&f.values, value.String)
	} else {
		f.values.addNull()
	}
	return err
}

func (f *field) padTo(rows int) {
	for len(f.given) < rows {
		f.given = append(f.given, 0)
		f.values.addNull()
	}
}

func (s *statement) fieldOf(column string) int {
	return slices.IndexFunc(s.fields, func(f *field) bool { return f.column.Name == column })
}

// complete refuses whole rows that lack a column which must have a value.
func (s *statement) complete() error {
	for _, column := range s.table.Columns {
		if s.action == replica.Replace && column.Required && s.fieldOf(column.Name) < 0 {
			return s.table.Unfilled(column)
		}
	}
	return nil
}

// statementsOf gathers entries, in which a table's are neighbours, into statements.
// Its error names all the changes that it cannot convert.
func statementsOf(entries []*entry, softDelete bool) ([]*statement, error) {
	var statements []*statement
	var refused sink.Refusals
	for len(entries) > 0 {
		n := slices.IndexFunc(entries, func(e *entry) bool { return e.table != entries[0].table })
		if n < 0 {
			n = len(entries)
		}
		own, err := tableStatements(entries[:n], softDelete, &refused)
		if err != nil {
			return nil, sink.InTable(entries[0].Table, err)
		}
		statements, entries = append(statements, own...), entries[n:]
	}
	return statements, refused.Err()
}

func tableStatements(entries []*entry, softDelete bool, refused *sink.Refusals) ([]*statement, error) {
	var statements []*statement
	for n, e := range entries {
		if e.write.Action == replica.Skip || e.write.Action == replica.Rebuild {
			continue
		}
		i := slices.IndexFunc(statements, func(s *statement) bool { return s.fits(e) })
		if i < 0 {
			s, err := newStatement(e.table, e.write.Action, e.Key, (len(entries)-n)/(len(statements)+1)+1)
			if err != nil {
				return nil, err
			}
			s.fresh, s.live = e.fresh, softDelete && s.action != replica.Replace
			s.resets, s.clears = e.write.Resets, e.write.Clears
			i, statements = len(statements), append(statements, s)
		}
		if err := refused.Add(statements[i].add(e)); err != nil {
			return nil, err
		}
	}
	statements = slices.DeleteFunc(statements, func(s *statement) bool { return len(s.entries) == 0 })
	for _, s := range statements {
		// A refused row may have stopped short of some fields.
		if err := s.complete(); err != nil && refused.Err() == nil {
			return nil, err
		}
	}
	return statements, nil
}
