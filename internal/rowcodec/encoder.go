package rowcodec

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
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
}

// A Mod is one row of a record: three JSON objects, as Spanner spells them.
type Mod struct{ Keys, New, Old []byte }

// An Encoder builds changes. It is not safe for concurrent use.
type Encoder struct {
	dec     jsontext.Decoder
	input   bytes.Buffer
	scratch []byte

	bytes slab[byte]
	parts slab[tideline.KeyPart]
	texts textSlab
}

// Text returns b as a string, for a field of a [Header].
func (e *Encoder) Text(b []byte) string { return e.texts.keep(b) }

// Append appends the mod's change, which shares no memory with the mod. An
// update that wrote only excluded columns has none.
func (e *Encoder) Append(changes []Change, l *Layout, h *Header, mod Mod) ([]Change, error) {
	c := Change{Change: tideline.Change{
		Table: l.table, Op: h.Op, Partial: h.Partial, Snapshot: h.Snapshot,
		CommitTime: h.CommitTime, Transaction: h.Transaction, Columns: l.delivered,
	}}
	var err error
	if c.Key, err = e.key(l, mod.Keys); err != nil {
		return changes, fmt.Errorf("keys: %w", err)
	}
	var dropped bool
	if c.New, dropped, err = e.values(l, mod.New); err != nil {
		return changes, fmt.Errorf("new values: %w", err)
	}
	if c.Old, _, err = e.values(l, mod.Old); err != nil {
		return changes, fmt.Errorf("old values: %w", err)
	}
	switch {
	case h.Op == tideline.Delete:
		c.New = nil
	case c.New == nil && dropped && h.Partial:
		return changes, nil
	case c.New == nil:
		c.New = tideline.Values("{}")
	}
	c.Row = e.row(l, c.Key)
	c.ID = e.identify(&c)
	return append(changes, c), nil
}

// row is [RowOf] without its allocations.
func (e *Encoder) row(l *Layout, key tideline.Key) RowID {
	b := append(append(e.scratch[:0], l.table...), '{')
	for i, part := range key {
		if i > 0 {
			b = append(b, ',')
		}
		b = append(append(append(b, l.keys[i].quoted...), ':'), part.Value...)
	}
	e.scratch = append(b, '}')
	return RowID(e.texts.keep(e.scratch))
}

// identify derives a change's ID from what Spanner reports the same on every
// read. Sinks store IDs, so this must not change.
func (e *Encoder) identify(c *Change) string {
	b := binary.BigEndian.AppendUint64(e.scratch[:0], uint64(c.CommitTime.UnixNano()))
	b = append(append(b, c.Transaction.ID...), 0)
	b = append(append(b, c.Transaction.Sequence...), 0)
	e.scratch = append(b, c.Row...)
	sum := sha256.Sum256(e.scratch)
	var id [32]byte
	hex.Encode(id[:], sum[:16])
	return e.texts.keep(id[:])
}

func (e *Encoder) key(l *Layout, text []byte) (tideline.Key, error) {
	const partBytes = 64
	key := e.parts.keep(e.parts.room(len(l.keys), firstSlab/partBytes, lastSlab/partBytes)[:len(l.keys)])
	err := e.members(l, text, func(f *field, value jsontext.Value) bool {
		if f.keyPart < 0 {
			return false
		}
		spelled, ok := appendScalar(e.bytes.room(len(value), firstSlab, lastSlab), f.form, value)
		spelled = e.bytes.keep(spelled)
		if string(spelled) == "-0" { // the same row as 0
			spelled = spelled[1:]
		}
		key[f.keyPart] = tideline.KeyPart{Column: f.Column, Value: spelled}
		return ok
	})
	if err != nil {
		return nil, err
	}
	for i, part := range key {
		if part.Value == nil {
			return nil, fmt.Errorf("column %q is missing", l.keys[i].Name)
		}
	}
	return key, nil
}

// values returns the delivered columns, or nil if there are none, and whether
// any column was left out.
func (e *Encoder) values(l *Layout, text []byte) (values tideline.Values, dropped bool, err error) {
	if len(text) == 0 || string(text) == "{}" || string(text) == "null" {
		return nil, false, nil
	}
	b := e.bytes.room(len(text), firstSlab, lastSlab)
	err = e.members(l, text, func(f *field, value jsontext.Value) (ok bool) {
		if !f.keep {
			dropped = true
			return true
		}
		b = append(append(append(b, ','), f.quoted...), ':')
		if f.isArray {
			b, ok = appendArray(b, f.form, value)
		} else {
			b, ok = appendScalar(b, f.form, value)
		}
		return ok
	})
	if err != nil || len(b) == 0 {
		return nil, dropped, err
	}
	b[0] = '{'
	return e.bytes.keep(append(b, '}')), dropped, nil
}

// The JSON library's own errors quote the text, which is row data.
var errNotObject = errors.New("not a JSON object")

// Looking for duplicate names would cost a map for each object.
var lenient = []jsontext.Options{jsontext.AllowDuplicateNames(true)}

// members calls visit for each member of a JSON object. It returns false for
// a value that does not fit its column.
func (e *Encoder) members(l *Layout, text []byte, visit func(*field, jsontext.Value) bool) error {
	e.input = *bytes.NewBuffer(text) // the decoder reads a Buffer in place
	e.dec.Reset(&e.input, lenient...)
	if open, err := e.dec.ReadToken(); err != nil || open.Kind() != '{' {
		return errNotObject
	}
	var previous *field
	for e.dec.PeekKind() != '}' {
		name, err := e.dec.ReadValue()
		if err != nil {
			return errNotObject
		}
		f := l.field(name, previous)
		if f == nil {
			return errors.New("a column is not in the record's column list")
		}
		previous = f
		value, err := e.dec.ReadValue()
		if err != nil {
			return errNotObject
		}
		if !visit(f, value) {
			return fmt.Errorf("column %q holds something that is not %s", f.Name, f.Type)
		}
	}
	if _, err := e.dec.ReadToken(); err != nil || len(bytes.TrimSpace(text[e.dec.InputOffset():])) > 0 {
		return errNotObject
	}
	return nil
}

// field finds a column. Spanner sorts an object's members, so the one that
// follows the previous by name is tried before the map.
func (l *Layout) field(quoted jsontext.Value, previous *field) *field {
	guesses := l.firsts[:]
	if previous != nil {
		guesses = []*field{previous.next}
	}
	for _, guess := range guesses {
		if guess != nil && bytes.Equal(guess.quoted, quoted) {
			return guess
		}
	}
	if bytes.IndexByte(quoted, '\\') < 0 {
		return l.byName[string(quoted[1:len(quoted)-1])]
	}
	name, _ := jsontext.AppendUnquote(nil, quoted) // the decoder has validated it
	return l.byName[string(name)]
}
