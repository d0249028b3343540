package wire

import (
	"errors"

	"google.golang.org/protobuf/encoding/protowire"
)

// chunks joins a value that Spanner cut over several messages, by the rules
// in the comment on PartialResultSet.values.
type chunks struct {
	root *fragment
	size int
}

// A fragment is a value that may still grow. A string keeps its pieces apart
// until the end, so that a large one is copied once and not once per message.
type fragment struct {
	kind byte // kindString or kindList
	// pieces are a string's parts, or a list's finished items with their tags.
	pieces [][]byte
	// last is a list's last item, if that can still grow.
	last *fragment
}

// A record nests seven lists; the limit only guards the stack.
const maxChunkDepth = 32

var errChunks = errors.New("the chunks of a value do not fit together")

func (c *chunks) pending() bool { return c.root != nil }

func (c *chunks) add(v value) error {
	if c.root == nil {
		c.root = newFragment(v)
		if c.root == nil {
			return errChunks
		}
	}
	c.size += len(v)
	// The message's buffer is reused once it is decoded.
	return c.root.extend(append(value(nil), v...), 0)
}

func (c *chunks) take() value {
	whole := c.root.appendValue(make([]byte, 0, c.root.valueSize()))
	*c = chunks{}
	return whole
}

// newFragment returns an empty fragment of v's kind, or nil if that kind is never cut.
func newFragment(v value) *fragment {
	for _, kind := range []byte{kindString, kindList} {
		if _, _, ok := cut(v, kind); ok {
			return &fragment{kind: kind}
		}
	}
	return nil
}

func (f *fragment) extend(v value, depth int) error {
	content, rest, ok := cut(v, f.kind)
	if !ok || len(rest) > 0 || depth > maxChunkDepth {
		return errChunks
	}
	if f.kind == kindString {
		f.pieces = append(f.pieces, content)
		return nil
	}
	for first := true; len(content) > 0; first = false {
		item, rest, ok := cut(content, fieldItems)
		if !ok {
			return errChunks
		}
		next := newFragment(item)
		if continues := first && f.last != nil && next != nil; !continues {
			f.finishLast()
			if len(rest) == 0 {
				f.last = next
			}
		}
		if f.last == nil {
			f.pieces = append(f.pieces, content[:len(content)-len(rest)])
		} else if err := f.last.extend(item, depth+1); err != nil {
			return err
		}
		content = rest
	}
	return nil
}

// finishLast turns the last item into pieces, without copying its content.
func (f *fragment) finishLast() {
	if f.last == nil {
		return
	}
	f.last.finishLast()
	header := appendHeader(nil, fieldItems, f.last.valueSize())
	header = appendHeader(header, f.last.kind, f.last.contentSize())
	f.pieces = append(append(f.pieces, header), f.last.pieces...)
	f.last = nil
}

func (f *fragment) contentSize() (size int) {
	f.finishLast()
	for _, piece := range f.pieces {
		size += len(piece)
	}
	return size
}

func (f *fragment) valueSize() int { return 1 + protowire.SizeBytes(f.contentSize()) }

func (f *fragment) appendValue(b []byte) []byte {
	b = appendHeader(b, f.kind, f.contentSize())
	for _, piece := range f.pieces {
		b = append(b, piece...)
	}
	return b
}

func appendHeader(b []byte, number byte, size int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(b, protowire.Number(number), protowire.BytesType), uint64(size))
}
