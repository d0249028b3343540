package replica

import (
	"maps"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// Rename maps source tables to target names.
type Rename map[string]string

// Target returns the replica's name for a table.
func (r Rename) Target(table string) string {
	if target, ok := r.Find(table); ok {
		return target
	}
	return table
}

// Find returns a table's new name, if it has one. Letter case does not matter
// in the source's name, as in Spanner.
func (r Rename) Find(table string) (string, bool) {
	if target, ok := r[table]; ok {
		return target, true
	}
	for source, target := range r {
		if strings.EqualFold(source, table) {
			return target, true
		}
	}
	return "", false
}

// Places reports whether either name of a table that the source has renamed is given a place.
func (r Rename) Places(renamed schema.Rename) bool {
	_, before := r.Find(renamed.From)
	_, after := r.Find(renamed.To)
	return before || after
}

// Delivered leaves out the tables that a source's filters exclude, since they
// take no place in the target.
func (r Rename) Delivered(source tideline.Source) Rename {
	selection, kept := schema.Select(source), maps.Clone(r)
	maps.DeleteFunc(kept, func(table, _ string) bool { return !selection.Table(table) })
	return kept
}

// Check refuses a delivered table whose place in the target another has been given.
func (r Rename) Check(table string) error {
	own := Place(r.Target(table))
	for source, target := range r {
		if !strings.EqualFold(source, table) && Place(target) == own {
			return sink.InTable(table, sink.NeedsOperator(nil,
				"sink.rename: tables %q and %q would overwrite each other's rows in %q; rename or exclude one",
				source, table, target))
		}
	}
	return nil
}

// Place is the same for two target names that some target takes for one table.
// PostgreSQL does so with and without its default schema.
func Place(name string) string { return strings.TrimPrefix(strings.ToLower(name), "public.") }
