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
	// A key is active while it is present. Its queue is nil until a write is
	// held, so a key without contention allocates none.
	active map[K]*queue[W]
}

type queue[W any] struct{ writes []W }

// TryAdmit activates an inactive key and returns true; the caller's write then
// occupies the key until Release. It returns false if the key is active.
func (s *Sequencer[K, W]) TryAdmit(key K) bool {
	if _, ok := s.active[key]; ok {
		return false
	}
	if s.active == nil {
		s.active = make(map[K]*queue[W])
	}
	s.active[key] = nil
	return true
}

// Hold queues a write behind the active key's earlier ones.
func (s *Sequencer[K, W]) Hold(key K, write W) error {
	q, ok := s.active[key]
	if !ok {
		return ErrInactive
	}
	if q == nil {
		q = new(queue[W])
		s.active[key] = q
	}
	q.writes = append(q.writes, write)
	return nil
}

// Release ends the write that occupies the key. If one is held, the oldest is
// returned and now occupies the key; otherwise the key becomes inactive.
func (s *Sequencer[K, W]) Release(key K) (next W, held bool, err error) {
	q, ok := s.active[key]
	if !ok {
		return next, false, ErrInactive
	}
	if q == nil || len(q.writes) == 0 {
		delete(s.active, key)
		return next, false, nil
	}
	next = q.writes[0]
	clear(q.writes[:1]) // or the backing array would keep the write alive
	q.writes = q.writes[1:]
	return next, true, nil
}

// Clear forgets every key and every held write.
func (s *Sequencer[K, W]) Clear() { s.active = nil }
