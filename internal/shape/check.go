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
		if f := s.tables[name].filter; f != nil && f.err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", f.field, f.err))
		}
	}
	return errors.Join(errs...)
}

// Covers reports whether the table has a filter or a mask.
func (s *Shape) Covers(table string) bool { return s.table(table) != nil }

// Check holds a table's filter and masks against all the columns that the
// stream watches. suggest returns a clause that proposes a name, or "".
func (s *Shape) Check(watched schema.Table, suggest func(name string, among []string) string) error {
	t := s.table(watched.Name)
	if t == nil {
		return nil
	}
	for _, column := range watched.PrimaryKey {
		if err := t.checkKey(column); err != nil {
			return err
		}
	}
	for _, column := range watched.Columns {
		element, _ := column.Type.Element()
		if t.maskOf([]byte(column.Name)) == tideline.MaskHash &&
			(slices.Contains(unhashable, column.Type) || slices.Contains(unhashable, element)) {
			return fmt.Errorf("source.mask.%s.%s: a value of type %s has several spellings, "+
				"and so no one hash; use redact", t.name, column.Name, column.Type)
		}
	}
	if t.filter == nil {
		return nil
	}
	if err := t.filter.check(watched, suggest); err != nil {
		return fmt.Errorf("%s: %w", t.filter.field, err)
	}
	return nil
}

func (f *filter) check(watched schema.Table, suggest func(string, []string) string) error {
	e, err := parseExpression(f.text)
	if err != nil {
		return err
	}
	names := watched.ColumnNames()
	var types []tideline.Type
	for _, input := range e.inputs {
		i := slices.IndexFunc(names, func(name string) bool { return sameName(name, input.name) })
		if i < 0 {
			return e.errorAt(input.node, fmt.Sprintf("the stream watches no column %q of %s%s",
				input.name, watched.Name, suggest(input.name, names)))
		}
		types = append(types, watched.Columns[i].Type)
	}
	return f.program(types).err
}
