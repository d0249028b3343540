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

// This file keeps back a column that is added to a table with a mask, since whoever
// wrote the mask has not seen it. The columns that the table had when it got its
// mask are cleared, and so is any that the settings name. Only those are read, as
// by an include list, so nobody has to notice a new column for it to be withheld.

// Withhold has the database, which was opened with these settings, deliver only the
// cleared columns of the tables with a mask. The stream must then be read by
// [source.Database.Config]. It fails if the baseline is from before such a mask.
func (b Baseline) Withhold(db *source.Database, config tideline.Source) error {
	if len(config.Mask) == 0 || config.NewColumns == tideline.NewColumnsPass {
		return nil
	}
	filters := make(map[string]tideline.Filter)
	maps.Copy(filters, config.Columns)
	for table := range config.Mask {
		name := spelling(b.Tables, table)
		t := b.Tables[name]
		if t.Form.Mask == "" {
			return fmt.Errorf("the columns of table %s, which has a mask, "+
				"have yet to be recorded; a worker does that in a moment", table)
		}
		key := spelling(filters, table)
		filter := filters[key]
		if len(filter.Include) > 0 { // it lets no new column through as it is
			continue
		}
		known := slices.DeleteFunc(slices.Concat(t.Watched, t.Former), func(column string) bool {
			return !b.clears(name, column)
		})
		filter.Include = append(known, sortedKeys(schema.MasksByColumn(config.Mask[table]))...)
		filters[key] = filter
	}
	db.SetColumns(filters)
	return nil
}

// spelling returns the map's key for a name in any letter case, or else the name.
func spelling[V any](m map[string]V, name string) string {
	if _, found := m[name]; found {
		return name
	}
	for key := range m {
		if strings.EqualFold(key, name) {
			return key
		}
	}
	return name
}

func (b Baseline) clears(table, column string) bool {
	return b.trusts(table, column) && !slices.Contains(b.Tables[table].Withheld, column)
}

// withholdsIfNew reports whether a column is delivered only if it is cleared.
func withholdsIfNew(config tideline.Source, table, column string) bool {
	masks, hasMasks := masksOf(config, table)
	if !hasMasks || config.NewColumns == tideline.NewColumnsPass {
		return false
	}
	_, named := entry(masks, column)
	filter, _ := entry(config.Columns, table)
	return !named && len(filter.Include) == 0 && !schema.Among(filter.Exclude, column)
}

// withheld returns a table's columns that are not cleared.
func (r *review) withheld(table string, now source.TableOutline) (columns []string) {
	if _, hasMasks := entry(r.settings.Source.Mask, table); !hasMasks {
		return nil
	}
	known := spelling(r.last.Tables, table)
	if r.last.Tables[known].Form.Mask == "" { // the mask was written for these very columns
		return nil
	}
	for _, column := range now.Watched {
		if !slices.Contains(now.Key, column) && !r.last.clears(known, column) &&
			withholdsIfNew(r.settings.Source, table, column) {
			columns = append(columns, column)
		}
	}
	return columns
}

// rememberMasked gives each table with a mask an entry, however long it has been
// gone. Otherwise one that came back would have all its columns cleared.
func (r *review) rememberMasked(tables map[string]Table) {
	for masked := range r.settings.Source.Mask {
		known := spelling(r.last.Tables, masked)
		if now := spelling(r.outline.Tables, masked); len(r.outline.Tables[now].Watched) > 0 {
			if known != now {
				delete(tables, known)
			}
			continue
		}
		t, remembered := tables[known]
		if !remembered {
			t = Table{Left: r.outline.At, Dropped: true}
		}
		t.Form.Mask = r.form(known).Mask
		tables[known] = t
	}
}

func withheldText(table string, columns []string) string {
	const named = 5
	what := fmt.Sprintf("column %s of table %s is", columns[0], table)
	if len(columns) > named {
		what = fmt.Sprintf("%d columns of table %s, such as %s, are",
			len(columns), table, strings.Join(columns[:named], ", "))
	} else if len(columns) > 1 {
		what = fmt.Sprintf("columns %s of table %s are", strings.Join(columns, ", "), table)
	}
	return fmt.Sprintf("%s new and withheld, since the table has a mask; the other columns are delivered. "+
		"Add `%s: pass`, or a mask, to source.mask.%s, and run `tideline apply FILE`", what, columns[0], table)
}
