package replica

import (
	"strings"

	"github.com/tideline-cdc/tideline/internal/sink"
)

// Rename maps source tables to target names.
type Rename map[string]string

// Target returns the replica's name for a table. Letter case does not matter
// in the source's name, as in Spanner.
func (r Rename) Target(table string) string {
	if target, ok := r[table]; ok {
		return target
	}
	for source, target := range r {
		if strings.EqualFold(source, table) {
			return target
		}
	}
	return table
}

// Check refuses a delivered table whose place in the target another has been given.
func (r Rename) Check(table string) error {
	// PostgreSQL takes a name with and without its default schema for the same.
	bare := func(name string) string { return strings.TrimPrefix(strings.ToLower(name), "public.") }
	own := bare(r.Target(table))
	for source, target := range r {
		if !strings.EqualFold(source, table) && bare(target) == own {
			return sink.NeedsOperator(nil, "sink.rename: tables %q and %q would overwrite each other's rows in %q; rename or exclude one", source, table, target)
		}
	}
	return nil
}
