// Package jsonscan walks JSON text in place, without building values.
package jsonscan

import (
	"bytes"
	"encoding/binary"
	"iter"
	"math/bits"
	"sync"

	"github.com/go-json-experiment/json/jsontext"
)

// A Scanner walks and validates JSON text in place. Nearly all that Spanner sends
// is punctuation and plain ASCII strings, on which the library's decoder spends
// half of a reader's time; so only other values are left to that.
//
// After a fault it reads nothing more, and [Scanner.Done] reports false. It has
// no error to give, since that would quote row data.
type Scanner struct {
	rest   []byte
	failed bool
	// trusted spares the library's check of strings and numbers.
	trusted bool
}

// Members yields the names and values of an object that is known to be valid, or
// nil and each element of such an array. Whatever the text is, it ends.
func Members(text []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(name, value []byte) bool) {
		s := Scanner{rest: text, trusted: true}
		opening, closing := byte('{'), byte('}')
		if s.peek() == '[' {
			opening, closing = '[', ']'
		}
		for more := len(text) > 0 && s.Open(opening, closing); more; more = s.Next(closing) {
			var name []byte
			if opening == '{' {
				name = s.Name()
			}
			var value []byte
			if s.peek() == '"' {
				value = s.take(stringSize(s.rest))
			} else {
				value = s.Value()
			}
			if len(value) == 0 || !yield(name, value) {
				return
			}
		}
	}
}

// Span returns where in a text a value lies that was read from it.
func Span(text, value []byte) (from, to int) {
	from = cap(text) - cap(value)
	return from, from + len(value)
}

// Reset starts on a text.
func (s *Scanner) Reset(text []byte) { s.rest, s.failed = text, false }

// Done reports whether the whole text was read, and was valid.
func (s *Scanner) Done() bool { return s.peek() == 0 && len(s.rest) == 0 && !s.failed }

// Fail marks the text as not of the shape that the caller expects.
func (s *Scanner) Fail() { s.rest, s.failed = nil, true }

// peek skips white space, and returns the next byte or zero.
func (s *Scanner) peek() byte {
	for len(s.rest) > 0 {
		if c := s.rest[0]; c > ' ' || c != ' ' && c != '\n' && c != '\t' && c != '\r' {
			return c
		}
		s.rest = s.rest[1:]
	}
	return 0
}

func (s *Scanner) skip(c byte) bool {
	if s.peek() != c {
		return false
	}
	s.rest = s.rest[1:]
	return true
}

// Open enters an object or array, given its brackets, and reports whether it has
// a first member. It takes null for an empty one. With [Scanner.Next] it makes a loop:
//
//	for more := s.Open('[', ']'); more; more = s.Next(']') { s.Value() }
func (s *Scanner) Open(opening, closing byte) bool {
	if s.skip(opening) {
		return !s.skip(closing)
	}
	if string(s.Value()) != "null" {
		s.Fail()
	}
	return false
}

// Next reports whether another member follows, and otherwise leaves the object or array.
func (s *Scanner) Next(closing byte) bool {
	if s.skip(',') {
		return true
	}
	if !s.skip(closing) {
		s.Fail()
	}
	return false
}

// Name returns the name of an object's member, unquoted. Its value is next.
func (s *Scanner) Name() []byte {
	if rest := s.rest; len(rest) > 0 && rest[0] == '"' { // most names are plain, and have no space around them
		if end := 1 + PlainPrefix(rest[1:]); end+1 < len(rest) && string(rest[end:end+2]) == `":` {
			s.rest = rest[end+2:]
			return rest[1:end]
		}
	}
	name := s.Text()
	if name == nil || !s.skip(':') {
		s.Fail()
	}
	return name
}

// Text returns a string's content, or nil for null.
func (s *Scanner) Text() []byte {
	if s.peek() == '"' {
		if size := plainString(s.rest); size > 0 {
			return s.take(size)[1 : size-1]
		}
	}
	value := s.Value()
	if string(value) == "null" {
		return nil
	}
	text, err := jsontext.AppendUnquote(nil, value)
	if err != nil {
		s.Fail()
	}
	return text
}

// Value returns the next value whole, or nil after a fault.
func (s *Scanner) Value() jsontext.Value {
	const depth = 4 // of a record's deepest usual value, an array's type
	return s.value(depth)
}

