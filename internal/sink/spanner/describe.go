package spanner

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// The queries work in both dialects. $1 is the schema and $2 the table.
const (
	findTable = `SELECT table_schema, table_name FROM information_schema.tables
WHERE LOWER(table_schema) = LOWER($1) AND LOWER(table_name) = LOWER($2)`

	listColumns = `SELECT column_name, spanner_type, is_nullable, is_generated FROM information_schema.columns
WHERE table_schema = $1 AND table_name = $2 ORDER BY ordinal_position`

	listKey = `SELECT column_name FROM information_schema.index_columns
WHERE table_schema = $1 AND table_name = $2 AND index_name = 'PRIMARY_KEY' ORDER BY ordinal_position`

	// The tables in constraint_table_usage are those that foreign keys refer to.
	listCouplings = `SELECT 'unique index', index_name FROM information_schema.indexes
WHERE table_schema = $1 AND table_name = $2 AND index_type = 'INDEX' AND CAST(is_unique AS $text) IN ('true', 'YES')
UNION ALL SELECT 'interleaving of table', table_name FROM information_schema.tables
WHERE table_schema = $1 AND (table_name = $2 OR parent_table_name = $2) AND on_delete_action IN ('CASCADE', 'NO ACTION')
UNION ALL SELECT 'foreign key', c.constraint_name FROM information_schema.table_constraints c
JOIN information_schema.constraint_table_usage u ON u.constraint_schema = c.constraint_schema AND u.constraint_name = c.constraint_name
WHERE c.constraint_type = 'FOREIGN KEY' AND c.enforced = 'YES'
AND (c.table_schema = $1 AND c.table_name = $2 OR u.table_schema = $1 AND u.table_name = $2)`
)

func (c *connection) defaultSchema() string {
	if c.dialect == spannerdb.PostgreSQL {
		return "public"
	}
	return ""
}

// list runs a query whose columns are all text.
func (c *connection) list(ctx context.Context, tx *spanner.ReadOnlyTransaction, query, namespace, table string) ([][]string, error) {
	if c.dialect == spannerdb.PostgreSQL {
		query = strings.ReplaceAll(query, "$text", "varchar")
	} else {
		query = strings.NewReplacer("$text", "STRING", "$", "@p").Replace(query)
	}
	var rows [][]string
	statement := spanner.Statement{SQL: query, Params: map[string]any{"p1": namespace, "p2": table}}
	err := tx.Query(ctx, statement).Do(func(row *spanner.Row) error {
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
	if status.Code(err) == codes.NotFound {
		d.retire(c)
		if !d.fixed {
			return nil, nil
		}
	}
	return table, d.ClassifyCheck(err)
}

func (c *connection) describe(ctx context.Context, name string) (*catalog.Table, error) {
	tx := c.ReadOnlyTransaction()
	defer tx.Close()
	namespace, short, qualified := strings.Cut(name, ".")
	if !qualified {
		namespace, short = c.defaultSchema(), name
	}
	found, err := c.list(ctx, tx, findTable, namespace, short)
	if err != nil || len(found) == 0 {
		return nil, err
	}
	namespace, short = found[0][0], found[0][1]
	var lists [3][][]string
	for i, query := range []string{listColumns, listKey, listCouplings} {
		if lists[i], err = c.list(ctx, tx, query, namespace, short); err != nil {
			return nil, err
		}
	}
	columns, key, couplings := lists[0], lists[1], lists[2]
	table := &catalog.Table{Stored: short, KeyOrder: slices.Concat(key...)}
	if namespace != c.defaultSchema() {
		table.Stored = namespace + "." + short
	}
	for _, row := range columns {
		table.Columns = append(table.Columns, catalog.Column{
			Name: row[0], Type: string(parseType(c.dialect, row[1])), Scale: -1,
			Key: slices.Contains(table.KeyOrder, row[0]), Nullable: row[2] == "YES", Generated: row[3] == "ALWAYS",
		})
	}
	for _, row := range couplings {
		table.Couplings = append(table.Couplings, fmt.Sprintf("%s %q", row[0], row[1]))
	}
	slices.Sort(table.Couplings)
	return table, nil
}
