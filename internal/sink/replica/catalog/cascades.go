package catalog

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// A Cascade is a foreign key or interleaving of the target that deletes or
// changes a row's children when the row is deleted.
//
// The stream brings every change that the source made to those children. So a
// cascade is harmless only where it is sure to find none left.
type Cascade struct {
	// Name is such as `foreign key "owned"`.
	Name          string
	Parent, Child End
	// Columns are the child's, as the target spells them.
	Columns []string
}

// An End is a table at one end of a cascade.
type End struct {
	Name string
	// Is reports whether the pipeline reaches the table's rows under a target name.
	Is func(target string) bool
}

// OffKeyCascade is the refusal of a foreign key, by name, that even whole transactions do not make safe.
const OffKeyCascade = "has foreign key %q, which cascades from columns outside the primary key, " +
	"and so could hit the children of a value's next owner; make it NO ACTION, or set sink.allowConstraints"

// relations are the source's delivered tables, and what ties its rows together.
type relations struct {
	tables []schema.Table
	links  []schema.Link
	read   time.Time
}

// inspect is [Catalog.Describe], with the refusals that depend on the source's other tables.
func (c *Catalog) inspect(ctx context.Context, name string) (*Table, error) {
	table, err := c.Describe(ctx, name)
	if table == nil || len(table.Cascades) == 0 {
		return table, err
	}
	source, err := c.sourceRelations(ctx)
	if err != nil {
		return nil, err
	}
	for _, cascade := range table.Cascades {
		if harm := c.harmOf(cascade, table, source); harm != "" {
			table.Refusals = append(table.Refusals, fmt.Sprintf("has %s, by which a delete in %q changes %q, %s",
				cascade.Name, cascade.Parent.Name, cascade.Child.Name, harm))
		}
	}
	return table, nil
}

// sourceRelations shares one answer among all the tables, for as long as a description lasts.
func (c *Catalog) sourceRelations(ctx context.Context) (*relations, error) {
	if known := c.relations.Load(); known != nil && time.Since(known.read) < maxAge {
		return known, nil
	}
	tables, err := c.sourceTables(ctx)
	if err != nil {
		return nil, err
	}
	links, err := c.source.Links(ctx)
	if err != nil {
		return nil, sink.Transient(err, "cannot read the source's foreign keys")
	}
	known := &relations{tables: tables, links: links, read: time.Now()}
	c.relations.Store(known)
	return known, nil
}

// harmOf says how a cascade could change rows that the source did not, and what to do. It returns "" if it cannot.
func (c *Catalog) harmOf(cascade Cascade, table *Table, source *relations) string {
	const remedy = "; make it ON DELETE NO ACTION, or set sink.allowConstraints"
	parent, child := c.deliveredAs(cascade.Parent, source), c.deliveredAs(cascade.Child, source)
	switch {
	case parent != nil && c.config.SoftDelete:
		return ""
	case parent != nil && filtersApart(parent, child):
		return "also when a row only stops matching source.where; " +
			"drop it, make it ON DELETE NO ACTION if the children leave with their parent, or set sink.softDelete"
	// A child that is not delivered is the target's own affair. Without whole
	// transactions every constraint is refused, unless the user answers for them.
	case child == nil || c.config.AllowConstraints || !c.transactional:
		return ""
	case parent == nil:
		return "though the pipeline does not deliver the former" + remedy
	case !source.enforcesLink(child.Name, parent.Name, cascade.Columns, table.ColumnName):
		return "though no constraint keeps the source from deleting a parent alone" + remedy
	default:
		return ""
	}
}

// deliveredAs returns the source table whose rows are at an end, or nil.
func (c *Catalog) deliveredAs(end End, source *relations) *schema.Table {
	for i, table := range source.tables {
		if end.Is(c.target(table)) {
			return &source.tables[i]
		}
	}
	return nil
}

// filtersApart reports whether a row filter can remove a parent and keep its
// children. Child is nil if it is not delivered. No row leaves a filter on its
// key, but a backfill removes those that a new one leaves out.
func filtersApart(parent, child *schema.Table) bool {
	if slices.ContainsFunc(parent.Reads, func(c tideline.Column) bool { return !parent.IsKey(c.Name) }) {
		return true
	}
	return len(parent.Reads) > 0 && child != nil && len(child.Reads) == 0
}

// enforcesLink reports whether the source enforces a link over just those of the target's columns.
func (r *relations) enforcesLink(child, parent string, columns []string, spell func(string) string) bool {
	unlisted := func(source string) bool {
		return !slices.ContainsFunc(columns, func(column string) bool {
			return strings.EqualFold(column, spell(source))
		})
	}
	return slices.ContainsFunc(r.links, func(link schema.Link) bool {
		return link.Child == child && link.Parent == parent &&
			len(link.Columns) == len(columns) && !slices.ContainsFunc(link.Columns, unlisted)
	})
}
