package rowcodec

import "strings"

// A change would cost seven small allocations. Slabs make them in bulk; a
// change that is kept keeps its neighbours' slabs alive with it.

// Slabs start small, so that a lone change does not pay for a large one.
const (
	firstSlab = 512
	lastSlab  = 16 << 10
)

// A slab hands out slices. Its sizes are in elements.
type slab[T any] struct {
	free []T
	size int
}

// room returns an empty slice with room for n, to append to and pass to keep.
func (s *slab[T]) room(n, first, last int) []T {
	if s.free == nil || cap(s.free) < n {
		s.size = min(max(2*s.size, first), last)
		s.free = make([]T, 0, max(n, s.size))
	}
	return s.free[:0:n]
}

// keep takes what was appended to room's slice out of the slab, unless it
// outgrew that.
func (s *slab[T]) keep(used []T) []T {
	if len(used) > 0 && cap(s.free) > 0 && &used[0] == &s.free[:1][0] {
		s.free = s.free[len(used):len(used)]
	}
	return used[:len(used):len(used)]
}

// A textSlab hands out strings.
type textSlab struct{ text *strings.Builder }

func (s *textSlab) keep(b []byte) string {
	if s.text == nil || s.text.Cap()-s.text.Len() < len(b) {
		size := firstSlab
		if s.text != nil {
			size = min(2*s.text.Cap(), lastSlab)
		}
		s.text = new(strings.Builder)
		s.text.Grow(max(len(b), size))
	}
	s.text.Write(b)
	return s.text.String()[s.text.Len()-len(b):]
}
