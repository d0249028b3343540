package catalog

import (
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// A Table is a table in the target. It does not change once described.
type Table struct {
	// Name is the name that the pipeline uses, and Stored the target's spelling.
	Name, Stored string
	Columns      []Column
	// ColumnName returns the target's name for a source column.
	ColumnName func(source string) string
	// KeyOrder names the key's columns in order, for a target that needs that.
	KeyOrder []string
	// Couplings names each foreign key, cascade and secondary unique index.
	Couplings []string
	// Cascades are those from and to the table.
	Cascades []Cascade
	// Fingerprint is for a target that can test, in a write, that what reacts to the write is as described.
	Fingerprint string
	// Parent is the Stored name of the table that this one is interleaved in.
	Parent string
	// Refusals say why the table cannot be a replica, each as a clause with its
	// remedy that follows the table's name: "is unlogged; make it logged".
	Refusals []string

	database  Database
	byName    map[string]*Column
	described time.Time
	// outdated has the present type of each column that a change has with a former one.
	outdated map[tideline.Column]tideline.Type
}

// A Column is a column in the target.
type Column struct {
	Name string
	// Type is the target's name for the type, without a length or precision.
	Type string
	// Scale is how many fractional digits the type keeps, or -1 if it sets no limit.
	Scale         int
	Key, Nullable bool
	// Generated columns cannot be written.
	Generated bool
	// Required is true if an insert must give the column a value.
	Required bool
	// Length is how many characters the type keeps, or 0 if it sets no limit.
	Length int
	// Defaulted is true if the column has a default, for a target that needs to know.
	Defaulted bool
	// Labels are the values of an enum, and nil for any other type.
	Labels []string
	// Caseless is true for a type of text that compares without letter case.
	Caseless bool
}

// Column returns the column that stores a source column, or nil. Letter case
// matters only if the table has names that differ in nothing else.
func (t *Table) Column(source string) *Column {
	name := t.ColumnName(source)
	if column, ok := t.byName[name]; ok {
		return column
	}
	if i := slices.IndexFunc(t.Columns, func(c Column) bool { return strings.EqualFold(c.Name, name) }); i >= 0 {
		return &t.Columns[i]
	}
	return nil
}

// Among reports whether a column of the table stores one of the source's columns.
func (t *Table) Among(sources []string, column *Column) bool {
	return slices.ContainsFunc(sources, func(source string) bool { return t.Column(source) == column })
}

// Erasable returns the column that marks a soft-deleted row, and those of the source's
// columns that can be emptied in one. It returns none of the latter if the table has no mark.
func (t *Table) Erasable(sources []string) (mark *Column, columns []*Column) {
	mark = t.Column(replica.DeletedAt.Name)
	for i := range t.Columns {
		if column := &t.Columns[i]; mark != nil && !column.Key && !column.Generated && t.Among(sources, column) {
			columns = append(columns, column)
		}
	}
	return mark, columns
}

// Place returns the column that stores a source column, or why there is none.
func (t *Table) Place(source tideline.Column) (*Column, error) {
	if err := replica.CheckType(t.Name, source); err != nil {
		return nil, err
	}
	column := t.Column(source.Name)
	if column == nil {
		return nil, sink.NeedsOperator(nil, "column %q of table %q is missing in the target; "+
			"add it, and delivery resumes by itself: %s",
			t.ColumnName(source.Name), t.Name, t.database.AddColumnSQL(t, source))
	}
	if !t.database.Accepts(column, source.Type) {
		remedy := "change its type"
		if statement := t.retypeSQL(column, source.Type); statement != "" {
			remedy += ": " + statement
		}
		return nil, sink.NeedsOperator(nil, "column %q of table %q has type %q in the target, which cannot hold %s; %s",
			source.Name, t.Name, column.Type, source.Type, remedy)
	}
	return column, nil
}

// missing returns the columns that the table lacks and could be given.
func (t *Table) missing(columns []tideline.Column) []tideline.Column {
	return slices.DeleteFunc(slices.Clone(columns), func(c tideline.Column) bool {
		return !replica.Known(c.Type) || t.Column(c.Name) != nil
	})
}

// mistypedColumns returns the columns that the table has, with a type that cannot store them.
func (t *Table) mistypedColumns(columns []tideline.Column) (found []tideline.Column) {
	for _, source := range columns {
		column := t.Column(source.Name)
		if column != nil && replica.Known(source.Type) && !t.database.Accepts(column, source.Type) {
			found = append(found, source)
		}
	}
	return found
}

// findOutdated notes the misfits whose type has changed in the source since, to
// one that the table holds. Only the change is out of date then, not the table.
func (t *Table) findOutdated(need, source schema.Table) {
	t.outdated = make(map[tideline.Column]tideline.Type)
	for _, old := range t.mistypedColumns(need.Columns) {
		now := asItIsNow(old, source)
		if t.database.Accepts(t.Column(old.Name), now.Type) &&
			(!need.IsKey(old.Name) || replica.Converts(old.Type, now.Type)) {
			t.outdated[old] = now.Type
		}
	}
}

// asItIsNow returns the source's column of that name, if it still has one.
func asItIsNow(column tideline.Column, source schema.Table) tideline.Column {
	if i := slices.IndexFunc(source.Columns, named(column.Name)); i >= 0 && replica.Known(source.Columns[i].Type) {
		return source.Columns[i]
	}
	return column
}

func named(name string) func(tideline.Column) bool {
	return func(c tideline.Column) bool { return c.Name == name }
}

// takesWholeRows says why no insert can succeed, given all the source's columns.
func (t *Table) takesWholeRows(source schema.Table) error {
	given := make(map[string]string)
	for _, column := range source.Columns {
		if stored := t.Column(column.Name); stored != nil {
			if other, taken := given[stored.Name]; taken {
				return sink.NeedsOperator(nil, "columns %q and %q of table %q would share "+
					"column %q in the target; exclude one", other, column.Name, t.Name, stored.Name)
			}
			given[stored.Name] = column.Name
		}
	}
	for _, column := range t.Columns {
		if _, ok := given[column.Name]; column.Required && !ok {
			return t.Unfilled(column)
		}
	}
	return nil
}

// Unfilled explains that the source gives no value for a required column.
func (t *Table) Unfilled(column Column) error {
	return sink.NeedsOperator(nil, "column %q of target table %q is NOT NULL, "+
		"and the pipeline delivers no such column; give it a default, or let it be NULL",
		column.Name, t.Name)
}

// accepts says why the table cannot take the source's rows, columns to add apart.
func (t *Table) accepts(source schema.Table, allowConstraints bool) error {
	if len(t.Refusals) > 0 {
		return sink.NeedsOperator(nil, "target table %q %s", t.Name, strings.Join(t.Refusals, ". It also "))
	}
	if len(t.Couplings) > 0 && !allowConstraints {
		return sink.NeedsOperator(nil,
			"target table %q has %s, which can undo or block a correct write; drop that, or set sink.allowConstraints",
			t.Name, strings.Join(t.Couplings, ", "))
	}
	keys := 0
	for _, column := range t.Columns {
		if column.Key {
			keys++
		}
	}
	if keys != len(source.PrimaryKey) || slices.ContainsFunc(source.PrimaryKey, func(name string) bool {
		column := t.Column(name)
		return column == nil || !column.Key
	}) {
		return sink.NeedsOperator(nil, "the primary key of target table %q must have the columns %q; "+
			"change it, or use sink.rename", t.Name, source.PrimaryKey)
	}
	for _, column := range t.mistypedColumns(source.Columns) {
		if t.outdated[column] == "" {
			_, err := t.Place(column)
			return err
		}
	}
	return nil
}

// needs returns the key and columns that rows use, by target table. A column
// whose type has changed is there once for each type.
func needs(rows []*replica.Row) (map[string]*schema.Table, error) {
	tables := make(map[string]*schema.Table)
	for _, row := range rows {
		table := tables[row.Target]
		if table == nil {
			table = &schema.Table{Name: row.Table}
			tables[row.Target] = table
			for _, part := range row.Key {
				if err := replica.CheckType(row.Table, part.Column); err != nil {
					return nil, row.Blame(err)
				}
				table.PrimaryKey = append(table.PrimaryKey, part.Name)
			}
		}
		if !slices.EqualFunc(row.Key, table.PrimaryKey,
			func(p tideline.KeyPart, name string) bool { return p.Name == name }) {
			return nil, sink.BadChange(nil, "changes for target table %q have different primary keys", row.Target)
		}
		next := 0
		use := func(column tideline.Column) {
			// Most rows have the same columns in the same order.
			if (next >= len(table.Columns) || table.Columns[next] != column) &&
				!slices.Contains(table.Columns, column) {
				table.Columns = append(table.Columns, column)
			}
			next++
		}
		for _, part := range row.Key {
			use(part.Column)
		}
		for cell := range row.Cells {
			use(cell.Column)
		}
	}
	return tables, nil
}

func withColumn(columns []tideline.Column, column tideline.Column) []tideline.Column {
	if slices.ContainsFunc(columns, named(column.Name)) {
		return columns
	}
	return append(columns, column)
}
