// Package samples has awkward values of every type, for the tests of sinks.
package samples

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
)

// A Sample has values of one type, as JSON. No two are equal.
type Sample struct {
	Type   tideline.Type
	Values []string
}

// All has a sample of every type.
var All = []Sample{
	{tideline.TypeBool, []string{`true`, `false`}},
	{tideline.TypeInt64, []string{`"9223372036854775807"`, `"-9223372036854775808"`, `"9007199254740993"`}},
	{tideline.TypeFloat32, []string{`0.1`, `3.4028235e+38`, `"NaN"`, `"-Infinity"`}},
	{tideline.TypeFloat64, []string{`0.30000000000000004`, `1e-07`, `5e-324`, `"NaN"`, `"Infinity"`}},
	{tideline.TypeNumeric, []string{`"99999999999999999999999999999.999999999"`, `"-0.000000001"`, `"100"`}},
	{tideline.TypePGNumeric, []string{`"1.5"`, `"-20"`}},
	{tideline.TypeString, []string{`"a\"b\\c,{d}\n'é😀"`, `""`, `"NULL"`, `"null"`}},
	{tideline.TypeBytes, []string{`"AP8QXCI="`, `""`}},
	{tideline.TypeProto, []string{`"CgF4"`, `"CAE="`}},
	{tideline.TypeEnum, []string{`"3"`, `"0"`}},
	{tideline.TypeDate, []string{`"2026-12-01"`, `"0001-01-01"`, `"9999-12-31"`}},
	{
		tideline.TypeTimestamp,
		[]string{`"2026-12-01T10:20:30.123456Z"`, `"0001-01-01T00:00:00Z"`, `"9999-12-31T23:59:59.999999999Z"`},
	},
	{tideline.TypeJSON, []string{`"{\"b\":[1,null],\"a\":9007199254740993}"`, `"null"`, `"\"text\""`}},
	{tideline.TypePGJSONB, []string{`"{\"a\": 1.5}"`, `"[]"`}},
	{tideline.TypeUUID, []string{`"6f1c2b9e-8a47-4c1d-9f3a-0b5d7e2c4a10"`, `"00000000-0000-0000-0000-000000000000"`}},
}

// Rows is how many it takes to have every value.
const Rows = 6

// Columns returns two for each sample: one of its type, and one for an array of that.
func Columns() (columns []tideline.Column) {
	for _, sample := range All {
		columns = append(columns,
			tideline.Column{Name: "One_" + string(sample.Type), Type: sample.Type},
			tideline.Column{Name: "Many_" + string(sample.Type), Type: "ARRAY<" + sample.Type + ">"})
	}
	return columns
}

// Row returns values for any of those columns. Arrays are NULL, empty, or have all the values and a NULL.
func Row(columns []tideline.Column, row int) tideline.Values {
	var cells []string
	for _, column := range columns {
		element, isArray := column.Type.Element()
		i := slices.IndexFunc(All, func(s Sample) bool { return s.Type == cmp.Or(element, column.Type) })
		values := All[i].Values
		value := "null"
		if isArray {
			value = []string{"null", "[]", "[" + strings.Join(values, ",") + ",null]"}[row%3]
		} else if row < len(values) {
			value = values[row]
		}
		cells = append(cells, fmt.Sprintf("%q:%s", column.Name, value))
	}
	return tideline.Values("{" + strings.Join(cells, ",") + "}")
}
