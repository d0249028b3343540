package wire

import (
	"encoding/binary"
	"math/bits"
	"sync"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
)

// A receiver takes a response that gRPC has not decoded. It must copy what it keeps.
type receiver interface{ receive(mem.BufferSlice) }

// messages are responses that wait to be decoded, each after its length. The zero value is empty.
type messages struct{ buffer *[]byte }

const lengthBytes = 4

func (m *messages) size() int {
	if m.buffer == nil {
		return 0
	}
	return len(*m.buffer)
}

// grow makes room for n more bytes.
func (m *messages) grow(n int) {
	size := m.size()
	if m.buffer != nil && size+n <= cap(*m.buffer) {
		return
	}
	larger := buffers.Get(size + n)
	*larger = (*larger)[:size]
	if size > 0 {
		copy(*larger, *m.buffer)
	}
	m.free()
	m.buffer = larger
}

func (m *messages) receive(data mem.BufferSlice) {
	length := data.Len()
	m.grow(lengthBytes + length)
	b := binary.LittleEndian.AppendUint32(*m.buffer, uint32(length))
	*m.buffer = b[:len(b)+length]
	data.CopyTo((*m.buffer)[len(b):])
}

func (m *messages) all(yield func([]byte) bool) {
	for from := 0; from < m.size(); {
		rest := (*m.buffer)[from:]
		end := lengthBytes + int(binary.LittleEndian.Uint32(rest))
		from += end
		if !yield(rest[lengthBytes:end]) {
			return
		}
	}
}

func (m *messages) free() {
	if m.buffer != nil {
		buffers.Put(m.buffer)
		m.buffer = nil
	}
}

// rawCodec encodes requests as usual, and leaves responses as bytes.
type rawCodec struct{ encoding.CodecV2 }

func newRawCodec() rawCodec { return rawCodec{encoding.GetCodecV2(proto.Name)} }

// Name is empty, or gRPC would add it to the content type. Google's front ends
// answer 404 to anything but application/grpc.
func (rawCodec) Name() string { return "" }

func (c rawCodec) Unmarshal(data mem.BufferSlice, into any) error {
	r, ok := into.(receiver)
	if !ok {
		return c.CodecV2.Unmarshal(data, into)
	}
	r.receive(data)
	return nil
}

// A bufferPool has buffers of every power of two. gRPC's own gives a record of
// just over 1 KiB four, and a message of over 32 KiB a whole MiB, and zeroes them.
type bufferPool [bits.UintSize]sync.Pool

var buffers = new(bufferPool)

func (p *bufferPool) Get(length int) *[]byte {
	class := bits.Len(uint(max(length, 1) - 1))
	buffer, ok := p[class].Get().(*[]byte)
	if !ok {
		buffer = new(make([]byte, 1<<class))
	}
	*buffer = (*buffer)[:length]
	return buffer
}

func (p *bufferPool) Put(buffer *[]byte) {
	if size := cap(*buffer); size > 0 {
		p[bits.Len(uint(size))-1].Put(buffer)
	}
}
