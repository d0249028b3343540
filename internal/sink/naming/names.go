package naming

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// names translates between the source's names and the target's.
type names struct {
	naming tideline.Naming
	rename replica.Rename
	source sink.Source

	// known is replaced whole, by whoever holds learning.
	known    atomic.Pointer[dictionary]
	learning chan struct{}
}

// A dictionary has the tables that were met so far, by source name.
type dictionary map[string]*entry

type entry struct {
	target string
	// present is false for a table that the source has dropped.
	present bool
	// columns has target names by source name, and sources the reverse.
	columns, sources map[string]string
	// collision says which other name is spelt like one of this table's.
	collision error
}

func (n *names) table(name string) string {
	if target, ok := n.rename.Find(name); ok {
		return target
	}
	return Spell(n.naming, name)
}

func (n *names) column(name string) string { return Spell(n.naming, name) }

func (n *names) each(names []string, spell func(string) string) []string {
	names = slices.Clone(names)
	for i, name := range names {
		names[i] = spell(name)
	}
	return names
}

func (n *names) definition(table schema.Table) schema.Table {
	table.Name, table.Columns = n.table(table.Name), respellColumns(table.Columns, n.column)
	table.PrimaryKey = n.each(table.PrimaryKey, n.column)
	table.Descending = n.each(table.Descending, n.column)
	table.References = n.each(table.References, n.table)
	table.Reads = respellColumns(table.Reads, n.column)
	return table
}

// dictionaryFor returns one that has every name in the changes, none of which
// collides. A new name sends it to the source, since the name that it collides
// with need not be in this write, or ever come to this worker.
func (n *names) dictionaryFor(ctx context.Context, changes []tideline.Change) (dictionary, error) {
	if known := *n.known.Load(); known.covers(changes) {
		return known, nil
	}
	select {
	case n.learning <- struct{}{}:
		defer func() { <-n.learning }()
	case <-ctx.Done():
		return nil, sink.Transient(ctx.Err(), "cannot read the source's schema")
	}
	known := *n.known.Load()
	if known.covers(changes) {
		return known, nil
	}
	tables, err := n.source.Tables(ctx)
	if err != nil {
		return nil, sink.Transient(err, "cannot read the source's schema")
	}
	known = n.learn(known, tables, changes)
	n.known.Store(&known)
	for i := range changes {
		if err := known[changes[i].Table].collision; err != nil {
			return nil, sink.InTable(changes[i].Table, err)
		}
	}
	return known, nil
}

func (d dictionary) covers(changes []tideline.Change) bool {
	for i := range changes {
		if i > 0 && sameLayout(&changes[i-1], &changes[i]) {
			continue
		}
		e := d[changes[i].Table]
		if e == nil || e.collision != nil ||
			slices.ContainsFunc(changes[i].Columns, func(c tideline.Column) bool { return e.columns[c.Name] == "" }) {
			return false
		}
	}
	return true
}

// sourceOf prefers a table that the source still has to a dropped one.
func (d dictionary) sourceOf(target string) (name string, found *entry) {
	for source, e := range d {
		if e.target == target && (found == nil || e.present) {
			name, found = source, e
		}
	}
	return name, found
}

func sameLayout(a, b *tideline.Change) bool {
	return a.Table == b.Table && slices.Equal(a.Columns, b.Columns)
}

// learn adds to a copy of old. Only the source's present names can collide: one
// that a change alone has is gone, and its successor may take its place.
func (n *names) learn(old dictionary, tables []schema.Table, changes []tideline.Change) dictionary {
	known := make(dictionary, len(old))
	for name, e := range old {
		known[name] = &entry{target: e.target, columns: maps.Clone(e.columns), sources: maps.Clone(e.sources)}
	}
	add := func(table string, columns []tideline.Column) *entry {
		if known[table] == nil {
			known[table] = &entry{target: n.table(table), columns: map[string]string{}, sources: map[string]string{}}
		}
		e := known[table]
		for _, column := range columns {
			target := n.column(column.Name)
			e.columns[column.Name], e.sources[target] = target, column.Name
		}
		return e
	}
	for i := range changes {
		if i == 0 || !sameLayout(&changes[i-1], &changes[i]) {
			add(changes[i].Table, changes[i].Columns)
		}
	}
	takenBy := make(map[string]string)
	for _, table := range tables {
		e := add(table.Name, table.Columns)
		e.present, e.collision = true, n.columnCollision(table)
		if other, taken := takenBy[replica.Place(e.target)]; taken {
			e.collision = sink.NeedsOperator(nil, "sink.naming: tables %q and %q would both be %q; "+
				"give one another name in sink.rename, or exclude it", other, table.Name, e.target)
			known[other].collision = e.collision
		}
		takenBy[replica.Place(e.target)] = table.Name
	}
	return known
}

func (n *names) columnCollision(table schema.Table) error {
	takenBy := make(map[string]string)
	for _, column := range table.Columns {
		target := n.column(column.Name)
		if other, taken := takenBy[target]; taken {
			return sink.NeedsOperator(nil, "sink.naming: columns %q and %q of table %q would both be %q; exclude one",
				other, column.Name, table.Name, target)
		}
		takenBy[target] = column.Name
	}
	return nil
}

// respell returns changes under the target's names.
func (d dictionary) respell(changes []tideline.Change) []tideline.Change {
	out := slices.Clone(changes)
	for i := range out {
		c, e := &out[i], d[out[i].Table]
		spell := func(name string) string { return translateOrKeep(e.columns, name) }
		if i > 0 && sameLayout(&changes[i-1], &changes[i]) {
			c.Columns = out[i-1].Columns
		} else {
			c.Columns = respellColumns(c.Columns, spell)
		}
		c.Table = e.target
		c.Key = respellKey(c.Key, spell)
		c.New = respellValues(c.New, spell)
		c.Old = respellValues(c.Old, spell)
	}
	return out
}

// translateOrKeep returns a name's translation, or the name if it has none.
func translateOrKeep(translations map[string]string, name string) string {
	if translated, ok := translations[name]; ok {
		return translated
	}
	return name
}

func respellColumns(columns []tideline.Column, spell func(string) string) []tideline.Column {
	columns = slices.Clone(columns)
	for i := range columns {
		columns[i].Name = spell(columns[i].Name)
	}
	return columns
}

func respellKey(key tideline.Key, spell func(string) string) tideline.Key {
	key = slices.Clone(key)
	for i := range key {
		key[i].Name = spell(key[i].Name)
	}
	return key
}

func respellKeys(keys []tideline.Key, spell func(string) string) []tideline.Key {
	keys = slices.Clone(keys)
	for i := range keys {
		keys[i] = respellKey(keys[i], spell)
	}
	return keys
}

func respellValues(values tideline.Values, spell func(string) string) tideline.Values {
	return replica.Rewrite(values, func(name string, value json.RawMessage) (string, json.RawMessage) {
		return spell(name), value
	})
}
