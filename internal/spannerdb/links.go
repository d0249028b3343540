package spannerdb

import (
	"context"
	"fmt"
	"strings"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// describeLinks has a row for each column of a link, and works in both dialects. An
// interleaving has no name, and is over the parent's key. One without an action is not enforced.
const describeLinks = `
SELECT name, child_schema, child_table, parent_schema, parent_table, action_name, child_column, parent_column FROM (
  SELECT r.constraint_name AS name, k.table_schema AS child_schema, k.table_name AS child_table,
    p.table_schema AS parent_schema, p.table_name AS parent_table, r.delete_rule AS action_name,
    k.column_name AS child_column, p.column_name AS parent_column, k.ordinal_position AS place
  FROM information_schema.referential_constraints r
  JOIN information_schema.table_constraints c
    ON c.constraint_schema = r.constraint_schema AND c.constraint_name = r.constraint_name
  JOIN information_schema.key_column_usage k
    ON k.constraint_schema = r.constraint_schema AND k.constraint_name = r.constraint_name
  JOIN information_schema.key_column_usage p ON p.constraint_schema = r.unique_constraint_schema
    AND p.constraint_name = r.unique_constraint_name AND p.ordinal_position = k.position_in_unique_constraint
  WHERE c.enforced = 'YES'
  UNION ALL
  SELECT '', t.table_schema, t.table_name, p.table_schema, p.table_name, t.on_delete_action,
    p.column_name, p.column_name, p.ordinal_position
  FROM information_schema.tables t
  JOIN information_schema.index_columns p ON p.table_schema = t.table_schema AND p.table_name = t.parent_table_name
  WHERE p.index_name = 'PRIMARY_KEY' AND (t.on_delete_action = 'CASCADE' OR t.on_delete_action = 'NO ACTION')
) AS links
WHERE @p1 = '' OR LOWER(child_table) = @p1 OR LOWER(parent_table) = @p1
ORDER BY child_schema, child_table, name, place`

// Links returns the enforced foreign keys and interleavings. If table is not
// empty, it returns only those from or to a table of that name, in any schema.
func (db *DB) Links(ctx context.Context, dialect schema.Dialect, table string) ([]schema.Link, error) {
	statement := spanner.NewStatement(describeLinks)
	if dialect == schema.PostgreSQL {
		statement.SQL = strings.ReplaceAll(statement.SQL, "@p", "$")
	}
	statement.Params["p1"] = strings.ToLower(table[strings.LastIndexByte(table, '.')+1:])
	var links []schema.Link
	err := db.Single().Query(ctx, statement).Do(func(row *spanner.Row) error {
		var name, childSchema, child, parentSchema, parent, action, column, parentColumn string
		err := row.Columns(&name, &childSchema, &child, &parentSchema, &parent, &action, &column, &parentColumn)
		if err != nil {
			return err
		}
		child, parent = qualify(dialect, childSchema, child), qualify(dialect, parentSchema, parent)
		if n := len(links); n == 0 || links[n-1].Child != child || links[n-1].Name != name {
			links = append(links, schema.Link{Name: name, Child: child, Parent: parent, Cascades: action == "CASCADE"})
		}
		link := &links[len(links)-1]
		link.Columns = append(link.Columns, column)
		link.ParentColumns = append(link.ParentColumns, parentColumn)
		return nil
	})
	if err == nil && len(links) > 0 && OnEmulator() {
		err = db.findCascades(ctx, links)
	}
	return links, err
}

var unquoted = strings.NewReplacer(" ", "", "`", "", `"`, "")

// findCascades goes by the schema's statements, since the emulator's
// information schema says NO ACTION of every foreign key.
func (db *DB) findCascades(ctx context.Context, links []schema.Link) error {
	admin, err := Admin(ctx)
	if err != nil {
		return err
	}
	defer admin.Close()
	ddl, err := admin.GetDatabaseDdl(ctx, &databasepb.GetDatabaseDdlRequest{Database: db.DatabaseName()})
	for _, statement := range ddl.GetStatements() {
		statement = unquoted.Replace(statement)
		for i, link := range links {
			clause := fmt.Sprintf("FOREIGNKEY(%s)REFERENCES%s(%s)ONDELETECASCADE",
				strings.Join(link.Columns, ","), link.Parent, strings.Join(link.ParentColumns, ","))
			if link.Name != "" && strings.HasPrefix(statement, "CREATETABLE"+link.Child+"(") &&
				strings.Contains(statement, clause) {
				links[i].Cascades = true
			}
		}
	}
	return err
}

// qualify names a table as a change stream does, without the default schema.
func qualify(d schema.Dialect, namespace, table string) string {
	if namespace == "" || namespace == "public" && d == schema.PostgreSQL {
		return table
	}
	return namespace + "." + table
}
