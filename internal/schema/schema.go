// Package schema describes source tables, and decides which of their rows and
// columns a pipeline delivers. It does no I/O.
package schema

import (
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
)

// A Table is a source table, cut to the columns that a pipeline delivers.
type Table struct {
	// Name is as in [tideline.Change.Table].
	Name string
	// Columns are in the table's order, and include the key's.
	Columns []tideline.Column
	// PrimaryKey names the key columns in the order of the primary key, which
	// can differ from their order in Columns and so in a [tideline.Key].
	PrimaryKey []string
	// Descending names the key columns that sort downwards.
	Descending []string `json:",omitempty"`
	// References names the other delivered tables that this one is interleaved
	// in or has a foreign key to, in order of name.
	References []string `json:",omitempty"`
	// Reads are the columns that the table's row filter reads, delivered or not.
	Reads []tideline.Column `json:",omitempty"`
	// Filling names the new columns that Spanner is still giving their default.
	// The stream has them already, but they cannot be read, and are not in Columns.
	Filling []string `json:",omitempty"`
}

// IsKey reports whether the column is part of the primary key.
func (t Table) IsKey(column string) bool { return slices.Contains(t.PrimaryKey, column) }

// ColumnNames returns the names of Columns.
func (t Table) ColumnNames() []string {
	names := make([]string, len(t.Columns))
	for i, column := range t.Columns {
		names[i] = column.Name
	}
	return names
}

// KeyColumns returns the key columns in the order of a [tideline.Key].
func (t Table) KeyColumns() []tideline.Column {
	return slices.DeleteFunc(slices.Clone(t.Columns), func(c tideline.Column) bool { return !t.IsKey(c.Name) })
}

// VersionsTable is where the SQL replicas keep each key's version.
const VersionsTable = "tideline_versions"

// ProgressTable is where they keep how far each pipeline has come.
const ProgressTable = "tideline_progress"

// Delivering one of these would make every delivery cause another.
var ownTables = []string{
	"TidelineSchema", "TidelinePipelines", "TidelinePartitions",
	"TidelineKeys", "TidelineQueue", "TidelineDeadLetters",
	"TidelineShards", "TidelineKeyLists", "TidelineFacts", VersionsTable, ProgressTable,
}

// A Selection is the tables and columns that a pipeline delivers. The zero
// Selection passes everything but Tideline's own tables.
type Selection struct {
	tables  tideline.Filter
	columns map[string]tideline.Filter
}

// Select returns the selection that a source's filters describe.
func Select(source tideline.Source) Selection {
	columns := make(map[string]tideline.Filter, len(source.Columns))
	for table, filter := range source.Columns {
		columns[strings.ToLower(table)] = filter
	}
	return Selection{tables: source.Tables, columns: columns}
}

// Table reports whether the table is delivered.
func (s Selection) Table(name string) bool {
	return !Among(ownTables, name) && passes(s.tables, name)
}

// Column reports whether a non-key column is delivered.
func (s Selection) Column(table, name string) bool {
	return passes(s.columns[strings.ToLower(table)], name)
}

func passes(f tideline.Filter, name string) bool {
	return (len(f.Include) == 0 || Among(f.Include, name)) && !Among(f.Exclude, name)
}

// Among reports whether a name is in a list, in any letter case.
func Among(names []string, name string) bool {
	return slices.ContainsFunc(names, func(n string) bool { return strings.EqualFold(n, name) })
}
