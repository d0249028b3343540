package parquet

import (
	"fmt"
	"slices"
	"strings"

	"github.com/parquet-go/parquet-go"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file decides what a table's files look like.

// ownColumns follow the row's, in the order in which [encoder.appendRow] fills them.
var ownColumns = []tideline.Column{
	{Name: "_op", Type: tideline.TypeString},
	{Name: "_commit_time", Type: tideline.TypeTimestamp},
	{Name: "_sequence", Type: tideline.TypeInt64},
	{Name: "_id", Type: tideline.TypeString},
	{Name: "_transaction", Type: tideline.TypeString},
	{Name: "_snapshot", Type: tideline.TypeBool},
	{Name: "_filled_at", Type: tideline.TypeTimestamp},
	{Name: "_written", Type: "ARRAY<STRING>"},
	{Name: "_nanos", Type: tideline.TypeString},
}

// NUMERIC has 38 digits, 9 of them behind the point, and so fits 16 bytes.
const numericDigits, numericScale, numericBytes = 38, 9, 16

// nodes has the types that are not strings.
var nodes = map[tideline.Type]parquet.Node{
	tideline.TypeBool:      parquet.Leaf(parquet.BooleanType),
	tideline.TypeInt64:     parquet.Int(64),
	tideline.TypeEnum:      parquet.Int(64),
	tideline.TypeFloat32:   parquet.Leaf(parquet.FloatType),
	tideline.TypeFloat64:   parquet.Leaf(parquet.DoubleType),
	tideline.TypeNumeric:   parquet.Decimal(numericScale, numericDigits, parquet.FixedLenByteArrayType(numericBytes)),
	tideline.TypeBytes:     parquet.Leaf(parquet.ByteArrayType),
	tideline.TypeProto:     parquet.Leaf(parquet.ByteArrayType),
	tideline.TypeDate:      parquet.Date(),
	tideline.TypeTimestamp: parquet.Timestamp(parquet.Microsecond),
}

// A form is the columns of a table's files, for as long as those stay the same.
type form struct {
	table  string
	schema *parquet.Schema
	// cells has the row's columns, and then ownColumns. places finds the former by name.
	cells  []cell
	places map[string]int
}

// A cell is one column of a form.
type cell struct {
	name string
	// source is its type, or that of its elements if it is a list.
	source tideline.Type
	isList bool
	kind   parquet.Kind
}

func newForm(table schema.Table) (*form, error) {
	f := &form{table: table.Name, places: make(map[string]int)}
	root := orderedGroup{Group: parquet.Group{}}
	taken := make(map[string]bool)
	for i, column := range slices.Concat(table.Columns, ownColumns) {
		folded := strings.ToLower(column.Name) // as SQL engines compare them
		if taken[folded] {
			return nil, sink.NeedsOperator(nil, "the files of table %q would have two columns named %q; "+
				"exclude the source's in source.columns", table.Name, column.Name)
		}
		taken[folded] = true

		c := cell{name: column.Name, source: column.Type}
		if element, isList := column.Type.Element(); isList {
			c.source, c.isList = element, true
		}
		node := nodes[c.source]
		if node == nil {
			node = parquet.String()
		}
		c.kind = node.Type().Kind()
		// The library's own choice for strings is an encoding that some readers lack.
		node = parquet.Optional(parquet.Encoded(node, &parquet.Plain))
		if c.isList {
			node = parquet.Optional(parquet.List(node))
		}
		root.Group[column.Name] = node
		root.fields = append(root.fields, parquet.Group{column.Name: node}.Fields()...)
		f.cells = append(f.cells, c)
		if i < len(table.Columns) {
			f.places[column.Name] = i
		}
	}
	f.schema = parquet.NewSchema("change", root)
	return f, nil
}

// An orderedGroup keeps its fields in the table's order. A Group sorts them by name.
type orderedGroup struct {
	parquet.Group
	fields []parquet.Field
}

func (g orderedGroup) Fields() []parquet.Field { return g.fields }

// directoryOf spells a table's name so that it is one plain step of a path. Readers
// pass over names that begin with a dot or an underscore, so those are escaped too.
func directoryOf(table string) string {
	var b strings.Builder
	for i, c := range []byte(table) {
		isAlphanumeric := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
		if isAlphanumeric || i > 0 && (c == '_' || c == '.' || c == '-') {
			b.WriteByte(c)
		} else {
			fmt.Fprintf(&b, "%%%02X", c)
		}
	}
	return b.String()
}
