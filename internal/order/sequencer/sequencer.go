// Package sequencer lets each key have one write under way, and keeps the
// key's other writes waiting in order. It knows nothing of what a write is.
package sequencer

import "errors"

// ErrInactive reports a Hold or Release on a key that was not admitted. It
// does not name the key, which may be row data.
var ErrInactive = errors.New("sequencer: key is not active")

// A Sequencer tracks the active keys. The zero value is ready to use. It is
// not safe for concurrent use.
type Sequencer[K comparable, W any] struct {
	active map[K]struct{}
	// held has the writes that wait, of those few active keys that have any.
	held map[K][]W
}

// TryAdmit activates an inactive key and returns true; the caller's write then
// occupies the key until Release. It returns false if the key is active.
func (s *Sequencer[K, W]) TryAdmit(key K) bool {
	if s.active == nil {
		s.active, s.held = make(map[K]struct{}), make(map[K][]W)
	}
	before := len(s.active) // which spares a second lookup
	s.active[key] = struct{}{}
	return len(s.active) > before
}

// Hold queues a write behind the active key's earlier ones.
func (s *Sequencer[K, W]) Hold(key K, write W) error {
	if _, ok := s.active[key]; !ok {
		return ErrInactive
	}
	s.held[key] = append(s.held[key], write)
	return nil
}

// Release ends the write that occupies the key. If one is held, the oldest is
// returned and now occupies the key; otherwise the key becomes inactive.
func (s *Sequencer[K, W]) Release(key K) (next W, held bool, err error) {
	writes := s.held[key]
	if len(writes) == 0 {
		before := len(s.active)
		delete(s.active, key)
		if len(s.active) == before {
			err = ErrInactive
		}
		return next, false, err
	}
	next = writes[0]
	clear(writes[:1]) // or the backing array would keep the write alive
	s.held[key] = writes[1:]
	if len(writes) == 1 {
		delete(s.held, key)
	}
	return next, true, nil
}

// Clear forgets every key and every held write.
func (s *Sequencer[K, W]) Clear() { s.active, s.held = nil, nil }
