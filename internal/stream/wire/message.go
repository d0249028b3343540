package wire

import (
	"encoding/binary"
	"iter"
	"math/bits"
	"sync"

	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
)

// A receiver takes a response that gRPC has not decoded. It must copy what it keeps.
type receiver interface{ receive(mem.BufferSlice) }

// messages are responses that wait to be decoded, each after its length. The zero value is empty.
type messages struct {
	buffer *[]byte
	// taken is how much of the buffer has been handed out. Nothing is added after that.
	taken int
}

const lengthBytes = 4

func (m *messages) size() int {
	if m.buffer == nil {
		return 0
	}
	return len(*m.buffer) - m.taken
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

// portion returns how many bytes to take next: about most, or all that are left if they
// are fewer. It may end within the first message, but only between two of its rows.
func (m *messages) portion(most int) int {
	if m.size() <= most {
		return m.size()
	}
	rest := (*m.buffer)[m.taken:]
	size := firstSize(rest)
	if size > most {
		return lengthBytes + leadingRows(rest[lengthBytes:size], most)
	}
	for size+firstSize(rest[size:]) <= most {
		size += firstSize(rest[size:])
	}
	return size
}

// firstSize returns the size of the first message together with its length.
func firstSize(b []byte) int { return lengthBytes + int(binary.LittleEndian.Uint32(b)) }

// leadingRows returns where the first row begins that is at least so far into a message, or
// else the message's end. The two parts mean the same as the whole, since Spanner encodes
// the metadata before the rows, and all that speaks of the last row after them.
func leadingRows(message []byte, least int) int {
	for rest := message; len(rest) > 0; {
		f, after, err := nextField(rest)
		if err != nil || f.number > fieldValues {
			break
		}
		if offset := len(message) - len(rest); offset >= least && f.number == fieldValues {
			return offset
		}
		rest = after
	}
	return len(message)
}

// take yields the messages of a portion. Of one that is cut, the rest stays as a message of its own.
func (m *messages) take(portion int) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for more := true; more && portion > 0; {
			rest := (*m.buffer)[m.taken:]
			whole := firstSize(rest)
			size := min(whole, portion)
			more = yield(rest[lengthBytes:size])
			portion -= size
			m.taken += size
			if size < whole {
				m.taken -= lengthBytes
				binary.LittleEndian.PutUint32(rest[size-lengthBytes:], uint32(whole-size))
			}
		}
	}
}

func (m *messages) free() {
	if m.buffer != nil {
		buffers.Put(m.buffer)
		*m = messages{}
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

// A bufferPool has buffers of eight sizes for every power of two, since each of thousands
// of queries may hold one. gRPC's own gives a record of just over 1 KiB four, and a message
// of over 32 KiB a whole MiB, and zeroes them.
type bufferPool [bits.UintSize << sizeBits]sync.Pool

const sizeBits = 3

var buffers = new(bufferPool)

// classOf returns the least size of buffer that has room for a length, and its place in the pool.
func classOf(length int) (class, size int) {
	last := max(length, 1) - 1
	shift := max(bits.Len(uint(last))-sizeBits-1, 0)
	return shift<<sizeBits + last>>shift, (last>>shift + 1) << shift
}

func (p *bufferPool) Get(length int) *[]byte {
	class, size := classOf(length)
	buffer, ok := p[class].Get().(*[]byte)
	if !ok {
		buffer = new(make([]byte, size))
	}
	*buffer = (*buffer)[:length]
	return buffer
}

func (p *bufferPool) Put(buffer *[]byte) {
	if class, size := classOf(cap(*buffer)); size == cap(*buffer) {
		p[class].Put(buffer)
	}
}
