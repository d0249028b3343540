package postgres

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

var systemColumns = []string{"tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"}

func quote(name string) string { return pgx.Identifier{name}.Sanitize() }

// splitName returns the target's spelling of a table's schema, if it has one, and name.
func splitName(name string) (namespace, table string) {
	if namespace, table, found := strings.Cut(name, "."); found {
		return catalog.Shorten(namespace), catalog.Shorten(table)
	}
	return "", catalog.Shorten(name)
}

// database implements [catalog.Database].
type database struct {
	pool *pgxpool.Pool
	// judgesCascades refuses the foreign keys that even whole transactions do not make safe.
	judgesCascades bool
	// allowedTriggers is sink.allowTriggers.
	allowedTriggers []string
	// policed is set once a table is seen to have row-level security for this user.
	policed atomic.Bool
}

func columnName(source string) string {
	if slices.Contains(systemColumns, source) {
		return catalog.WithDigest(source)
	}
	return catalog.Shorten(source)
}

func (*database) Accepts(column *catalog.Column, t tideline.Type) bool {
	_, isArray := t.Element()
	element, storesArray := strings.CutSuffix(column.Type, "[]")
	if element == timestampType && column.Scale < timestampDigits {
		return false
	}
	if replica.Scalar(t) == tideline.TypeString && (element == uuidType || column.Labels != nil || column.Caseless) {
		return isArray == storesArray && !strings.HasSuffix(element, "[]")
	}
	return isArray == storesArray && slices.Contains(typesFor(replica.Scalar(t)), element)
}

// first_ns is the earliest commit time in the write that set the version. It
// is a column because ON CONFLICT can test only the columns of the new row.
const createVersions = `
CREATE TABLE IF NOT EXISTS ` + schema.VersionsTable + ` (
  id bytea PRIMARY KEY, commit_ns bigint NOT NULL, first_ns bigint NOT NULL, applied text NOT NULL,
  deleted_at timestamptz
) WITH (fillfactor = 80);
CREATE INDEX IF NOT EXISTS tideline_versions_deleted ON ` +
	schema.VersionsTable + ` (deleted_at) WHERE deleted_at IS NOT NULL`

func (d *database) CreateVersions(ctx context.Context) error { return d.change(ctx, createVersions) }

// findPlace says whether a new table's schema is missing, and whether an index has its name.
const findPlace = `
SELECT $1 <> '' AND n.oid IS NULL, coalesce(n.nspname::text, ''), coalesce(c.oid::bigint, 0)
FROM (SELECT) one LEFT JOIN pg_namespace n ON n.nspname::text = coalesce(nullif($1, ''), current_schema())
  LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = $2::name AND ` + givesWay

func (d *database) Create(ctx context.Context, table schema.Table) error {
	namespace, name := splitName(table.Name)
	var lacksSchema bool
	var home string
	var index int64
	if err := d.pool.QueryRow(ctx, findPlace, namespace, name).Scan(&lacksSchema, &home, &index); err != nil {
		return classify(err)
	}
	var statements []string
	// Even with IF NOT EXISTS, CREATE SCHEMA needs a privilege on the database.
	if lacksSchema {
		statements = append(statements, "CREATE SCHEMA IF NOT EXISTS "+quote(namespace))
	}
	if index != 0 {
		// Every worker picks the same name, so one that comes second fails, and does not rename the new table.
		aside := catalog.WithDigest(fmt.Sprint(name, "_", index))
		statements = append(statements, "ALTER INDEX "+pgx.Identifier{home, name}.Sanitize()+" RENAME TO "+quote(aside))
	}
	definition := define("", table.Columns)
	if len(table.PrimaryKey) > 0 {
		definition += ", PRIMARY KEY (" + list(table.PrimaryKey, func(name string) string {
			return quote(columnName(name))
		}) + ")"
	}
	quoted := quote(name)
	if namespace != "" {
		quoted = quote(namespace) + "." + quoted
	}
	return d.change(ctx,
		strings.Join(append(statements, "CREATE TABLE IF NOT EXISTS "+quoted+" ("+definition+")"), "; "))
}

func (d *database) AddColumns(ctx context.Context, table *catalog.Table, columns []tideline.Column) error {
	return d.change(ctx, "ALTER TABLE "+table.Stored+" "+define("ADD COLUMN IF NOT EXISTS ", columns))
}

