package drift

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/source"
)

// The fields that name tables.
const (
	includeField = "source.tables.include"
	excludeField = "source.tables.exclude"
	columnsField = "source.columns"
	whereField   = "source.where"
	whenField    = "source.when"
	maskField    = "source.mask"
)

// A Name is a source table, or a column of one, that a field of the settings mentions.
type Name struct {
	Field  string `json:"field,omitempty"`
	Table  string `json:"table"`
	Column string `json:"column,omitempty"`
}

func (n Name) String() string {
	if n.Column == "" {
		return fmt.Sprintf("table %q", n.Table)
	}
	return fmt.Sprintf("column %q of table %q", n.Column, n.Table)
}

// Names lists the names in the settings, but for those inside expressions. A
// table comes before its columns.
func Names(settings tideline.Pipeline) (names []Name) {
	tables := func(field string, tables ...string) {
		for _, table := range tables {
			names = append(names, Name{Field: field, Table: table})
		}
	}
	columns := func(field, table string, columns []string) {
		for _, column := range columns {
			names = append(names, Name{field, table, column})
		}
	}
	config := settings.Source
	tables(includeField, config.Tables.Include...)
	tables(excludeField, config.Tables.Exclude...)
	for _, table := range sortedKeys(config.Columns) {
		tables(columnsField, table)
		columns(columnsField+"."+table+".include", table, config.Columns[table].Include)
		columns(columnsField+"."+table+".exclude", table, config.Columns[table].Exclude)
	}
	tables(whereField, sortedKeys(config.Where)...)
	tables(whenField, sortedKeys(config.When)...)
	for _, table := range sortedKeys(config.Mask) {
		tables(maskField, table)
		columns(maskField+"."+table, table, sortedKeys(schema.MasksByColumn(config.Mask[table])))
	}
	tables("sink.rename", sortedKeys(settings.Sink.Rename)...)
	tables("sink.keyOrder", sortedKeys(settings.Sink.KeyOrder)...)
	return names
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

// entry finds a table's or column's entry, in any letter case.
func entry[V any](m map[string]V, name string) (value V, found bool) {
	value, found = m[name]
	if found {
		return value, true
	}
	for key, value := range m {
		if strings.EqualFold(key, name) {
			return value, true
		}
	}
	return value, false
}

// masksOf returns a table's masks by column.
func masksOf(config tideline.Source, table string) (masks map[string]tideline.Mask, found bool) {
	masks, found = entry(config.Mask, table)
	return schema.MasksByColumn(masks), found
}

// unwatched returns the names that the stream does not watch. A table stands
// for its columns.
func unwatched(names []Name, outline source.Outline) []Name {
	return slices.DeleteFunc(slices.Clone(names), func(n Name) bool {
		table, _ := entry(outline.Tables, n.Table)
		if n.Column == "" {
			return len(table.Watched) > 0
		}
		return len(table.Watched) == 0 || schema.Among(table.Watched, n.Column)
	})
}

// A lookout knows which of the names that keep data back are gone from the
// database, so that their data may have another name by now.
type lookout struct {
	config    tideline.Source
	selection schema.Selection
	vanished  []Name
}

func newLookout(settings tideline.Pipeline, outline source.Outline) lookout {
	l := lookout{config: settings.Source, selection: schema.Select(settings.Source)}
	for _, n := range Names(settings) {
		table, exists := entry(outline.Tables, n.Table)
		gone := n.Column == "" && !exists || n.Column != "" && exists && !schema.Among(table.Columns, n.Column)
		if gone && keepsBack(settings.Source, n) {
			l.vanished = append(l.vanished, n)
		}
	}
	return l
}

// keepsBack is false of an exclusion beside an include list, which lets no new name pass.
func keepsBack(config tideline.Source, n Name) bool {
	switch n.Field {
	case excludeField:
		return len(config.Tables.Include) == 0
	case columnsField + "." + n.Table + ".exclude":
		return len(config.Columns[n.Table].Include) == 0
	default:
		return slices.Contains([]string{columnsField, whereField, maskField, maskField + "." + n.Table}, n.Field)
	}
}

// suspect returns the vanished name whose data a new table, or a new column if
// one is given, may hold. One that the settings treat alike is no danger.
func (l lookout) suspect(table, column string) (Name, bool) {
	if !l.selection.Table(table) || column != "" && !l.selection.Column(table, column) {
		return Name{}, false
	}
	if column != "" && withholdsIfNew(l.config, table, column) {
		return Name{}, false
	}
	_, hasColumns := entry(l.config.Columns, table)
	_, hasWhere := entry(l.config.Where, table)
	masks, hasMasks := masksOf(l.config, table)
	_, masked := entry(masks, column)
	alike := map[string]bool{columnsField: hasColumns, whereField: hasWhere, maskField: hasMasks}
	for _, n := range l.vanished {
		if column == "" && n.Column == "" && !alike[n.Field] ||
			column != "" && n.Column != "" && strings.EqualFold(n.Table, table) && !masked {
			return n, true
		}
	}
	return Name{}, false
}

// An Exposure is a new name that may hold the data of a vanished one.
type Exposure struct {
	New      Name `json:"new"`
	Vanished Name `json:"vanished"`
}

func (e Exposure) String() string {
	return fmt.Sprintf(
		"%s names %s, which the source no longer has, and the new %s may hold its data, so that is not delivered. "+
			"If it does, give the new name the same setting; if not, "+
			"remove the old name. Then run `tideline apply FILE`",
		e.Vanished.Field, e.Vanished, e.New)
}