func (s *Scanner) value(depth int) jsontext.Value {
	first := s.peek()
	whole := s.rest
	switch {
	case first == '"':
		if size := plainString(s.rest); size > 0 {
			return s.take(size)
		}
	case first == '{' && depth > 0:
		for more := s.Open('{', '}'); more; more = s.Next('}') {
			s.Name()
			s.value(depth - 1)
		}
		return s.since(whole)
	case first == '[' && depth > 0:
		for more := s.Open('[', ']'); more; more = s.Next(']') {
			s.value(depth - 1)
		}
		return s.since(whole)
	default:
		if size := plainWord(s.rest); size > 0 {
			return s.take(size)
		}
	}
	var size int
	switch {
	case !s.trusted, first == '{', first == '[':
		size = checkedSize(s.rest)
	case first == '"':
		size = stringSize(s.rest)
	default:
		size = bytes.IndexAny(s.rest, ",]} \t\r\n")
	}
	if size <= 0 {
		s.Fail()
		return nil
	}
	return s.take(size)
}

type checker struct {
	input   bytes.Buffer
	decoder jsontext.Decoder
}

var (
	checkers = sync.Pool{New: func() any { return new(checker) }}
	// Looking for duplicate names would cost a map for each object.
	lenient = []jsontext.Options{jsontext.AllowDuplicateNames(true)}
)

// checkedSize returns the size of the value that text begins with, or zero if that is not valid.
func checkedSize(text []byte) int {
	c := checkers.Get().(*checker)
	defer checkers.Put(c)
	c.input = *bytes.NewBuffer(text) // the decoder reads a Buffer in place
	c.decoder.Reset(&c.input, lenient...)
	value, _ := c.decoder.ReadValue() // which is empty with an error
	return len(value)
}

// stringSize returns the size of the string that text begins with, or zero if that has no end.
func stringSize(text []byte) int {
	for size := 1; ; {
		quote := bytes.IndexByte(text[size:], '"')
		if quote < 0 {
			return 0
		}
		size += quote + 1
		escapes := 0
		for text[size-2-escapes] == '\\' { // the opening quote ends this
			escapes++
		}
		if escapes%2 == 0 {
			return size
		}
	}
}

// SkipKnown skips text that is known to be valid, if that is next: an object, an
// array, or a member's name with its colon.
func (s *Scanner) SkipKnown(known []byte) bool {
	s.peek()
	if len(known) == 0 || !bytes.HasPrefix(s.rest, known) {
		return false
	}
	s.take(len(known))
	return true
}

func (s *Scanner) take(size int) (taken []byte) {
	taken, s.rest = s.rest[:size], s.rest[size:]
	return taken
}

func (s *Scanner) since(whole []byte) []byte {
	if s.failed {
		return nil
	}
	return whole[:len(whole)-len(s.rest)]
}

// plainString returns the size of the string that text begins with, if it has
// nothing but unescaped ASCII, and otherwise zero.
func plainString(text []byte) int {
	if end := 1 + PlainPrefix(text[1:]); end < len(text) && text[end] == '"' {
		return end + 1
	}
	return 0
}

// PlainPrefix counts the leading bytes that are ASCII and need no escape.
func PlainPrefix(text []byte) (size int) {
	const ones, highs = 0x0101010101010101, 0x8080808080808080
	for ; size+8 <= len(text); size += 8 {
		// Subtracting from all eight bytes at once sets the high bit of the first that
		// is too small. Its borrow can only spoil those after it.
		w := binary.LittleEndian.Uint64(text[size:])
		if odd := (w | (w - ones*' ') | (w ^ ones*'"' - ones) | (w ^ ones*'\\' - ones)) & highs; odd != 0 {
			return size + bits.TrailingZeros64(odd)/8
		}
	}
	for size < len(text) && text[size] >= ' ' && text[size] < 0x80 && text[size] != '"' && text[size] != '\\' {
		size++
	}
	return size
}

// plainWord returns the size of the literal or the natural number that text
// begins with, or zero.
func plainWord(text []byte) (size int) {
	for _, word := range [...]string{"null", "true", "false"} {
		if len(text) >= len(word) && string(text[:len(word)]) == word {
			return len(word)
		}
	}
	for size < len(text) && '0' <= text[size] && text[size] <= '9' {
		size++
	}
	if size == 0 || text[0] == '0' || size == len(text) || text[size] != ',' && text[size] != '}' {
		return 0
	}
	return size
}
