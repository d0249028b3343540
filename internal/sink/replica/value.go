package replica

import (
	"bytes"
	"encoding/json"
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Null is NULL, as a change encodes it.
var Null = json.RawMessage("null")

// IsNull reports whether a value is NULL.
func IsNull(value json.RawMessage) bool { return len(value) == 0 || string(value) == "null" }

// Scalar returns an array's element type, and any other type as it is.
func Scalar(t tideline.Type) tideline.Type {
	if element, isArray := t.Element(); isArray {
		return element
	}
	return t
}

// Known reports whether the replicas can store the type.
func Known(t tideline.Type) bool {
	switch Scalar(t) {
	case tideline.TypeBool, tideline.TypeFloat32, tideline.TypeFloat64, tideline.TypeInt64, tideline.TypeEnum,
		tideline.TypeNumeric, tideline.TypePGNumeric, tideline.TypeBytes, tideline.TypeProto, tideline.TypeJSON,
		tideline.TypePGJSONB, tideline.TypeString, tideline.TypeDate, tideline.TypeTimestamp, tideline.TypeUUID:
		return true
	default:
		return false
	}
}

// CheckType refuses a column whose type is not [Known].
func CheckType(table string, column tideline.Column) error {
	if Known(column.Type) {
		return nil
	}
	return sink.BadChange(nil, "column %q of table %q has type %q, which this sink does not know; "+
		"exclude the column or upgrade Tideline", column.Name, table, column.Type)
}

// A Refusal is a reason why a target cannot hold a value. It has no row data.
type Refusal string

func (r Refusal) Error() string { return string(r) }

// Refuse reports the failure to convert a cell as a bad change.
func Refuse(table string, column tideline.Column, err error) error {
	if reason, ok := errors.AsType[Refusal](err); ok {
		return sink.BadChange(nil, "the target cannot hold a value of column %q of table %q: %s",
			column.Name, table, reason)
	}
	return sink.BadChange(err, "a value of column %q of table %q is not a valid %s", column.Name, table, column.Type)
}

var plainUUID = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// CheckUUID refuses a string that a UUID column would refuse or spell otherwise.
// Two spellings of one UUID are two values in the source, and can be two keys.
func CheckUUID(text string) error {
	if !plainUUID.MatchString(text) {
		return Refusal(
			"it is not a UUID in lower case with hyphens; to keep any other spelling, give the column a text type")
	}
	return nil
}

// Text returns a scalar that is not NULL without its JSON quoting.
func Text(value json.RawMessage) (string, error) {
	switch jsontext.Value(value).Kind() {
	case '"':
		if end := len(value) - 1; end > 0 && value[end] == '"' &&
			bytes.IndexByte(value, '\\') < 0 && utf8.Valid(value) {
			return string(value[1:end]), nil
		}
		text, err := jsontext.AppendUnquote(make([]byte, 0, len(value)), value)
		return string(text), err
	case '0', 't', 'f':
		return string(value), nil
	default:
		return "", errors.New("not a scalar")
	}
}

// FromText reverses [Text], in the spelling that changes use.
func FromText(t tideline.Type, text string) json.RawMessage {
	text = Canonical(t, text)
	switch t {
	case tideline.TypeBool:
		if text == "true" || text == "false" {
			return json.RawMessage(text)
		}
	case tideline.TypeFloat32, tideline.TypeFloat64:
		if value := jsontext.Value(text); value.Kind() == '0' && value.IsValid() {
			return json.RawMessage(text)
		}
	}
	// The only error is for invalid UTF-8, which is written as U+FFFD.
	quoted, _ := jsontext.AppendQuote(nil, text)
	return quoted
}

// FloatBits returns the width of a floating-point type.
func FloatBits(t tideline.Type) int {
	if t == tideline.TypeFloat32 {
		return 32
	}
	return 64
}

// FloatText spells a float as [Text] does.
func FloatText(f float64, bits int) string {
	switch {
	case math.IsNaN(f):
		return "NaN"
	case math.IsInf(f, 1):
		return "Infinity"
	case math.IsInf(f, -1):
		return "-Infinity"
	case f != 0 && (math.Abs(f) < 1e-6 || math.Abs(f) >= 1e21):
		return strconv.FormatFloat(f, 'e', -1, bits)
	default:
		return strconv.FormatFloat(f, 'f', -1, bits)
	}
}

// Canonical gives equal values one spelling, and leaves malformed ones alone.
func Canonical(t tideline.Type, text string) string {
	switch t {
	case tideline.TypeFloat32, tideline.TypeFloat64:
		if f, err := strconv.ParseFloat(text, FloatBits(t)); err == nil {
			return FloatText(f, FloatBits(t))
		}
	case tideline.TypeNumeric, tideline.TypePGNumeric:
		if strings.Contains(text, ".") && !strings.ContainsAny(text, "eE") {
			return strings.TrimSuffix(strings.TrimRight(text, "0"), ".")
		}
	case tideline.TypeTimestamp:
		if at, err := time.Parse(time.RFC3339Nano, text); err == nil {
			return at.UTC().Format(time.RFC3339Nano)
		}
	}
	return text
}

// Elements splits an array that is not NULL.
func Elements(value json.RawMessage) ([]json.RawMessage, error) {
	var elements []json.RawMessage
	err := json.Unmarshal(value, &elements)
	return elements, err
}

// Array reverses [Elements].
func Array(elements []json.RawMessage) json.RawMessage {
	array := json.RawMessage{'['}
	for i, element := range elements {
		if i > 0 {
			array = append(array, ',')
		}
		array = append(array, element...)
	}
	return append(array, ']')
}

// A Converter turns values into a target's representation V.
type Converter[V any] struct {
	Null   func() V
	Scalar func(t tideline.Type, text string) (V, error)
	Array  func(elements []V) V
}

// Convert converts a cell of the table, or says why it is a bad change.
func (c Converter[V]) Convert(table string, cell Cell) (converted V, err error) {
	if err := CheckType(table, cell.Column); err != nil {
		return converted, err
	}
	converted, err = c.convert(cell.Type, cell.Value)
	if err != nil {
		return converted, Refuse(table, cell.Column, err)
	}
	return converted, nil
}

func (c Converter[V]) convert(t tideline.Type, value json.RawMessage) (none V, err error) {
	if IsNull(value) {
		return c.Null(), nil
	}
	elementType, isArray := t.Element()
	if !isArray {
		text, err := Text(value)
		if err != nil {
			return none, err
		}
		return c.Scalar(t, text)
	}
	elements, err := Elements(value)
	if err != nil {
		return none, err
	}
	converted := make([]V, len(elements))
	for i, element := range elements {
		converted[i], err = c.convert(elementType, element)
		if err != nil {
			return none, err
		}
	}
	return c.Array(converted), nil
}

// ValuesOf builds a row's non-key values. A column that get lacks is NULL.
func ValuesOf(table schema.Table, get func(tideline.Column) json.RawMessage) tideline.Values {
	var object bytes.Buffer
	object.WriteByte('{')
	for _, column := range table.Columns {
		if table.IsKey(column.Name) {
			continue
		}
		if object.Len() > 1 {
			object.WriteByte(',')
		}
		value := get(column)
		if value == nil {
			value = Null
		}
		object.Write(FromText(tideline.TypeString, column.Name))
		object.WriteByte(':')
		object.Write(value)
	}
	object.WriteByte('}')
	return object.Bytes()
}

// Rewrite returns values with each column's name and value as change gives them.
func Rewrite(
	values tideline.Values, change func(name string, value json.RawMessage) (string, json.RawMessage),
) tideline.Values {
	if values == nil {
		return nil
	}
	object := append(make(tideline.Values, 0, len(values)+len(values)/8), '{')
	for name, value := range values.All() {
		if len(object) > 1 {
			object = append(object, ',')
		}
		name, value = change(name, value)
		object, _ = jsontext.AppendQuote(object, name) // as in FromText
		object = append(append(object, ':'), value...)
	}
	return append(object, '}')
}
