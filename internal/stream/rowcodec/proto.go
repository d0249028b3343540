package rowcodec

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline/internal/jsonscan"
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

// AppendValue appends a value as [Object] spells it, given as an encoded
// google.protobuf.Value.
func AppendValue(b, encoded []byte) (_ []byte, ok bool) {
	const nullTag, stringTag = 1 << 3, 3<<3 | byte(protowire.BytesType)
	// Most types are sent as strings, which need no message to be built.
	if len(encoded) > 0 && encoded[0] == stringTag {
		if text, size := protowire.ConsumeBytes(encoded[1:]); size == len(encoded)-1 {
			if jsonscan.PlainPrefix(text) == len(text) {
				return append(append(append(b, '"'), text...), '"'), true
			}
			b, err := jsontext.AppendQuote(b, text)
			return b, err == nil
		}
	}
	if len(encoded) == 2 && encoded[0] == nullTag {
		return append(b, "null"...), true
	}
	var value structpb.Value
	err := proto.Unmarshal(encoded, &value)
	return appendProtoValue(b, &value), err == nil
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
