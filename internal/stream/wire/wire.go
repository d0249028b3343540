package wire

import (
	"errors"
	"strconv"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// The generated code allocates three objects for each of a record's forty or
// so values. Walking the bytes allocates none, and is what makes reading fast.

// A value is an encoded google.protobuf.Value. A nil value is absent.
type value []byte

// Field numbers of Value, and of ListValue's one field.
const (
	kindNull   = 1
	kindString = 3
	kindBool   = 4
	kindList   = 6
	fieldItems = 1
)

var (
	errWire  = errors.New("its protobuf encoding is damaged")
	errShape = errors.New("a field is not of the type that the query declared")
)

type wireField struct {
	number protowire.Number
	kind   protowire.Type
	bytes  []byte
	varint uint64
}

func nextField(b []byte) (f wireField, rest []byte, err error) {
	if len(b) >= 2 && b[0]|b[1] < 0x80 && b[0] >= 1<<3 { // most tags, lengths and numbers take one byte
		f.number, f.kind = protowire.Number(b[0]>>3), protowire.Type(b[0]&7)
		if end := 2 + int(b[1]); f.kind == protowire.BytesType && end <= len(b) {
			f.bytes = b[2:end]
			return f, b[end:], nil
		} else if f.kind == protowire.VarintType {
			f.varint = uint64(b[1])
			return f, b[2:], nil
		}
	}
	var n int
	f.number, f.kind, n = protowire.ConsumeTag(b)
	if n < 0 {
		return f, nil, errWire
	}
	b = b[n:]
	switch f.kind {
	case protowire.BytesType:
		f.bytes, n = protowire.ConsumeBytes(b)
	case protowire.VarintType:
		f.varint, n = protowire.ConsumeVarint(b)
	default:
		n = protowire.ConsumeFieldValue(f.number, f.kind, b)
	}
	if n < 0 {
		return f, nil, errWire
	}
	return f, b[n:], nil
}

// cut splits off a leading length-delimited field with the given number.
func cut(b []byte, number byte) (content, rest []byte, ok bool) {
	if len(b) < 2 || b[0] != number<<3|byte(protowire.BytesType) {
		return nil, nil, false
	}
	if end := 2 + int(b[1]); b[1] < 0x80 && end <= len(b) { // most lengths take one byte
		return b[2:end], b[end:], true
	}
	content, n := protowire.ConsumeBytes(b[1:])
	if n < 0 {
		return nil, nil, false
	}
	return content, b[1+n:], true
}

// A walker reads values, and keeps the first error so that its callers can
// check once per record. NULL and absent values read as zero.
type walker struct{ err error }

func (w *walker) fail(err error) {
	if w.err == nil {
		w.err = err
	}
}

func (v value) isNull() bool { return v == nil || len(v) == 2 && v[0] == kindNull<<3 }

func (w *walker) content(v value, kind byte) []byte {
	content, rest, ok := cut(v, kind)
	if (!ok || len(rest) > 0) && !v.isNull() {
		w.fail(errShape)
	}
	return content
}

func (w *walker) bytes(v value) []byte { return w.content(v, kindString) }

func (w *walker) string(v value) string { return string(w.bytes(v)) }

func (w *walker) repeated(v value, last string) string { return repeated(w.bytes(v), last) }

// repeated returns text as a string, but allocates nothing if it is the same as last time.
func repeated(text []byte, last string) string {
	if string(text) != last {
		return string(text)
	}
	return last
}

func (w *walker) bool(v value) bool {
	if len(v) == 2 && v[0] == kindBool<<3 {
		return v[1] != 0
	}
	if !v.isNull() {
		w.fail(errShape)
	}
	return false
}

func (w *walker) int(v value) int {
	if v.isNull() {
		return 0
	}
	n, err := strconv.Atoi(string(w.bytes(v)))
	if err != nil {
		w.fail(errShape)
	}
	return n
}

func (w *walker) time(v value) time.Time {
	var t time.Time
	if err := t.UnmarshalText(w.bytes(v)); err != nil {
		w.fail(errors.New("a timestamp is not in RFC 3339 form"))
	}
	return t.UTC()
}

// items yields the items of a list, until the walker has an error.
func (w *walker) items(list value) func(yield func(value) bool) {
	return func(yield func(value) bool) {
		for rest := w.content(list, kindList); len(rest) > 0 && w.err == nil; {
			var item value
			var ok bool
			item, rest, ok = cut(rest, fieldItems)
			if !ok {
				w.fail(errWire)
			} else if !yield(item) {
				return
			}
		}
	}
}

// unpack stores each field of a struct in the slot that its position maps to.
// Fields that map to no slot are ones this version does not know.
func (w *walker) unpack(v value, slotOf []int, slots []value) {
	rest := w.content(v, kindList)
	for _, slot := range slotOf {
		var field value
		var ok bool
		field, rest, ok = cut(rest, fieldItems)
		if !ok {
			w.fail(errShape)
			return
		}
		if slot >= 0 {
			slots[slot] = field
		}
	}
	if len(rest) > 0 {
		w.fail(errShape)
	}
}

// fields yields the fields of any message, until the walker has an error.
func (w *walker) fields(message []byte) func(yield func(wireField) bool) {
	return func(yield func(wireField) bool) {
		for len(message) > 0 && w.err == nil {
			var f wireField
			var err error
			f, message, err = nextField(message)
			if err != nil {
				w.fail(err)
			} else if !yield(f) {
				return
			}
		}
	}
}
