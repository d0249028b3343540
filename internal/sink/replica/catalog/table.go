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

	database  Database
	byName    map[string]*Column
	described time.Time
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

// Place returns the column that stores a source column, or why there is none.
func (t *Table) Place(source tideline.Column) (*Column, error) {
	if err := replica.CheckType(t.Name, source); err != nil {
		return nil, err
	}
	column := t.Column(source.Name)
	if column == nil {
		return nil, sink.NeedsOperator(nil, "column %q of table %q is missing in the target; add it, and delivery resumes by itself", source.Name, t.Name)
	}
	if !t.database.Holds(column, source.Type) {
		return nil, sink.NeedsOperator(nil, "column %q of table %q has type %q in the target, which cannot hold %s; change its type",
			source.Name, t.Name, column.Type, source.Type)
	}
	return column, nil
}

// missing returns the columns that the table lacks and could be given.
func (t *Table) missing(columns []tideline.Column) []tideline.Column {
	return slices.DeleteFunc(slices.Clone(columns), func(c tideline.Column) bool {
		return !replica.Known(c.Type) || t.Column(c.Name) != nil
	})
}

// accepts says why the table cannot take the source's rows, columns to add apart.
func (t *Table) accepts(source schema.Table, allowConstraints bool) error {
	if len(t.Couplings) > 0 && !allowConstraints {
		return sink.NeedsOperator(nil, "target table %q has %s, which can undo or block a correct write; drop that, or set sink.allowConstraints",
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
		return sink.NeedsOperator(nil, "the primary key of target table %q must have the columns %q; change it, or use sink.rename", t.Name, source.PrimaryKey)
	}
	for _, column := range source.Columns {
		if replica.Known(column.Type) && t.Column(column.Name) != nil {
			if _, err := t.Place(column); err != nil {
				return err
			}
		}
	}
	return nil
}

// needs returns the key and columns that rows use, by target table.
func needs(rows []*replica.Row) (map[string]*schema.Table, error) {
	tables := make(map[string]*schema.Table)
	for _, row := range rows {
		table := tables[row.Target]
		if table == nil {
			table = &schema.Table{Name: row.Table}
			tables[row.Target] = table
			for _, part := range row.Key {
				if err := replica.CheckType(row.Table, part.Column); err != nil {
					return nil, err
				}
				table.Columns = append(table.Columns, part.Column)
				table.PrimaryKey = append(table.PrimaryKey, part.Name)
			}
		}
		if !slices.EqualFunc(row.Key, table.PrimaryKey, func(p tideline.KeyPart, name string) bool { return p.Name == name }) {
			return nil, sink.BadChange(nil, "changes for target table %q have different primary keys", row.Target)
		}
		for cell := range row.Cells {
			table.Columns = withColumn(table.Columns, cell.Column)
		}
	}
	return tables, nil
}

func withColumn(columns []tideline.Column, column tideline.Column) []tideline.Column {
	if slices.ContainsFunc(columns, func(c tideline.Column) bool { return c.Name == column.Name }) {
		return columns
	}
	return append(columns, column)
}
