package shape

import (
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file hashes key columns. That is done as a change is read, so the plain key is
// stored nowhere, and nothing can look the row up in the source afterwards.

// keyMask returns the mask of a key column. A key is delivered even if it is excluded.
func (t *table) keyMask(column string) tideline.Mask {
	for _, r := range t.rules {
		if r.mask != omit && len(r.column) == len(column) && strings.EqualFold(string(r.column), column) {
			return r.mask
		}
	}
	return ""
}

func (t *table) hashes(keyColumn string) bool { return t.keyMask(keyColumn) == tideline.MaskHash }

// HashesKey reports whether any of a table's key columns is hashed.
func (s *Shape) HashesKey(table string, key []string) bool {
	t := s.table(table)
	return t != nil && slices.ContainsFunc(key, t.hashes)
}

func (t *table) checkKey(column string, replica bool) error {
	switch mask := t.keyMask(column); {
	case mask == "", mask == tideline.MaskHash && !replica:
		return nil
	case mask == tideline.MaskHash:
		return sink.NeedsOperator(nil, "source.mask.%s.%s: a key column cannot be masked for a replica, since repairs "+
			"and audits find a row in the source by its key; remove the mask, or exclude the table", t.name, column)
	default:
		return sink.NeedsOperator(nil, "source.mask.%s.%s: a key column cannot be masked so, "+
			"since its rows could not be told apart; use hash, or exclude the table", t.name, column)
	}
}

// hashKey also gives the change another ID. Its own is an unkeyed hash, from which a key could be guessed.
func (s *Shape) hashKey(w *work, t *table, c *rowcodec.Change, replica bool) error {
	if !slices.ContainsFunc(c.Key, func(part tideline.KeyPart) bool { return t.hashes(part.Name) }) {
		return nil
	}
	if err := s.loadKey(w); err != nil {
		return err
	}
	c.Key = slices.Clone(c.Key)
	for i, part := range c.Key {
		if err := t.checkKey(part.Name, replica && !c.Snapshot); err != nil {
			return err
		}
		if t.hashes(part.Name) {
			c.Key[i].Type = hashType(part.Type)
			c.Key[i].Value = w.appendHash(nil, part.Value, isDecimal([]tideline.Column{part.Column}, []byte(part.Name)))
		}
	}
	c.Row = rowcodec.RowOf(c.Table, c.Key.String())
	const idLength = 32
	c.ID = string(unquote(w.appendHash(nil, []byte(`"id `+c.ID+`"`), false))[:idLength])
	return nil
}
