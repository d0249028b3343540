package shape

import (
	"bytes"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
)

// unquote returns a string's content, and any other value as it is.
func unquote(value []byte) []byte {
	switch {
	case len(value) < len(`""`) || value[0] != '"':
		return value
	case bytes.IndexByte(value, '\\') < 0:
		return value[1 : len(value)-1]
	default:
		text, _ := jsontext.AppendUnquote(nil, value) // it is valid
		return text
	}
}

func isNull(value []byte) bool { return string(value) == "null" }

// overlay returns a whole row with some of its values replaced.
func overlay(row, changed tideline.Values) tideline.Values {
	if len(row) == 0 {
		return tideline.Values("{}")
	}
	replacements := make(map[string][]byte)
	for name, value := range jsonscan.Members(changed) {
		replacements[string(name)] = value
	}
	out := make([]byte, 0, len(row)+len(changed))
	copied := 0
	for name, value := range jsonscan.Members(row) {
		if replacement, ok := replacements[string(name)]; ok {
			from, to := jsonscan.Span(row, value)
			out = append(append(out, row[copied:from]...), replacement...)
			copied = to
		}
	}
	return append(out, row[copied:]...)
}
