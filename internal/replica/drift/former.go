package drift

import (
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// checkFormerName refuses a change of a table that is gone and that no review has
// seen, if that may be an earlier name of one with stricter settings. A pipeline that
// starts in the past reads such changes, and no rename that it has seen explains them.
func (g *Guard) checkFormerName(table string, columns []tideline.Column, at time.Time) error {
	_, exists := entry(g.outline.Tables, table)
	if exists || g.baseline.trusts(table, "") || accepts(g.settings.Source, at) {
		return nil
	}
	r := review{settings: g.settings, selection: g.lookout.selection}
	for _, name := range sortedKeys(g.outline.Tables) {
		l := r.leak(Move{From: name, To: table})
		leaks := func(c tideline.Column) bool { return schema.Among(l.columns, c.Name) }
		isForeign := func(c tideline.Column) bool { return !schema.Among(g.outline.Tables[name].Columns, c.Name) }
		if slices.ContainsFunc(columns, leaks) || l.broad && !slices.ContainsFunc(columns, isForeign) {
			return &tideline.SinkError{Class: tideline.NeedsOperator, Table: table, Hint: fmt.Sprintf(
				"table %q is gone, and may be an earlier name of %q, "+
					"for which the file keeps back more, so it is not delivered. "+
					"If it is, delete the pipeline and start it after the rename; if not, "+
					"set `source.acceptRenamesUntil: %s` and run `tideline apply FILE`",
				table, name, g.outline.At.UTC().Format(time.RFC3339))}
		}
	}
	return nil
}
