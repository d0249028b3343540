package drift

import (
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// A likeness says which changes under a table's name could as well be of another
// table, whose data would then get out.
type likeness struct {
	// columns are those of all such tables.
	columns map[string]bool
	// twin is true if one has the very same columns, so that the schema would not show a swap.
	twin bool
}

func (l likeness) fits(columns []tideline.Column) bool {
	return l.columns != nil && !slices.ContainsFunc(columns, func(c tideline.Column) bool { return !l.columns[c.Name] })
}

// likenesses are by table. Any other change of a renamed table has a column that is
// new to its name, which the [Guard] notices, or holds nothing that is kept back.
func (r *review) likenesses(tables map[string]Table) map[string]likeness {
	byKey := make(map[string][]string)
	for name, t := range tables {
		if len(t.Watched) > 0 {
			key := strings.Join(t.Key, ",")
			byKey[key] = append(byKey[key], name)
		}
	}
	found := make(map[string]likeness)
	for from, guarded := range tables {
		if len(guarded.Watched) == 0 || !r.guards(from) {
			continue
		}
		for _, to := range byKey[strings.Join(guarded.Key, ",")] {
			t := tables[to]
			if to == from || !r.selection.Table(to) {
				continue
			}
			l := r.leak(Move{From: from, To: to, Withheld: guarded.Withheld})
			switch {
			case !l.broad &&
				!slices.ContainsFunc(l.columns, func(column string) bool { return schema.Among(t.Watched, column) }):
			case slices.Equal(t.Watched, guarded.Watched):
				found[to] = likeness{found[to].columns, true}
				found[from] = likeness{found[from].columns, true}
			default:
				found[to] = found[to].with(guarded.Watched)
			}
		}
	}
	return found
}

func (l likeness) with(columns []string) likeness {
	if l.columns == nil {
		l.columns = make(map[string]bool)
	}
	for _, column := range columns {
		l.columns[column] = true
	}
	return l
}

// guards reports whether the settings keep back anything of a table.
func (r *review) guards(table string) bool {
	config := r.settings.Source
	_, hasColumns := entry(config.Columns, table)
	_, hasWhere := entry(config.Where, table)
	_, hasMasks := entry(config.Mask, table)
	return hasColumns || hasWhere || hasMasks || !r.selection.Table(table)
}

// guardsAny reports whether the settings keep back anything at all.
func guardsAny(config tideline.Source) bool {
	return len(config.Tables.Include)+len(config.Tables.Exclude)+
		len(config.Columns)+len(config.Where)+len(config.Mask) > 0
}
