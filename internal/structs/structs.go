// Package structs matches a Go struct's fields to columns, by the tags of Spanner's client.
//
// The client's ToStruct refuses a column that has no field, and its ToStructLenient panics
// on an embedded struct of an unexported type. So only values are left to it.
package structs

import (
	"cmp"
	"fmt"
	"reflect"
	"strings"
	"sync"
)

// A Field is a struct's field for a column.
type Field struct {
	Column string
	// Index is for [reflect.Value.FieldByIndex].
	Index []int
}

// Fields are by their columns' names in lower case.
type Fields map[string]Field

var fieldsByType sync.Map

// FieldsOf returns those of a struct type. The caller must not change them.
func FieldsOf(t reflect.Type) (Fields, error) {
	if known, ok := fieldsByType.Load(t); ok {
		return known.(Fields), nil
	}
	found := make(Fields)
	// As in Go, a field hides those that are embedded more deeply.
	for level := []reflect.StructField{{Type: t}}; len(level) > 0; {
		var embedded []reflect.StructField
		for _, outer := range level {
			for f := range outer.Type.Fields() {
				f.Index = append(outer.Index[:len(outer.Index):len(outer.Index)], f.Index...)
				tag := columnTag(f)
				name := strings.ToLower(cmp.Or(tag, f.Name))
				switch other := found[name].Index; {
				case tag == "-":
				case f.Anonymous && tag == "" && f.Type.Kind() == reflect.Struct:
					embedded = append(embedded, f)
				case f.Anonymous && tag == "" && f.Type.Kind() == reflect.Pointer:
					return nil, fmt.Errorf("%s embeds a pointer; embed the struct itself", t)
				case !f.IsExported():
				case other == nil:
					found[name] = Field{cmp.Or(tag, f.Name), f.Index}
				case len(other) == len(f.Index):
					return nil, fmt.Errorf("%s has two fields for the column %s", t, name)
				}
			}
		}
		level = embedded
	}
	fieldsByType.Store(t, found)
	return found, nil
}

// columnTag returns the name in a field's tag, without the client's marks for a read-only column.
func columnTag(f reflect.StructField) string {
	name, _, _ := strings.Cut(f.Tag.Get("spanner"), ";")
	if name == "->" {
		return ""
	}
	return name
}
