package tideline

import (
	"encoding/json"
	"errors"
	"iter"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline/internal/jsonscan"
)

// A Type is a Spanner type, such as INT64 or ARRAY<STRING>. A type that
// Tideline does not know keeps Spanner's name for it.
type Type string

// The types, by how a value is written in JSON. NULL is null in all of them.
const (
	TypeBool Type = "BOOL" // true or false

	// A number, or the string "NaN", "Infinity" or "-Infinity".
	TypeFloat32 Type = "FLOAT32"
	TypeFloat64 Type = "FLOAT64"

	// A string of decimal digits, so that no reader rounds it.
	TypeInt64     Type = "INT64"
	TypeEnum      Type = "ENUM"
	TypeNumeric   Type = "NUMERIC"
	TypePGNumeric Type = "PG_NUMERIC" // also "NaN"

	// A base64 string.
	TypeBytes Type = "BYTES"
	TypeProto Type = "PROTO"

	// A string that holds JSON, so that JSON null ("null") is not NULL (null).
	TypeJSON    Type = "JSON"
	TypePGJSONB Type = "PG_JSONB"

	// A string.
	TypeString    Type = "STRING"
	TypeDate      Type = "DATE"      // 2026-12-01
	TypeTimestamp Type = "TIMESTAMP" // RFC 3339 in UTC, without trailing zeros
	TypeUUID      Type = "UUID"
)

// Element returns the element type of an array type.
func (t Type) Element() (element Type, isArray bool) {
	inner, ok := strings.CutPrefix(string(t), "ARRAY<")
	if !ok {
		return "", false
	}
	return Type(strings.TrimSuffix(inner, ">")), true
}

// A Column is a column's name and type.
type Column struct {
	Name string
	Type Type
}

// A KeyPart is one column of a primary key.
type KeyPart struct {
	Column
	// Value has one spelling for each value, so equal keys have equal bytes.
	Value json.RawMessage
}

// A Key is a row's primary key, with its parts in the table's column order.
type Key []KeyPart

// String returns the key as a JSON object. Within a table, it identifies the row.
func (k Key) String() string { return string(k.appendJSON(nil)) }

func (k Key) appendJSON(b []byte) []byte {
	b = append(b, '{')
	for i, part := range k {
		if i > 0 {
			b = append(b, ',')
		}
		b = append(appendString(b, part.Name), ':')
		b = appendOrNull(b, part.Value)
	}
	return append(b, '}')
}

// Values is a compact JSON object from column names to values, or nil for none.
// A column that is absent was not reported; one that is null is NULL.
type Values []byte

// All yields each column with its value.
func (v Values) All() iter.Seq2[string, json.RawMessage] {
	return func(yield func(string, json.RawMessage) bool) {
		var s jsonscan.Scanner
		s.Reset(v)
		for more := len(v) > 0 && s.Open('{', '}'); more; more = s.Next('}') {
			name, value := s.Name(), s.Value()
			if value == nil || !yield(string(name), json.RawMessage(slices.Clip(value))) {
				return
			}
		}
	}
}

// Get returns a column's value, and whether the column is present.
func (v Values) Get(column string) (json.RawMessage, bool) {
	for name, value := range v.All() {
		if name == column {
			return value, true
		}
	}
	return nil, false
}

// MarshalJSON implements [json.Marshaler].
func (v Values) MarshalJSON() ([]byte, error) { return appendOrNull(nil, v), nil }

// UnmarshalJSON implements [json.Unmarshaler].
func (v *Values) UnmarshalJSON(data []byte) error {
	value := jsontext.Value(data).Clone()
	if err := value.Compact(); err != nil {
		return err
	}
	switch value.Kind() {
	case 'n':
		*v = nil
	case '{':
		*v = Values(value)
	default:
		return errors.New("column values must be a JSON object or null")
	}
	return nil
}

func appendOrNull(b, value []byte) []byte {
	if len(value) == 0 {
		return append(b, "null"...)
	}
	return append(b, value...)
}

// plain marks the bytes that stand for themselves in a JSON string.
var plain = func() (marks [256]bool) {
	for c := ' '; c <= '~'; c++ {
		marks[c] = c != '"' && c != '\\'
	}
	return marks
}()

func appendString(b []byte, s string) []byte {
	// A change has some twenty strings, nearly all short and plain.
	for i := range len(s) {
		if !plain[s[i]] {
			// The only error is for invalid UTF-8, which is written as U+FFFD.
			b, _ = jsontext.AppendQuote(b, s)
			return b
		}
	}
	return append(append(append(b, '"'), s...), '"')
}
