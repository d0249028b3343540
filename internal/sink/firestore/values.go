package firestore

import (
	"encoding/base64"
	"encoding/json"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/firestore/apiv1/firestorepb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

type fields = map[string]*firestorepb.Value

func stringValue(text string) *firestorepb.Value {
	return &firestorepb.Value{ValueType: &firestorepb.Value_StringValue{StringValue: text}}
}

var converter = replica.Converter[*firestorepb.Value]{
	Null:   func() *firestorepb.Value { return &firestorepb.Value{ValueType: &firestorepb.Value_NullValue{}} },
	Scalar: encodeScalar,
	Array: func(elements []*firestorepb.Value) *firestorepb.Value {
		return &firestorepb.Value{
			ValueType: &firestorepb.Value_ArrayValue{ArrayValue: &firestorepb.ArrayValue{Values: elements}},
		}
	},
}

func encode(table string, cell replica.Cell) (*firestorepb.Value, error) {
	if len(cell.Name) > maxIDBytes || strings.HasPrefix(cell.Name, "__") && strings.HasSuffix(cell.Name, "__") {
		return nil, replica.Refuse(table, cell.Column, replica.Refusal("Firestore does not allow a field of that name"))
	}
	return converter.Convert(table, cell)
}

func encodeScalar(t tideline.Type, text string) (*firestorepb.Value, error) {
	switch t {
	case tideline.TypeBool:
		b, err := strconv.ParseBool(text)
		return &firestorepb.Value{ValueType: &firestorepb.Value_BooleanValue{BooleanValue: b}}, err
	case tideline.TypeInt64, tideline.TypeEnum:
		n, err := strconv.ParseInt(text, 10, 64)
		return &firestorepb.Value{ValueType: &firestorepb.Value_IntegerValue{IntegerValue: n}}, err
	case tideline.TypeFloat32, tideline.TypeFloat64:
		f, err := strconv.ParseFloat(text, replica.FloatBits(t))
		return &firestorepb.Value{ValueType: &firestorepb.Value_DoubleValue{DoubleValue: f}}, err
	case tideline.TypeBytes, tideline.TypeProto:
		data, err := base64.StdEncoding.DecodeString(text)
		return &firestorepb.Value{ValueType: &firestorepb.Value_BytesValue{BytesValue: data}}, err
	case tideline.TypeTimestamp:
		at, err := time.Parse(time.RFC3339Nano, text)
		return &firestorepb.Value{
			ValueType: &firestorepb.Value_TimestampValue{
				TimestampValue: timestamppb.New(at.Truncate(time.Microsecond)),
			},
		}, err
	default:
		return stringValue(text), nil
	}
}

// decode encodes a field as a change would. It returns nil for an absent one.
func decode(t tideline.Type, value *firestorepb.Value) json.RawMessage {
	switch kind := value.GetValueType().(type) {
	case nil:
		return nil
	case *firestorepb.Value_NullValue:
		return replica.Null
	case *firestorepb.Value_BooleanValue:
		return replica.FromText(t, strconv.FormatBool(kind.BooleanValue))
	case *firestorepb.Value_IntegerValue:
		return replica.FromText(t, strconv.FormatInt(kind.IntegerValue, 10))
	case *firestorepb.Value_DoubleValue:
		return replica.FromText(t, replica.FloatText(kind.DoubleValue, replica.FloatBits(t)))
	case *firestorepb.Value_BytesValue:
		return replica.FromText(t, base64.StdEncoding.EncodeToString(kind.BytesValue))
	case *firestorepb.Value_TimestampValue:
		return replica.FromText(t, kind.TimestampValue.AsTime().Format(time.RFC3339Nano))
	case *firestorepb.Value_StringValue:
		return replica.FromText(t, kind.StringValue)
	case *firestorepb.Value_ArrayValue:
		elements := make([]json.RawMessage, len(kind.ArrayValue.GetValues()))
		for i, element := range kind.ArrayValue.GetValues() {
			elements[i] = decode(replica.Scalar(t), element)
		}
		return replica.Array(elements)
	default:
		// The sink writes no map, reference or point; no source value equals an object.
		return json.RawMessage("{}")
	}
}

// documentSize follows Firestore's documented "storage size calculations".
func documentSize(collection, id string, values fields) int {
	const nameOverhead, documentOverhead = 16, 32
	size := len(collection) + 1 + len(id) + 1 + nameOverhead + documentOverhead
	for name, value := range values {
		size += len(name) + 1 + valueSize(value)
	}
	return size
}

func valueSize(value *firestorepb.Value) int {
	switch kind := value.GetValueType().(type) {
	case *firestorepb.Value_NullValue, *firestorepb.Value_BooleanValue:
		return 1
	case *firestorepb.Value_StringValue:
		return len(kind.StringValue) + 1
	case *firestorepb.Value_BytesValue:
		return len(kind.BytesValue)
	case *firestorepb.Value_ArrayValue:
		size := 0
		for _, element := range kind.ArrayValue.GetValues() {
			size += valueSize(element)
		}
		return size
	default:
		return 8
	}
}
