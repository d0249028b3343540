package rowcodec

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"
)

// A Cell is a column's value as Spanner's API gives it.
type Cell struct {
	Column string
	Value  *structpb.Value
}

// Object spells cells as a change stream does: one JSON object, sorted by
// column name. It reorders cells.
func Object(cells []Cell) []byte {
	slices.SortFunc(cells, func(a, b Cell) int { return strings.Compare(a.Column, b.Column) })
	return appendObject(nil, cells)
}

func appendObject(b []byte, cells []Cell) []byte {
	b = append(b, '{')
	for i, cell := range cells {
		if i > 0 {
			b = append(b, ',')
		}
		b = appendProtoValue(append(appendQuoted(b, cell.Column), ':'), cell.Value)
	}
	return append(b, '}')
}

// appendProtoValue differs from protojson in allowing NaN and the infinities.
func appendProtoValue(b []byte, value *structpb.Value) []byte {
	switch v := value.GetKind().(type) {
	case *structpb.Value_StringValue:
		return appendQuoted(b, v.StringValue)
	case *structpb.Value_NumberValue:
		return appendFloat(b, v.NumberValue, 64)
	case *structpb.Value_BoolValue:
		return strconv.AppendBool(b, v.BoolValue)
	case *structpb.Value_ListValue:
		b = append(b, '[')
		for i, element := range v.ListValue.GetValues() {
			if i > 0 {
				b = append(b, ',')
			}
			b = appendProtoValue(b, element)
		}
		return append(b, ']')
	case *structpb.Value_StructValue:
		var cells []Cell
		for _, name := range slices.Sorted(maps.Keys(v.StructValue.GetFields())) {
			cells = append(cells, Cell{name, v.StructValue.GetFields()[name]})
		}
		return appendObject(b, cells)
	default:
		return append(b, "null"...)
	}
}
