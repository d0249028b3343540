package shape

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// omit removes a column that was decoded only because the filter reads it.
const omit tideline.Mask = "omit"

// within is the mask of a JSON column that has [pathRule]s.
const within tideline.Mask = "within"

// hashBytes is the length of a hash as JSON.
const hashBytes = 2*sha256.Size + len(`""`)

type rule struct {
	column []byte
	mask   tideline.Mask
}

// addMasks puts a column's own mask before those of its paths, which it covers.
func (t *table) addMasks(masks map[string]tideline.Mask) {
	for _, name := range slices.Sorted(maps.Keys(masks)) {
		column, path, isPath := strings.Cut(name, ".")
		switch {
		case masks[name] == tideline.MaskPass:
		case isPath:
			t.paths = append(t.paths, pathRule{name, column, strings.Split(path, "."), masks[name]})
		default:
			t.rules = append(t.rules, rule{[]byte(name), masks[name]})
		}
	}
	for _, p := range t.paths {
		t.rules = append(t.rules, rule{[]byte(p.column), within})
	}
}

// maskOf returns "" for a column that is delivered as it is.
func (t *table) maskOf(column []byte) tideline.Mask {
	for _, r := range t.rules {
		if len(r.column) == len(column) && bytes.EqualFold(r.column, column) {
			return r.mask
		}
	}
	return ""
}

// Hashes reports whether shaping needs its secret.
func (s *Shape) Hashes() bool {
	if s == nil {
		return false
	}
	for _, t := range s.tables {
		if slices.ContainsFunc(t.rules, func(r rule) bool { return r.mask == tideline.MaskHash }) ||
			slices.ContainsFunc(t.paths, func(p pathRule) bool { return p.mask == tideline.MaskHash }) {
			return true
		}
	}
	return false
}

// Columns returns a table's columns as they are delivered.
func (s *Shape) Columns(table string, columns []tideline.Column, isKey func(string) bool) []tideline.Column {
	t := s.table(table)
	if t == nil {
		return columns
	}
	return t.retype(columns, isKey)
}

func (t *table) retype(columns []tideline.Column, isKey func(string) bool) []tideline.Column {
	shaped := make([]tideline.Column, 0, len(columns))
	for _, column := range columns {
		switch mask := t.maskOf([]byte(column.Name)); {
		case isKey(column.Name) && t.hashes(column.Name):
			column.Type = hashType(column.Type)
		case isKey(column.Name):
		case mask == omit:
			continue
		case mask == tideline.MaskHash:
			column.Type = hashType(column.Type)
		}
		shaped = append(shaped, column)
	}
	return shaped
}

func hashType(t tideline.Type) tideline.Type {
	if _, isArray := t.Element(); isArray {
		return "ARRAY<" + tideline.TypeString + ">"
	}
	return tideline.TypeString
}

// mask gives the change new values and columns, and leaves the old ones' memory
// alone. The columns in masked are not plain, and so are not hashed again.
func (s *Shape) mask(w *work, t *table, c *tideline.Change, masked []string) (err error) {
	if len(t.rules) == 0 {
		return nil
	}
	for _, part := range c.Key {
		if err := t.checkKey(part.Name, false); err != nil {
			return err
		}
	}
	c.New, err = s.maskValues(w, t, c.Columns, c.New, masked)
	if err != nil {
		return err
	}
	c.Old, err = s.maskValues(w, t, c.Columns, c.Old, masked)
	if err != nil {
		return err
	}
	if string(c.Old) == "{}" {
		c.Old = nil
	}
	last := t.retyped.Load()
	if last == nil || !slices.Equal(last[0], c.Columns) {
		last = &[2][]tideline.Column{c.Columns, t.retype(c.Columns, func(name string) bool {
			return slices.ContainsFunc(c.Key, func(part tideline.KeyPart) bool { return part.Name == name })
		})}
		t.retyped.Store(last)
	}
	c.Columns = last[1]
	return nil
}

// maskValues copies the members between masked ones in runs, and values that
// have none not at all.
func (s *Shape) maskValues(
	w *work, t *table, columns []tideline.Column, values tideline.Values, masked []string,
) (tideline.Values, error) {
	var out []byte
	copied, end := 0, 0
	for name, value := range jsonscan.Members(values) {
		previousEnd := end
		var start int
		start, end = jsonscan.Span(values, value)
		mask := t.maskOf(name)
		if mask == "" || mask == tideline.MaskHash && len(masked) > 0 && schema.Among(masked, string(name)) {
			continue
		}
		if out == nil {
			out = make([]byte, 0, len(values)+len(t.rules)*hashBytes)
		}
		switch mask {
		case omit: // with the bracket or comma before it
			out = append(out, values[copied:previousEnd]...)
		case tideline.MaskHash:
			if err := s.loadKey(w); err != nil {
				return nil, err
			}
			out = w.appendHash(append(out, values[copied:start]...), value, isDecimal(columns, name))
		case within:
			var err error
			out, err = s.appendDocuments(append(out, values[copied:start]...), w, t.pathsOf(name, masked), value)
			if err != nil {
				return nil, err
			}
		default:
			out = append(append(out, values[copied:start]...), "null"...)
		}
		copied = end
	}
	if out == nil {
		return values, nil
	}
	out = append(out, values[copied:]...)
	if len(out) == len("}") {
		return tideline.Values("{}"), nil
	}
	out[0] = '{' // in place of a comma, if the first member was omitted
	return out, nil
}

// Key returns the key of hashes. It stays the first one that was read: hashes under two would not join.
func (s *Shape) Key() (string, error) {
	if s.key.Load() == nil {
		key, err := s.secret()
		if err != nil {
			return "", sink.NeedsOperator(nil, "source.mask needs a key to hash with: %s", sink.Classify(err).Hint)
		}
		s.key.CompareAndSwap(nil, &key)
	}
	return *s.key.Load(), nil
}

func (s *Shape) loadKey(w *work) error {
	if w.mac != nil {
		return nil
	}
	key, err := s.Key()
	if err == nil {
		w.mac = hmac.New(sha256.New, []byte(key))
	}
	return err
}

func isDecimal(columns []tideline.Column, name []byte) bool {
	for _, column := range columns {
		if column.Name == string(name) {
			t := column.Type
			if element, isArray := t.Element(); isArray {
				t = element
			}
			return t == tideline.TypeNumeric || t == tideline.TypePGNumeric
		}
	}
	return false
}

// appendHash appends the HMAC-SHA256 of a value's text. Sinks store hashes and
// users compute them, so this must not change.
func (w *work) appendHash(b, value []byte, decimal bool) []byte {
	if isNull(value) {
		return append(b, value...)
	}
	if value[0] == '[' {
		b = append(b, '[')
		start := len(b)
		for _, element := range jsonscan.Members(value) {
			if len(b) > start {
				b = append(b, ',')
			}
			b = w.appendHash(b, element, decimal)
		}
		return append(b, ']')
	}
	text := unquote(value)
	if decimal && bytes.IndexByte(text, '.') >= 0 { // 1.50 joins with 1.5
		text = bytes.TrimSuffix(bytes.TrimRight(text, "0"), []byte("."))
	}
	w.mac.Reset()
	w.mac.Write(text)
	w.scratch = w.mac.Sum(w.scratch[:0])
	return append(hex.AppendEncode(append(b, '"'), w.scratch), '"')
}
