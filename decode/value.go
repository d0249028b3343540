package decode

import (
	"encoding/json"
	"strconv"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
)

// typeOf returns a type as Spanner's API gives it. One that is not known has no
// code, which matters only if the struct has a field for its column.
func typeOf(t tideline.Type) *spannerpb.Type {
	if element, ok := t.Element(); ok {
		return &spannerpb.Type{Code: spannerpb.TypeCode_ARRAY, ArrayElementType: typeOf(element)}
	}
	switch t {
	case tideline.TypePGNumeric:
		return &spannerpb.Type{
			Code:           spannerpb.TypeCode_NUMERIC,
			TypeAnnotation: spannerpb.TypeAnnotationCode_PG_NUMERIC,
		}
	case tideline.TypePGJSONB:
		return &spannerpb.Type{Code: spannerpb.TypeCode_JSON, TypeAnnotation: spannerpb.TypeAnnotationCode_PG_JSONB}
	default:
		return &spannerpb.Type{Code: spannerpb.TypeCode(spannerpb.TypeCode_value[string(t)])}
	}
}

// valueOf returns a value as Spanner's API gives it, which is how a change spells it.
func valueOf(t tideline.Type, text json.RawMessage) (*structpb.Value, error) {
	if len(text) == 0 || string(text) == "null" {
		return structpb.NewNullValue(), nil
	}
	if element, ok := t.Element(); ok {
		return listOf(element, text)
	}
	// The shortest digits of a FLOAT32 can round wrongly by way of a FLOAT64.
	if t == tideline.TypeFloat32 && text[0] != '"' {
		number, err := strconv.ParseFloat(string(text), 32)
		return structpb.NewNumberValue(number), err
	}
	value := new(structpb.Value)
	return value, value.UnmarshalJSON(text)
}

func listOf(element tideline.Type, text json.RawMessage) (*structpb.Value, error) {
	var items []json.RawMessage
	err := json.Unmarshal(text, &items)
	values := make([]*structpb.Value, len(items))
	for i := 0; i < len(items) && err == nil; i++ {
		values[i], err = valueOf(element, items[i])
	}
	return structpb.NewListValue(&structpb.ListValue{Values: values}), err
}
