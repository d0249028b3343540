// Package decode fills a Go struct from a change, as [spanner.Row.ToStruct]
// fills one from a row: with the same `spanner:"..."` tags, null types and
// [spanner.Decoder]s. A column that has no field is skipped.
//
// A change need not report every column. The field of an absent column is left
// as it is, so decoding an update into the row that you hold brings that up to
// date. A NULL is decoded like any other value, and needs a field that can hold it.
//
// The text of an error names the column, and never has its value.
package decode

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/structs"
)

// Columns names the columns that a change reported, NULL or not, with the key's first.
type Columns []string

// Has reports whether the column was reported. Letter case does not matter, as in Spanner.
func (c Columns) Has(name string) bool {
	return slices.ContainsFunc(c, func(column string) bool { return strings.EqualFold(column, name) })
}

// Key decodes the change's key into the struct that into points to.
func Key(c tideline.Change, into any) error {
	_, err := decode(&c, nil, into)
	return err
}

// New decodes the change's key and new values. A delete has only the key.
func New(c tideline.Change, into any) (Columns, error) { return decode(&c, c.New, into) }

// Old decodes the change's key and old values. An insert has only the key, and
// so has any change of a stream that captures no old values.
func Old(c tideline.Change, into any) (Columns, error) { return decode(&c, c.Old, into) }

func decode(c *tideline.Change, values tideline.Values, into any) (Columns, error) {
	target := reflect.ValueOf(into)
	if target.Kind() != reflect.Pointer || target.Elem().Kind() != reflect.Struct {
		return nil, fmt.Errorf("decode %s: want a pointer to a struct, and not a nil one; got %T", c.Table, into)
	}
	fields, err := structs.FieldsOf(target.Elem().Type())
	if err != nil {
		return nil, fmt.Errorf("decode %s: %w", c.Table, err)
	}
	cells := slices.Clone(c.Key)
	for name, value := range values.All() {
		i := slices.IndexFunc(c.Columns, func(column tideline.Column) bool { return column.Name == name })
		if i < 0 {
			return nil, fmt.Errorf("decode %s.%s: the change's Columns do not give its type", c.Table, name)
		}
		cells = append(cells, tideline.KeyPart{Column: c.Columns[i], Value: value})
	}
	reported := make(Columns, len(cells))
	for i, cell := range cells {
		reported[i] = cell.Name
		field, ok := fields[strings.ToLower(cell.Name)]
		if !ok {
			continue
		}
		value, err := valueOf(cell.Type, cell.Value)
		if err == nil {
			err = spanner.GenericColumnValue{Type: typeOf(cell.Type), Value: value}.Decode(
				target.Elem().FieldByIndex(field.Index).Addr().Interface())
		}
		if err != nil {
			return nil, &columnError{c.Table, cell.Column, err}
		}
	}
	return reported, nil
}

// A columnError keeps its cause out of its text, unless that is about types alone.
type columnError struct {
	table  string
	column tideline.Column
	cause  error
}

func (e *columnError) Error() string {
	reason := "its value does not fit the field"
	if spanner.ErrCode(e.cause) == codes.InvalidArgument { // as for a NULL that the field cannot hold
		reason = spanner.ErrDesc(e.cause)
	}
	return fmt.Sprintf("decode %s.%s, of type %s: %s", e.table, e.column.Name, e.column.Type, reason)
}

func (e *columnError) Unwrap() error { return e.cause }
