package rowcodec

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
)

// A RowID names a row: its table and its key. It is row data.
type RowID string

// RowOf returns the ID of a table's row, given [tideline.Key.String].
func RowOf(table, key string) RowID { return RowID(table + key) }

// A Change is a change together with its row's ID.
type Change struct {
	tideline.Change
	Row RowID
}

// Size estimates the bytes that the change takes in a sink's request.
func (c *Change) Size() int {
	const envelope = 256
	return envelope + len(c.Row) + len(c.New) + len(c.Old) + 32*len(c.Columns)
}

// A Header is what the changes of one record share.
type Header struct {
	Op          tideline.Op
	Partial     bool
	Snapshot    bool
	CommitTime  time.Time
	Transaction tideline.Transaction
	Capture     string
}

// A Mod is one row of a record: three JSON objects, as Spanner spells them.
type Mod struct{ Keys, New, Old []byte }

// An Encoder builds changes. It is not safe for concurrent use.
//
// Each change has memory of its own, of the size that it needs. Cutting changes
// from shared slabs is hardly faster, and lets one that waits pin its neighbours.
type Encoder struct {
	scanner jsonscan.Scanner
	scratch []byte
	// parts are where the values of the key's parts lie in the change's bytes.
	parts []span
}

type span struct{ from, to int }

func (s span) of(b []byte) []byte {
	if s.from == s.to {
		return nil
	}
	return b[s.from:s.to:s.to]
}

// Append appends the mod's change, which shares no memory with the mod. An
// update that wrote only excluded columns has none.
func (e *Encoder) Append(changes []Change, l *Layout, h *Header, mod Mod) ([]Change, error) {
	// The one spelling is seldom longer than Spanner's.
	b, err := e.appendKey(make([]byte, 0, len(mod.Keys)+len(mod.New)+len(mod.Old)), l, mod.Keys)
	if err != nil {
		return changes, fmt.Errorf("keys: %w", err)
	}
	keyEnd := len(b)
	b, dropped, err := e.appendValues(b, l, mod.New)
	if err != nil {
		return changes, fmt.Errorf("new values: %w", err)
	}
	switch {
	case h.Op == tideline.Delete:
		b = b[:keyEnd]
	case len(b) == keyEnd && dropped && h.Partial:
		return changes, nil
	case len(b) == keyEnd:
		b = append(b, "{}"...)
	}
	newEnd := len(b)
	b, _, err = e.appendValues(b, l, mod.Old)
	if err != nil {
		return changes, fmt.Errorf("old values: %w", err)
	}
	if len(b) < cap(b)/2 { // large columns were left out
		b = bytes.Clone(b)
	}

	changes = append(changes, Change{Change: tideline.Change{
		Table: l.table, Op: h.Op, Partial: h.Partial, Snapshot: h.Snapshot,
		CommitTime: h.CommitTime, Transaction: h.Transaction, Columns: l.delivered, Capture: h.Capture,
		Key: make(tideline.Key, len(l.keys)), New: span{keyEnd, newEnd}.of(b), Old: span{newEnd, len(b)}.of(b),
	}})
	c := &changes[len(changes)-1]
	for i, part := range e.parts {
		c.Key[i] = tideline.KeyPart{Column: *l.keys[i].Column, Value: part.of(b)}
	}
	e.identify(l, c)
	return changes, nil
}

// identify sets a change's Row, as [RowOf] would, and derives its ID from what
// Spanner reports the same on every read. Sinks store IDs, so this must not change.
func (e *Encoder) identify(l *Layout, c *Change) {
	b := binary.BigEndian.AppendUint64(e.scratch[:0], uint64(c.CommitTime.UnixNano()))
	b = append(append(b, c.Transaction.ID...), 0)
	b = append(append(b, c.Transaction.Sequence...), 0)
	rowStart := len(b)
	b = append(append(b, l.table...), '{')
	for i := range c.Key {
		if i > 0 {
			b = append(b, ',')
		}
		b = append(append(b, l.keys[i].label...), c.Key[i].Value...)
	}
	b = append(b, '}')
	sum := sha256.Sum256(b)
	e.scratch = hex.AppendEncode(b, sum[:16])
	both, rowSize := string(e.scratch[rowStart:]), len(b)-rowStart
	c.Row, c.ID = RowID(both[:rowSize]), both[rowSize:]
}

func (e *Encoder) appendKey(b []byte, l *Layout, text []byte) ([]byte, error) {
	e.parts = slices.Grow(e.parts[:0], len(l.keys))[:len(l.keys)]
	clear(e.parts)
	err := e.members(l, text, 0, func(f *field, value jsontext.Value) (ok bool) {
		if f.keyPart < 0 {
			return false
		}
		from := len(b)
		b, ok = appendScalar(b, f.form, value)
		if string(b[from:]) == "-0" { // the same row as 0
			from++
		}
		e.parts[f.keyPart] = span{from, len(b)}
		return ok
	})
	if i := slices.Index(e.parts, span{}); err == nil && i >= 0 {
		err = fmt.Errorf("column %q is missing", l.keys[i].Name)
	}
	return b, err
}

// appendValues appends an object of the delivered columns, or nothing if there
// are none. It reports whether any column was left out.
func (e *Encoder) appendValues(b []byte, l *Layout, text []byte) (_ []byte, dropped bool, err error) {
	start := len(b)
	err = e.members(l, text, len(l.keys), func(f *field, value jsontext.Value) (ok bool) {
		if !f.keep {
			dropped = true
			return true
		}
		b = append(append(b, ','), f.label...)
		if f.isArray {
			b, ok = appendArray(b, f.form, value)
		} else {
			b, ok = appendScalar(b, f.form, value)
		}
		return ok
	})
	if err != nil || len(b) == start {
		return b, dropped, err
	}
	b[start] = '{'
	return append(b, '}'), dropped, nil
}

var errNotObject = errors.New("not a JSON object")

// members calls visit for each member of a JSON object, which returns false for a
// value that does not fit its column. Null and no text at all have no members:
// the keys of a table without key columns are one or the other. next is the
// index of the field that is likely to come first.
func (e *Encoder) members(l *Layout, text []byte, next int, visit func(*field, jsontext.Value) bool) error {
	if len(text) == 0 || string(text) == "{}" {
		return nil
	}
	s := &e.scanner
	s.Reset(text)
	for more := s.Open('{', '}'); more; more = s.Next('}') {
		// Spanner sorts an object's members, so a search is seldom needed.
		if next == len(l.fields) || !s.SkipKnown(l.fields[next].label) {
			next = l.find(s.Name())
		}
		value := s.Value()
		if value == nil {
			break
		} else if next < 0 {
			return errors.New("a column is not in the record's column list")
		}
		f := &l.fields[next]
		next++
		if !visit(f, value) {
			return fmt.Errorf("column %q holds something that is not %s", f.Name, f.Type)
		}
	}
	if !s.Done() {
		return errNotObject
	}
	return nil
}
