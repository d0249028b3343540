package shape

import (
	"bytes"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
)

// A cursor walks a compact JSON object or array that is known to be valid.
// [tideline.Values.All] validates as it goes, and so costs more than all the
// rest of shaping.
type cursor struct {
	rest []byte
	// quoted is the member's name as JSON, and is empty in an array.
	quoted, value []byte
	// escaped is true if the name has an escape.
	object, escaped bool
}

func walk(text []byte) cursor {
	return cursor{rest: text, object: len(text) > 0 && text[0] == '{'}
}

func (c *cursor) next() bool {
	if len(c.rest) <= len("{}") {
		return false
	}
	text := c.rest[1:] // after the bracket or a comma
	if c.object {
		end := 1 // names are too short for a search to pay
		for end < len(text) && text[end] != '"' && text[end] != '\\' {
			end++
		}
		c.escaped = end < len(text) && text[end] == '\\'
		if c.escaped {
			end = stringEnd(text)
		} else {
			end++
		}
		if end >= len(text) {
			return false
		}
		c.quoted, text = text[:end], text[end+1:]
	}
	end := valueEnd(text)
	c.value, c.rest = text[:end], text[end:]
	return end > 0
}

func (c *cursor) name() []byte {
	if c.escaped || len(c.quoted) < len(`""`) {
		return unquote(c.quoted)
	}
	return c.quoted[1 : len(c.quoted)-1]
}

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

// stringEnd returns the length of the string that text begins with.
func stringEnd(text []byte) int {
	for at := 1; at < len(text); {
		quote := bytes.IndexByte(text[at:], '"')
		if quote < 0 {
			break
		}
		at += quote + 1
		escapes := 0
		for i := at - 2; i > 0 && text[i] == '\\'; i-- {
			escapes++
		}
		if escapes%2 == 0 {
			return at
		}
	}
	return len(text)
}

// valueEnd returns the length of the value that text begins with.
func valueEnd(text []byte) int {
	if len(text) > 0 && text[0] == '"' {
		return stringEnd(text)
	}
	depth := 0
	for at := 0; at < len(text); at++ {
		switch text[at] {
		case '"':
			at += stringEnd(text[at:]) - 1
		case '[', '{':
			depth++
		case ']', '}':
			depth--
			if depth < 0 {
				return at
			}
		case ',':
			if depth == 0 {
				return at
			}
		}
	}
	return len(text)
}

// overlay returns a whole row with some of its values replaced.
func overlay(row, changed tideline.Values) tideline.Values {
	replacements := make(map[string][]byte)
	for m := walk(changed); m.next(); {
		replacements[string(m.quoted)] = m.value
	}
	out := make([]byte, 0, len(row)+len(changed))
	for m := walk(row); m.next(); {
		value, replaced := replacements[string(m.quoted)]
		if !replaced {
			value = m.value
		}
		out = append(appendName(out, m.quoted), value...)
	}
	return closeObject(out)
}

// appendName begins a member, and the object too if b is empty.
func appendName(b, quoted []byte) []byte {
	separator := byte(',')
	if len(b) == 0 {
		separator = '{'
	}
	return append(append(append(b, separator), quoted...), ':')
}

func closeObject(b []byte) []byte {
	if len(b) == 0 {
		b = append(b, '{')
	}
	return append(b, '}')
}
