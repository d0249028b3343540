package shape

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// unhashable types have several spellings for one value, so a hash from the
// stream could differ from that of the same value in a snapshot.
var unhashable = []tideline.Type{tideline.TypeJSON, tideline.TypePGJSONB, tideline.TypeProto}

// Err reports the filters that do not parse.
func (s *Shape) Err() error {
	if s == nil {
		return nil
	}
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(s.tables)) {
		for _, f := range s.tables[name].conditions() {
			if f.err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", f.field, f.err))
			}
		}
	}
	return errors.Join(errs...)
}

func (t *table) conditions() []*filter {
	return slices.DeleteFunc([]*filter{t.filter, t.when}, func(f *filter) bool { return f == nil })
}

// Covers reports whether the table has a condition or a mask.
func (s *Shape) Covers(table string) bool { return s.table(table) != nil }

// Needs says what a table's conditions read outside its key. Each is a column, or "" for none.
type Needs struct {
	// Where and When are read by those settings, and Old by source.when as it was before.
	Where, When, Old string
}

// NeedsOf returns the needs of a table.
func (s *Shape) NeedsOf(table schema.Table) Needs {
	t := s.table(table.Name)
	if t == nil {
		return Needs{}
	}
	first := func(f *filter, sides ...side) string {
		for i := 0; f != nil && i < len(f.inputs); i++ {
			if in := f.inputs[i]; slices.Contains(sides, in.side) && !schema.Among(table.PrimaryKey, in.name) {
				return in.name
			}
		}
		return ""
	}
	return Needs{Where: first(t.filter, afterIt), When: first(t.when, afterIt, beforeIt), Old: first(t.when, beforeIt)}
}

// Check holds a table's conditions and masks against all the columns that the
// stream watches. suggest returns a clause that proposes a name, or "".
func (s *Shape) Check(watched schema.Table, replica bool, suggest func(name string, among []string) string) error {
	t := s.table(watched.Name)
	if t == nil {
		return nil
	}
	for _, column := range watched.PrimaryKey {
		if err := t.checkKey(column, replica); err != nil {
			return err
		}
	}
	for _, column := range watched.Columns {
		if err := t.checkMask(column); err != nil {
			return err
		}
	}
	for _, f := range t.conditions() {
		if err := f.check(watched, suggest); err != nil {
			return fmt.Errorf("%s: %w", f.field, err)
		}
	}
	return nil
}

func (t *table) checkMask(column tideline.Column) error {
	scalar := column.Type
	if element, isArray := scalar.Element(); isArray {
		scalar = element
	}
	switch mask := t.maskOf([]byte(column.Name)); {
	case mask == tideline.MaskHash && slices.Contains(unhashable, scalar):
		return fmt.Errorf("source.mask.%s.%s: a value of type %s has several spellings, and so no one hash; "+
			"use redact, or in JSON name a path such as %[2]s.email", t.name, column.Name, column.Type)
	case mask == within && scalar != tideline.TypeJSON && scalar != tideline.TypePGJSONB:
		return fmt.Errorf("source.mask.%s.%s: a path leads only into JSON, and column %s is %s; mask the whole column",
			t.name, t.pathsOf([]byte(column.Name), nil)[0].name, column.Name, column.Type)
	default:
		return nil
	}
}

func (f *filter) check(watched schema.Table, suggest func(string, []string) string) error {
	e, err := parseExpression(f.text, f.subject)
	if err != nil {
		return err
	}
	var types []tideline.Type
	for _, in := range e.inputs {
		t := typeIn(watched.Columns, in.name)
		if in.side == aboutIt {
			t = (&event{Change: new(tideline.Change)}).about(in.name).t
		}
		if t == "" {
			return e.errorAt(in.node, fmt.Sprintf("the stream watches no column %q of %s%s",
				in.name, watched.Name, suggest(in.name, watched.ColumnNames())))
		}
		types = append(types, t)
	}
	return f.program(types).err
}
