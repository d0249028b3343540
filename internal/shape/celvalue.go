package shape

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"math"
	"strconv"
	"time"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
)

// celType is what an expression takes a column for. DATE, UUID and the types
// that Tideline does not know are their text. To the checker every number is an
// int, so that any two can meet; the values keep their kinds.
func celType(t tideline.Type) *cel.Type {
	if element, isArray := t.Element(); isArray {
		return cel.ListType(celType(element))
	}
	switch t {
	case tideline.TypeBool:
		return cel.BoolType
	case tideline.TypeInt64, tideline.TypeEnum, tideline.TypeFloat32,
		tideline.TypeFloat64, tideline.TypeNumeric, tideline.TypePGNumeric:
		return cel.IntType
	case tideline.TypeBytes, tideline.TypeProto:
		return cel.BytesType
	case tideline.TypeTimestamp:
		return cel.TimestampType
	case tideline.TypeJSON, tideline.TypePGJSONB, "": // a change has no type for a column that it lacks
		return cel.DynType
	default:
		return cel.StringType
	}
}

// hasFractions reports whether a value of the type can hold a number that is no int.
func hasFractions(t tideline.Type) bool {
	if element, isArray := t.Element(); isArray {
		t = element
	}
	switch t {
	case tideline.TypeFloat32, tideline.TypeFloat64, tideline.TypeNumeric,
		tideline.TypePGNumeric, tideline.TypeJSON, tideline.TypePGJSONB:
		return true
	default:
		return false
	}
}

func celValue(t tideline.Type, value []byte) ref.Val {
	if isNull(value) {
		return null
	}
	if element, isArray := t.Element(); isArray {
		var elements []ref.Val
		for _, text := range jsonscan.Members(value) {
			elements = append(elements, celValue(element, text))
		}
		return types.NewRefValList(types.DefaultTypeAdapter, elements)
	}
	converted, err := celScalar(t, unquote(value))
	if err != nil {
		return types.NewErr("a value is not of its column's type, %s", t)
	}
	return converted
}

func celScalar(t tideline.Type, text []byte) (ref.Val, error) {
	switch t {
	case tideline.TypeBool:
		return types.Bool(string(text) == "true"), nil
	case tideline.TypeInt64, tideline.TypeEnum:
		n, err := strconv.ParseInt(string(text), 10, 64)
		return types.Int(n), err
	case tideline.TypeNumeric, tideline.TypePGNumeric:
		if d, ok := parseDecimal(string(text)); ok {
			return d, nil
		}
		return celFloat(text) // PostgreSQL's can be NaN
	case tideline.TypeFloat32, tideline.TypeFloat64:
		return celFloat(text)
	case tideline.TypeBytes, tideline.TypeProto:
		b, err := base64.StdEncoding.AppendDecode(nil, text)
		return types.Bytes(b), err
	case tideline.TypeTimestamp:
		at, err := time.Parse(time.RFC3339Nano, string(text))
		return types.Timestamp{Time: at}, err
	case tideline.TypeJSON, tideline.TypePGJSONB:
		var document any
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		err := decoder.Decode(&document)
		return jsonAdapter{}.NativeToValue(document), err
	default:
		return types.String(text), nil
	}
}

func celFloat(text []byte) (ref.Val, error) {
	f, err := strconv.ParseFloat(string(text), 64)
	if math.IsNaN(f) { // so that no comparison with it matches, not even !=
		return null, nil
	}
	return types.Double(f), err
}

// A jsonAdapter converts the parts of a document as they are needed.
type jsonAdapter struct{}

// NativeToValue implements [types.Adapter].
func (a jsonAdapter) NativeToValue(part any) ref.Val {
	switch part := part.(type) {
	case json.Number:
		if d, ok := parseDecimal(part.String()); ok {
			return d
		}
		return types.NewErr("a number in a document has too many digits")
	case []any:
		return types.NewDynamicList(a, part)
	case map[string]any:
		return types.NewStringInterfaceMap(a, part)
	default:
		return types.DefaultTypeAdapter.NativeToValue(part)
	}
}
