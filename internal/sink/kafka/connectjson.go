package kafka

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"unicode/utf16"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
)

// This file spells schemas and values as Kafka Connect's JSON converter does.
// A key's bytes choose its partition, so for keys every byte counts.

// A connectSchema has its members in the converter's order.
type connectSchema struct {
	Type       string            `json:"type"`
	Fields     []connectSchema   `json:"fields,omitzero"`
	Items      *connectSchema    `json:"items,omitempty"`
	Optional   bool              `json:"optional"`
	Name       string            `json:"name,omitempty"`
	Version    int               `json:"version,omitzero"`
	Parameters map[string]string `json:"parameters,omitempty"`
	Default    string            `json:"default,omitempty"`
	Field      string            `json:"field,omitempty"`
}

// connectTypes lists what is not a string. Debezium itself has no PROTO or ENUM.
var connectTypes = map[tideline.Type]string{
	tideline.TypeBool: "boolean", tideline.TypeInt64: "int64", tideline.TypeEnum: "int64",
	tideline.TypeFloat32: "float",
	tideline.TypeFloat64: "double",
	tideline.TypeBytes:   "bytes",
	tideline.TypeProto:   "bytes",
}

func schemaOf(field string, t tideline.Type, optional bool) connectSchema {
	s := connectSchema{Type: cmp.Or(connectTypes[t], "string"), Optional: optional, Field: field}
	if element, ok := t.Element(); ok {
		s.Type, s.Items = "array", new(schemaOf("", element, true))
	}
	if t == tideline.TypeUUID {
		s.Name, s.Version = "io.debezium.data.Uuid", 1
	}
	return s
}

// appendValue respells a change's value. exact also gives strings Jackson's escapes.
func (s *connectSchema) appendValue(b []byte, value jsontext.Value, exact bool) []byte {
	switch kind := value.Kind(); {
	case len(value) == 0 || kind == 'n':
		return append(b, "null"...)
	case s.Type == "int64" && kind == '"':
		return append(b, value[1:len(value)-1]...)
	case s.Type == "double" && kind == '0':
		return appendJavaFloat(b, value, 64)
	case s.Type == "float" && kind == '0':
		return appendJavaFloat(b, value, 32)
	case s.Type == "array" && kind == '[':
		return s.Items.appendArray(b, value, exact)
	case s.Type == "string" && kind != '"': // of a type that Tideline does not know
		return appendJacksonString(b, value)
	case exact && kind == '"':
		text, _ := jsontext.AppendUnquote(nil, value) // a change holds valid JSON
		return appendJacksonString(b, text)
	default:
		return append(b, value...)
	}
}

func (s *connectSchema) appendArray(b []byte, array jsontext.Value, exact bool) []byte {
	elements := jsontext.NewDecoder(bytes.NewBuffer(array))
	_, _ = elements.ReadToken() // the bracket
	b = append(b, '[')
	for first := true; ; first = false {
		element, err := elements.ReadValue()
		if err != nil { // at the closing bracket
			return append(b, ']')
		}
		if !first {
			b = append(b, ',')
		}
		b = s.appendValue(b, element, exact)
	}
}

// appendJavaFloat writes a number as Java's Double.toString does: 1.0, 1.0E7, 1.0E-4.
func appendJavaFloat(b, number []byte, bits int) []byte {
	f, _ := strconv.ParseFloat(string(number), bits) // a change's numbers are in range
	format := byte('E')
	if size := math.Abs(f); size == 0 || size >= 1e-3 && size < 1e7 {
		format = 'f'
	}
	var buffer [32]byte
	digits, exponent, scientific := bytes.Cut(strconv.AppendFloat(buffer[:0], f, format, -1, bits), []byte("E"))
	b = append(b, digits...)
	if !bytes.Contains(digits, []byte(".")) {
		b = append(b, ".0"...)
	}
	if scientific {
		power, _ := strconv.Atoi(string(exponent))
		b = strconv.AppendInt(append(b, 'E'), int64(power), 10)
	}
	return b
}

var shortEscapes = map[rune]string{'"': `\"`, '\\': `\\`, '\b': `\b`, '\t': `\t`, '\n': `\n`, '\f': `\f`, '\r': `\r`}

// appendJacksonString differs from Go's encoders in its upper-case hex, and in
// escaping what is beyond the Basic Multilingual Plane.
func appendJacksonString[Text ~[]byte | ~string](b []byte, text Text) []byte {
	b = append(b, '"')
	for _, r := range string(text) {
		switch {
		case r > 0xFFFF:
			high, low := utf16.EncodeRune(r)
			b = fmt.Appendf(b, `\u%04X\u%04X`, high, low)
		case r >= ' ' && r != '"' && r != '\\':
			b = append(b, string(r)...)
		case shortEscapes[r] != "":
			b = append(b, shortEscapes[r]...)
		default:
			b = fmt.Appendf(b, `\u%04X`, r)
		}
	}
	return append(b, '"')
}

// hashMapOrder sorts names, given in the table's order, as a java.util.HashMap
// of so many entries iterates over them. Debezium keeps a table's columns in
// one, and takes the fields of its keys from there.
func hashMapOrder(names []string, entries int) []string {
	capacity := uint32(16)
	for 4*uint32(entries) > 3*capacity {
		capacity *= 2
	}
	bucket := func(name string) (hash uint32) {
		for _, unit := range utf16.Encode([]rune(name)) {
			hash = 31*hash + uint32(unit)
		}
		return (hash ^ hash>>16) % capacity
	}
	return slices.SortedStableFunc(slices.Values(names), func(a, b string) int {
		return cmp.Compare(bucket(a), bucket(b))
	})
}
