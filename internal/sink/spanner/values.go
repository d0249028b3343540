package spanner

import (
	"encoding/json"
	"errors"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"cloud.google.com/go/spanner"
	"github.com/go-json-experiment/json/jsontext"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// Spanner's documented limits.
const (
	maxKeyBytes    = 8 << 10
	maxCellBytes   = 10 << 20
	maxStringRunes = 2_621_440
	numericScale   = 9
)

// encode returns a cell in Spanner's wire form, and the bytes of its strings and bytes.
func encode(
	table *catalog.Table, column *catalog.Column, cell replica.Cell,
) (value *structpb.Value, size int, err error) {
	stored := replica.Scalar(tideline.Type(column.Type))
	converter := replica.Converter[*structpb.Value]{
		Null: structpb.NewNullValue,
		Array: func(elements []*structpb.Value) *structpb.Value {
			return structpb.NewListValue(&structpb.ListValue{Values: elements})
		},
		Scalar: func(t tideline.Type, text string) (*structpb.Value, error) {
			size += storedSize(stored, text)
			if size > maxCellBytes {
				return nil, replica.Refusal("it is over Spanner's 10 MiB for a cell")
			}
			return encodeScalar(t, stored, text)
		},
	}
	value, err = converter.Convert(table.Name, cell)
	return value, size, err
}

func storedSize(stored tideline.Type, text string) int {
	switch stored {
	case tideline.TypeBytes, tideline.TypeProto:
		return len(strings.TrimRight(text, "=")) * 3 / 4
	case tideline.TypeString, tideline.TypeJSON, tideline.TypePGJSONB:
		return len(text)
	default:
		// Counting too little leaves the last word to Spanner; too much would refuse a valid row.
		return 1
	}
}

func encodeScalar(source, stored tideline.Type, text string) (*structpb.Value, error) {
	switch stored {
	case tideline.TypeBool:
		b, err := strconv.ParseBool(text)
		return structpb.NewBoolValue(b), err
	case tideline.TypeFloat32, tideline.TypeFloat64:
		if f, err := strconv.ParseFloat(text, replica.FloatBits(stored)); !math.IsNaN(f) && !math.IsInf(f, 0) {
			return structpb.NewNumberValue(f), err
		}
	case tideline.TypeNumeric:
		if text == "NaN" || replica.Scale(text) > numericScale {
			return nil, replica.Refusal(
				"NUMERIC has no NaN and keeps 9 decimal places; make the target column a STRING")
		}
	case tideline.TypeJSON:
		if source == tideline.TypePGJSONB && !numbersFitJSON(text) {
			return nil, replica.Refusal("JSON would round one of its numbers; make the target column a STRING")
		}
	case tideline.TypeUUID:
		if source == tideline.TypeString {
			return structpb.NewStringValue(text), replica.CheckUUID(text)
		}
	case tideline.TypeString:
		if len(text) > maxStringRunes && utf8.RuneCountInString(text) > maxStringRunes {
			return nil, replica.Refusal("it is over Spanner's 2,621,440 characters for a string")
		}
		// As text, two spellings of one number would be two keys.
		text = replica.Canonical(source, text)
	}
	return structpb.NewStringValue(text), nil
}

// numbersFitJSON reports whether every number is one that GoogleSQL's JSON
// keeps: a 64-bit integer or a float64.
func numbersFitJSON(text string) bool {
	decoder := jsontext.NewDecoder(strings.NewReader(text), jsontext.AllowDuplicateNames(true))
	for {
		token, err := decoder.ReadToken()
		if err != nil {
			return errors.Is(err, io.EOF)
		}
		if token.Kind() != '0' {
			continue
		}
		number := token.String()
		_, signedErr := strconv.ParseInt(number, 10, 64)
		_, unsignedErr := strconv.ParseUint(number, 10, 64)
		f, _ := strconv.ParseFloat(number, 64)
		if signedErr != nil && unsignedErr != nil && !replica.SameNumber(number, replica.FloatText(f, 64)) {
			return false
		}
	}
}

// encodeKey returns a key's values in the order of the target's primary key.
func encodeKey(table *catalog.Table, key tideline.Key) ([]*structpb.Value, error) {
	values := make([]*structpb.Value, len(table.KeyOrder))
	total := 0
	for _, part := range key {
		column, err := table.Place(part.Column)
		if err != nil {
			return nil, err
		}
		i := slices.Index(table.KeyOrder, column.Name)
		if i < 0 || len(key) != len(values) {
			return nil, sink.NeedsOperator(nil, "target table %q has another primary key than its source", table.Name)
		}
		if replica.IsNull(part.Value) && !column.Nullable {
			return nil, replica.Refuse(table.Name, part.Column, replica.Refusal("this key column cannot be NULL"))
		}
		var size int
		values[i], size, err = encode(table, column, part)
		if err != nil {
			return nil, err
		}
		total += size
	}
	if total > maxKeyBytes {
		return nil, sink.BadChange(nil, "a key of table %q is over Spanner's 8 KiB", table.Name)
	}
	return values, nil
}

// keyOf wraps wire values as a key, which the client encodes as they were.
func keyOf(values []*structpb.Value) spanner.Key {
	key := make(spanner.Key, len(values))
	for i, value := range values {
		key[i] = value.AsInterface()
		if key[i] == nil {
			key[i] = spanner.NullString{}
		}
	}
	return key
}

// decode encodes a value from the target as a change would.
func decode(t tideline.Type, value *structpb.Value) json.RawMessage {
	switch kind := value.GetKind().(type) {
	case *structpb.Value_StringValue:
		return replica.FromText(t, kind.StringValue)
	case *structpb.Value_BoolValue:
		return replica.FromText(t, strconv.FormatBool(kind.BoolValue))
	case *structpb.Value_NumberValue:
		return replica.FromText(t, replica.FloatText(kind.NumberValue, replica.FloatBits(t)))
	case *structpb.Value_ListValue:
		elements := make([]json.RawMessage, len(kind.ListValue.Values))
		for i, element := range kind.ListValue.Values {
			elements[i] = decode(replica.Scalar(t), element)
		}
		return replica.Array(elements)
	default:
		return replica.Null
	}
}
