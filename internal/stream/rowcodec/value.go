package rowcodec

import (
	"bytes"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
)

// A form is the way that values of a type are spelled.
type form uint8

const (
	formUnknown form = iota
	formBool
	formText
	formDate
	formJSON
	formInteger
	formDecimal
	formFloat32
	formFloat64
	formTimestamp
)

var forms = map[tideline.Type]form{
	tideline.TypeBool:      formBool,
	tideline.TypeString:    formText,
	tideline.TypeBytes:     formText,
	tideline.TypeProto:     formText,
	tideline.TypeUUID:      formText,
	tideline.TypeDate:      formDate,
	tideline.TypeJSON:      formJSON,
	tideline.TypePGJSONB:   formJSON,
	tideline.TypeInt64:     formInteger,
	tideline.TypeEnum:      formDecimal,
	tideline.TypeNumeric:   formDecimal,
	tideline.TypePGNumeric: formDecimal,
	tideline.TypeFloat32:   formFloat32,
	tideline.TypeFloat64:   formFloat64,
	tideline.TypeTimestamp: formTimestamp,
}

func formOf(t tideline.Type) (f form, isArray bool) {
	if element, ok := t.Element(); ok {
		return forms[element], true
	}
	return forms[t], false
}

// appendScalar appends the one spelling of a value that is valid JSON. It
// returns false if the value does not fit the form.
func appendScalar(b []byte, f form, value jsontext.Value) ([]byte, bool) {
	kind := value.Kind()
	switch {
	case kind == 'n':
		return append(b, value...), true
	case f == formBool:
		// Spanner may spell any part of a key as a string.
		word := bytes.Trim(value, `"`)
		return append(b, word...), string(word) == "true" || string(word) == "false"
	case f == formInteger:
		digits := value
		if kind == '"' {
			digits = value[1 : len(value)-1]
		}
		_, err := strconv.ParseInt(string(digits), 10, 64)
		return append(append(append(b, '"'), digits...), '"'), err == nil
	case f == formFloat32:
		return appendFloatText(b, value, 32)
	case f == formFloat64:
		return appendFloatText(b, value, 64)
	case f == formTimestamp:
		return appendTimestamp(b, value)
	case kind == '"':
		return appendText(b, value), true
	case f == formJSON, f == formDecimal && kind == '0':
		return appendQuoted(b, value), true
	case f == formUnknown:
		compact := value.Clone()
		err := compact.Compact()
		return append(b, compact...), err == nil
	default:
		return b, false
	}
}

func appendText(b []byte, quoted jsontext.Value) []byte {
	// Of JSON's escapes, only these two have another spelling.
	if bytes.IndexByte(quoted, '\\') < 0 ||
		!bytes.Contains(quoted, []byte(`\u`)) && !bytes.Contains(quoted, []byte(`\/`)) {
		return append(b, quoted...)
	}
	text, _ := jsontext.AppendUnquote(nil, quoted) // the decoder has validated it
	return appendQuoted(b, text)
}

func appendQuoted[Text ~[]byte | ~string](b []byte, text Text) []byte {
	b, _ = jsontext.AppendQuote(b, text) // its only error is for UTF-8 that it mends
	return b
}

func appendFloatText(b []byte, value jsontext.Value, bits int) ([]byte, bool) {
	f, err := strconv.ParseFloat(string(bytes.Trim(value, `"`)), bits)
	return appendFloat(b, f, bits), err == nil
}

// appendFloat writes the fewest digits that read back as the same number.
func appendFloat(b []byte, f float64, bits int) []byte {
	switch size := math.Abs(f); {
	case math.IsNaN(f):
		return append(b, `"NaN"`...)
	case math.IsInf(f, 1):
		return append(b, `"Infinity"`...)
	case math.IsInf(f, -1):
		return append(b, `"-Infinity"`...)
	case size != 0 && (size < 1e-6 || size >= 1e21):
		return strconv.AppendFloat(b, f, 'e', -1, bits)
	default:
		return strconv.AppendFloat(b, f, 'f', -1, bits)
	}
}

func appendTimestamp(b []byte, value jsontext.Value) ([]byte, bool) {
	text := string(bytes.Trim(value, `"`))
	// Google's emulator does not pad years before 1000.
	if digits := strings.IndexByte(text, '-'); digits > 0 && digits < 4 {
		text = "000"[digits-1:] + text
	}
	t, err := time.Parse(time.RFC3339Nano, text)
	return append(t.UTC().AppendFormat(append(b, '"'), time.RFC3339Nano), '"'), err == nil
}

// appendArray is appendScalar for an array.
func appendArray(b []byte, f form, value jsontext.Value) ([]byte, bool) {
	if value.Kind() != '[' {
		return append(b, value...), value.Kind() == 'n'
	}
	b = append(b, '[')
	start := len(b)
	for _, element := range jsonscan.Members(value) {
		// Google's emulator writes a NULL element as "NULL". That can be
		// undone wherever the text is no value of the type.
		if f != formText && f != formUnknown && string(element) == `"NULL"` {
			element = jsontext.Value("null")
		}
		if len(b) > start {
			b = append(b, ',')
		}
		var ok bool
		b, ok = appendScalar(b, f, element)
		if !ok {
			return b, false
		}
	}
	return append(b, ']'), true
}