func (*database) AddColumnSQL(table *catalog.Table, column tideline.Column) string {
	return "ALTER TABLE " + table.Stored + " " + define("ADD COLUMN ", []tideline.Column{column})
}

func (*database) RetypeSQL(table *catalog.Table, column *catalog.Column, to tideline.Type) string {
	const format = "ALTER TABLE %s ALTER COLUMN %s TYPE %s USING %s(%[2]s, 'UTF8')"
	switch column.Type {
	case "bytea":
		return fmt.Sprintf(format, table.Stored, quote(column.Name), "text", "convert_from")
	case "text", "character varying":
		return fmt.Sprintf(format, table.Stored, quote(column.Name), typesFor(to)[0], "convert_to")
	default:
		return ""
	}
}

func (*database) RenameSQL(table *catalog.Table, name string) string {
	_, name = splitName(name)
	return "ALTER TABLE " + table.Stored + " RENAME TO " + quote(name)
}

func (d *database) Alter(ctx context.Context, statement string) error {
	return d.change(ctx, statement)
}

func define(prefix string, columns []tideline.Column) string {
	definitions := make([]string, len(columns))
	for i, column := range columns {
		definitions[i] = prefix + quote(columnName(column.Name)) + " " + typesFor(replica.Scalar(column.Type))[0]
		if _, isArray := column.Type.Element(); isArray {
			definitions[i] += "[]"
		}
	}
	return strings.Join(definitions, ", ")
}

// IF NOT EXISTS is not safe against a concurrent creator, hence the advisory
// lock, whose key is "tideline" in ASCII. The lock timeout keeps the target's
// readers from queueing for long behind an ALTER that is itself waiting.
const beforeChange = "SELECT pg_advisory_xact_lock(x'746964656c696e65'::bigint); SET LOCAL lock_timeout = '5s'; "

// change sends one message, which runs as one transaction, so a worker that
// freezes holds no lock. A failure leaves that transaction open, as [database.finish] wants it.
func (d *database) change(ctx context.Context, statements string) error {
	conn, err := d.pool.Acquire(ctx)
	if err != nil {
		return classify(err)
	}
	_, err = conn.Exec(ctx, "BEGIN; "+beforeChange+statements+"; COMMIT")
	d.finish(ctx, conn, err)
	const deadlock, duplicateTable = "40P01", "42P07"
	if hasCode(err, lockNotAvailable, deadlock, duplicateTable, duplicateKey) {
		return errors.Join(catalog.ErrRace, err)
	}
	return classify(err)
}

const (
	mayCreate = `
SELECT CASE WHEN n.oid IS NULL THEN $1 <> '' AND has_database_privilege(current_database(), 'CREATE')
  ELSE has_schema_privilege(n.oid, 'CREATE') END
FROM (SELECT) one LEFT JOIN pg_namespace n ON n.nspname::text = coalesce(nullif($1, ''), current_schema())`
	lackedPrivileges = `
SELECT array(SELECT p FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) p WHERE NOT has_table_privilege(c.oid, p)),
  pg_has_role(c.relowner, 'USAGE')
FROM pg_class c WHERE c.oid = to_regclass($1)`
)

// probe is a [catalog.Probe].
func (d *database) probe(ctx context.Context, name string, table *catalog.Table, alter bool) error {
	if table == nil {
		namespace, _ := splitName(name)
		var allowed bool
		if err := d.pool.QueryRow(ctx, mayCreate, namespace).Scan(&allowed); err != nil || allowed {
			return classify(err)
		}
		return sink.NeedsOperator(nil, "the PostgreSQL user may not create table %q; grant CREATE on its schema", name)
	}
	var lacked []string
	var owner bool
	switch err := d.pool.QueryRow(ctx, lackedPrivileges, table.Stored).Scan(&lacked, &owner); {
	case err != nil:
		return classify(err)
	case len(lacked) > 0:
		return sink.NeedsOperator(nil, "the PostgreSQL user lacks %s on table %q; grant that",
			strings.Join(lacked, ", "), name)
	case alter && !owner:
		return sink.NeedsOperator(nil,
			"table %q needs more columns, and the PostgreSQL user does not own it; add them, or change its owner", name)
	default:
		return nil
	}
}
