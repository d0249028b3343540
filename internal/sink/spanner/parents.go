package spanner

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// applyWithParents writes rows of a snapshot together with the rows that they
// refer to, where the target lacks those. No order of copying can spare this for
// a table that refers to itself, or for two that refer to each other.
func (s *Sink) applyWithParents(ctx context.Context, changes []tideline.Change) error {
	var needed []schema.Table
	for i := range changes {
		if i == 0 || changes[i].Table != changes[i-1].Table {
			needed = append(needed, schema.Table{Name: changes[i].Table, Columns: changes[i].Columns})
		}
	}
	tables, err := s.catalog.RecentTables(ctx, needed...)
	if err != nil {
		return err
	}
	finder := &ancestorFinder{sink: s, tables: tables, links: make(map[string][]link)}
	return s.database.Classify(finder.apply(ctx, changes))
}

// An ancestorFinder finds the ancestors of rows.
type ancestorFinder struct {
	sink   *Sink
	tables []schema.Table
	// links are by the source's name for the table that refers.
	links map[string][]link
}

// A link is an interleaving, or a foreign key to a primary key.
type link struct {
	parent schema.Table
	// columns names the child's source column for each of parent's KeyColumns.
	columns []string
}

func (f *ancestorFinder) apply(ctx context.Context, changes []tideline.Change) error {
	seen := make(map[[2]string]bool)
	for i := range changes {
		seen[[2]string{changes[i].Table, changes[i].Key.String()}] = true
	}
	all := slices.Clip(changes)
	for generation := changes; len(generation) > 0; {
		var err error
		generation, err = f.missingParents(ctx, generation, seen)
		if err != nil {
			return err
		}
		all = append(all, generation...)
	}
	switch err := f.sink.apply(ctx, all, true); {
	case errors.Is(err, sink.ErrTooLarge) && len(changes) > 1:
		if err := f.apply(ctx, changes[:len(changes)/2]); err != nil {
			return err
		}
		return f.apply(ctx, changes[len(changes)/2:])
	case lacksParent(err):
		return sink.Transient(sink.Classify(err).Err,
			"a copied row of table %q refers to a row that the target does not have; "+
				"delivery resumes when that row is copied, "+
				"or if the pipeline leaves it out, when you drop the constraint",
			changes[0].Table)
	default:
		return err
	}
}

// missingParents reads the parents that are neither seen nor in the target, as
// they were when their children were read.
func (f *ancestorFinder) missingParents(
	ctx context.Context, children []tideline.Change, seen map[[2]string]bool,
) ([]tideline.Change, error) {
	type read struct {
		table string
		at    time.Time
	}
	wanted := make(map[read][]tideline.Key)
	for i := range children {
		links, err := f.linksOf(ctx, children[i].Table)
		if err != nil {
			return nil, err
		}
		for _, l := range links {
			key, ok := l.keyIn(&children[i])
			if id := [2]string{l.parent.Name, key.String()}; ok && !seen[id] {
				r := read{l.parent.Name, children[i].CommitTime}
				seen[id], wanted[r] = true, append(wanted[r], key)
			}
		}
	}
	var parents []tideline.Change
	for r, keys := range wanted {
		stored, err := f.sink.Lookup(ctx, f.table(r.table), keys)
		if err != nil {
			return nil, err
		}
		var lacked []tideline.Key
		for i, key := range keys {
			if !stored[i].Found {
				lacked = append(lacked, key)
			}
		}
		rows, err := f.sink.rules.Read(ctx, r.table, lacked, r.at)
		if err != nil {
			return nil, err
		}
		parents = append(parents, slices.DeleteFunc(rows, func(row tideline.Change) bool {
			return row.Op == tideline.Delete
		})...)
	}
	return parents, nil
}

// keyIn returns the key that a row refers to, unless a NULL says that it refers to none.
func (l link) keyIn(child *tideline.Change) (tideline.Key, bool) {
	key := make(tideline.Key, len(l.columns))
	for i, column := range l.parent.KeyColumns() {
		key[i].Column = column
		j := slices.IndexFunc(child.Key, func(part tideline.KeyPart) bool {
			return part.Name == l.columns[i]
		})
		if j >= 0 {
			key[i].Value = child.Key[j].Value
		} else {
			key[i].Value, _ = child.New.Get(l.columns[i])
			if replica.IsNull(key[i].Value) {
				return nil, false
			}
		}
	}
	return key, true
}

// table returns the source's table, which has no name if there is none.
func (f *ancestorFinder) table(name string) schema.Table {
	if i := slices.IndexFunc(f.tables, func(t schema.Table) bool { return t.Name == name }); i >= 0 {
		return f.tables[i]
	}
	return schema.Table{}
}

// describeForeignKeys gives each column of a table's foreign keys, with the one that it refers to.
const describeForeignKeys = `
SELECT k.constraint_name, k.column_name, p.table_schema, p.table_name, p.column_name
FROM information_schema.key_column_usage k
JOIN information_schema.referential_constraints r ON r.constraint_schema = k.constraint_schema
  AND r.constraint_name = k.constraint_name
JOIN information_schema.key_column_usage p ON p.constraint_schema = r.unique_constraint_schema
  AND p.constraint_name = r.unique_constraint_name AND p.ordinal_position = k.position_in_unique_constraint
WHERE LOWER(k.table_schema) = $1 AND LOWER(k.table_name) = $2`

// A reference is a link in the target's names.
type reference struct {
	parent string
	// columns has the child's column by the parent's, in lower case.
	columns map[string]string
}

func (f *ancestorFinder) linksOf(ctx context.Context, name string) ([]link, error) {
	if links, ok := f.links[name]; ok {
		return links, nil
	}
	target, err := f.sink.catalog.Describe(ctx, f.sink.rename.Target(name))
	if err != nil || target == nil {
		return nil, err
	}
	c, err := f.sink.database.connect(ctx)
	if err != nil {
		return nil, err
	}
	rows, err := c.list(ctx, describeForeignKeys, target.Name)
	if err != nil {
		return nil, err
	}
	// An interleaving has no name, and its columns have the same names in both tables.
	references := map[string]reference{"": {target.Parent, map[string]string{}}}
	for _, column := range target.KeyOrder {
		references[""].columns[strings.ToLower(column)] = column
	}
	for _, row := range rows {
		if _, ok := references[row[0]]; !ok {
			references[row[0]] = reference{c.stored(row[2], row[3]), map[string]string{}}
		}
		references[row[0]].columns[strings.ToLower(row[4])] = row[1]
	}
	f.links[name] = nil
	for _, r := range references {
		if l, ok := f.link(c, f.table(name), target, r); ok {
			f.links[name] = append(f.links[name], l)
		}
	}
	return f.links[name], nil
}

// link fails for a reference to a table that is not delivered, or to other columns than its key.
func (f *ancestorFinder) link(c *connection, child schema.Table, target *catalog.Table, r reference) (link, bool) {
	i := slices.IndexFunc(f.tables, func(t schema.Table) bool {
		return strings.EqualFold(c.spell(f.sink.rename.Target(t.Name)), r.parent)
	})
	if i < 0 {
		return link{}, false
	}
	l := link{parent: f.tables[i]}
	for _, key := range l.parent.KeyColumns() {
		stored := r.columns[strings.ToLower(c.column(key.Name))]
		j := slices.IndexFunc(child.Columns, func(source tideline.Column) bool {
			column := target.Column(source.Name)
			return column != nil && column.Name == stored
		})
		if j < 0 {
			return link{}, false
		}
		l.columns = append(l.columns, child.Columns[j].Name)
	}
	return l, true
}
