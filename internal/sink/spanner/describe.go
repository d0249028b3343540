package spanner

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// describeTable works in both dialects. It is one query so that it sees one
// version of the schema. $1 is the schema and $2 the table, in lower case. The
// tables in constraint_table_usage are those that foreign keys refer to.
const describeTable = `
SELECT 'table' AS kind, table_name AS name, table_schema AS detail, '' AS is_nullable, '' AS is_generated,
  COALESCE(parent_table_name, '') AS more, 0 AS place
FROM information_schema.tables WHERE LOWER(table_schema) = $1 AND LOWER(table_name) = $2
UNION ALL SELECT 'column', column_name, spanner_type, is_nullable, is_generated,
  CASE WHEN column_default IS NULL THEN '' ELSE 'default' END, ordinal_position
FROM information_schema.columns WHERE LOWER(table_schema) = $1 AND LOWER(table_name) = $2
UNION ALL SELECT 'key', column_name, '', '', '', '', ordinal_position
FROM information_schema.index_columns WHERE LOWER(table_schema) = $1 AND LOWER(table_name) = $2
  AND index_name = 'PRIMARY_KEY'
UNION ALL SELECT 'unique index', index_name, '', '', '', '', 0
FROM information_schema.indexes WHERE LOWER(table_schema) = $1 AND LOWER(table_name) = $2 AND index_type = 'INDEX'
  AND is_unique = $true
UNION ALL SELECT 'the interleaving declared on table', table_name, '', '', '', '', 0
FROM information_schema.tables WHERE LOWER(table_schema) = $1
  AND (LOWER(table_name) = $2 OR LOWER(parent_table_name) = $2)
  AND (on_delete_action = 'CASCADE' OR on_delete_action = 'NO ACTION')
UNION ALL SELECT 'foreign key', c.constraint_name, '', '', '', '', 0
FROM information_schema.table_constraints c
JOIN information_schema.constraint_table_usage u ON u.constraint_schema = c.constraint_schema
  AND u.constraint_name = c.constraint_name
WHERE c.constraint_type = 'FOREIGN KEY' AND c.enforced = 'YES'
  AND (LOWER(c.table_schema) = $1 AND LOWER(c.table_name) = $2 OR LOWER(u.table_schema) = $1
    AND LOWER(u.table_name) = $2)
ORDER BY place, name`

func (c *connection) defaultSchema() string {
	if c.dialect == schema.PostgreSQL {
		return "public"
	}
	return ""
}

// spell returns the database's spelling of a name, which may have a schema in front.
func (c *connection) spell(name string) string {
	if c.dialect != schema.PostgreSQL {
		return name
	}
	if namespace, short, qualified := strings.Cut(name, "."); qualified {
		return catalog.Shorten(namespace) + "." + catalog.Shorten(short)
	}
	return catalog.Shorten(name)
}

// deletedAtColumn stands for [replica.DeletedAt], since Spanner's names start with a letter.
const deletedAtColumn = "tideline_deleted_at"

// column returns the database's name for a source column.
func (c *connection) column(name string) string {
	if name == replica.DeletedAt.Name {
		return deletedAtColumn
	}
	return c.spell(name)
}

// stored returns the whole name of a table that the information schema lists.
func (c *connection) stored(namespace, table string) string {
	if table == "" || namespace == c.defaultSchema() || strings.Contains(table, ".") {
		return table
	}
	return namespace + "." + table
}

// list runs a query about a table, and returns each value as text.
func (c *connection) list(ctx context.Context, query, table string) ([][]string, error) {
	if c.dialect == schema.PostgreSQL {
		query = strings.ReplaceAll(query, "$true", "'YES'")
	} else {
		query = strings.NewReplacer("$true", "TRUE", "$", "@p").Replace(query)
	}
	namespace, short, qualified := strings.Cut(strings.ToLower(c.spell(table)), ".")
	if !qualified {
		namespace, short = c.defaultSchema(), namespace
	}
	var rows [][]string
	statement := spanner.Statement{SQL: query, Params: map[string]any{"p1": namespace, "p2": short}}
	err := c.Single().Query(ctx, statement).Do(func(row *spanner.Row) error {
		texts := make([]string, row.Size())
		for i := range texts {
			texts[i] = row.ColumnValue(i).GetStringValue()
		}
		rows = append(rows, texts)
		return nil
	})
	return rows, err
}

func (d *database) Describe(ctx context.Context, name string) (table *catalog.Table, err error) {
	c, err := d.connect(ctx)
	if err == nil {
		table, err = c.describe(ctx, name)
	}
	if table != nil && len(table.Couplings) > 0 {
		err = d.describeCascades(ctx, c, table)
	}
	if status.Code(err) == codes.NotFound {
		d.retire(c)
		if !d.fixed {
			return nil, nil
		}
	}
	if err != nil {
		return nil, d.ClassifyCheck(err)
	}
	return table, nil
}

func (d *database) describeCascades(ctx context.Context, c *connection, table *catalog.Table) error {
	links, err := c.Links(ctx, c.dialect, table.Stored)
	for _, link := range links {
		if !link.Cascades || link.Parent != table.Stored && link.Child != table.Stored {
			continue
		}
		name := "an interleaving"
		if link.Name != "" {
			name = fmt.Sprintf("foreign key %q", link.Name)
		}
		table.Cascades = append(table.Cascades, catalog.Cascade{
			Name: name, Parent: c.end(link.Parent), Child: c.end(link.Child), Columns: link.Columns,
		})
		outsideKey := func(column string) bool { return !slices.Contains(table.KeyOrder, column) }
		if d.judgesCascades && link.Parent == table.Stored && slices.ContainsFunc(link.ParentColumns, outsideKey) {
			table.Refusals = append(table.Refusals, fmt.Sprintf(catalog.OffKeyCascade, link.Name))
		}
	}
	return err
}

func (c *connection) end(stored string) catalog.End {
	return catalog.End{Name: stored, Is: func(target string) bool {
		return replica.Place(c.spell(target)) == replica.Place(stored)
	}}
}

func (c *connection) describe(ctx context.Context, name string) (*catalog.Table, error) {
	rows, err := c.list(ctx, describeTable, name)
	if err != nil || len(rows) == 0 {
		return nil, err
	}
	table := &catalog.Table{ColumnName: c.column}
	for _, row := range rows {
		switch kind, name, detail := row[0], row[1], row[2]; kind {
		case "table":
			table.Stored, table.Parent = c.stored(detail, name), c.stored(detail, row[5])
		case "column":
			table.Columns = append(table.Columns, catalog.Column{
				Name:      name,
				Type:      string(parseType(c.dialect, detail)),
				Scale:     -1,
				Nullable:  row[3] == "YES",
				Generated: row[4] == "ALWAYS",
				Required:  row[3] != "YES" && row[4] != "ALWAYS" && row[5] == "", Defaulted: row[5] != "",
			})
		case "key":
			table.KeyOrder = append(table.KeyOrder, name)
		default:
			table.Couplings = append(table.Couplings, fmt.Sprintf("%s %q", kind, name))
		}
	}
	for i, column := range table.Columns {
		table.Columns[i].Key = slices.Contains(table.KeyOrder, column.Name)
	}
	return table, nil
}
