package postgres

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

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

// splitName returns the schema of a table's name, if it has one, and the
// whole name as SQL.
func splitName(name string) (namespace, quoted string) {
	if namespace, table, found := strings.Cut(name, "."); found {
		return catalog.Shorten(namespace), pgx.Identifier{catalog.Shorten(namespace), catalog.Shorten(table)}.Sanitize()
	}
	return "", quote(catalog.Shorten(name))
}

// database implements [catalog.Database].
type database struct{ pool *pgxpool.Pool }

func columnName(source string) string {
	if slices.Contains(systemColumns, source) {
		return catalog.WithDigest(source)
	}
	return catalog.Shorten(source)
}

func (database) Holds(column *catalog.Column, t tideline.Type) bool {
	_, isArray := t.Element()
	element, storesArray := strings.CutSuffix(column.Type, "[]")
	if element == timestampType && column.Scale >= 0 && column.Scale < timestampDigits {
		return false
	}
	return isArray == storesArray && slices.Contains(typesFor(replica.Scalar(t)), element)
}

// A domain is described by its base type.
const describeColumns = `
SELECT a.attname::text, format_type(b.oid, NULL),
  CASE WHEN m.typmod < 0 THEN -1
    WHEN b.oid IN ('numeric'::regtype, 'numeric[]'::regtype) THEN (m.typmod - 4) & 2047
    WHEN b.oid IN ('timestamptz'::regtype, 'timestamptz[]'::regtype) THEN m.typmod
    ELSE -1 END,
  EXISTS (SELECT FROM pg_constraint k WHERE k.conrelid = a.attrelid AND k.contype = 'p' AND a.attnum = ANY (k.conkey)),
  NOT a.attnotnull, a.attgenerated <> '' OR a.attidentity = 'a'
FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
  JOIN pg_type b ON b.oid = CASE WHEN t.typtype = 'd' THEN t.typbasetype ELSE t.oid END,
  LATERAL (SELECT greatest(a.atttypmod, t.typtypmod) AS typmod) m
WHERE a.attrelid = to_regclass($1) AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum`

const describeCouplings = `
SELECT CASE contype WHEN 'f' THEN 'foreign key' ELSE 'exclusion constraint' END, conname::text FROM pg_constraint
WHERE contype IN ('f', 'x') AND to_regclass($1) IN (conrelid, confrelid)
UNION SELECT 'unique index', c.relname::text FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
WHERE i.indrelid = to_regclass($1) AND i.indisunique AND NOT i.indisprimary ORDER BY 1, 2`

func (d database) Describe(ctx context.Context, name string) (*catalog.Table, error) {
	_, quoted := splitName(name)
	table := &catalog.Table{Stored: quoted, ColumnName: columnName}
	var batch pgx.Batch
	batch.Queue(describeColumns, quoted).Query(func(rows pgx.Rows) (err error) {
		table.Columns, err = pgx.CollectRows(rows, pgx.RowToStructByPos[catalog.Column])
		return err
	})
	batch.Queue(describeCouplings, quoted).Query(func(rows pgx.Rows) error {
		var kind, name string
		_, err := pgx.ForEachRow(rows, []any{&kind, &name}, func() error {
			table.Couplings = append(table.Couplings, fmt.Sprintf("%s %q", kind, name))
			return nil
		})
		return err
	})
	if err := d.pool.SendBatch(ctx, &batch).Close(); err != nil || len(table.Columns) == 0 {
		return nil, classify(err)
	}
	return table, nil
}

// first_ns is the earliest commit time in the write that set the version. It
// is a column because ON CONFLICT can test only the columns of the new row.
const createVersions = `
CREATE TABLE IF NOT EXISTS ` + schema.VersionsTable + ` (
  id bytea PRIMARY KEY, commit_ns bigint NOT NULL, first_ns bigint NOT NULL, applied text NOT NULL, deleted_at timestamptz
) WITH (fillfactor = 80);
CREATE INDEX IF NOT EXISTS tideline_versions_deleted ON ` + schema.VersionsTable + ` (deleted_at) WHERE deleted_at IS NOT NULL`

func (d database) CreateVersions(ctx context.Context) error { return d.change(ctx, createVersions) }

func (d database) Create(ctx context.Context, table schema.Table) error {
	if len(table.PrimaryKey) == 0 {
		return sink.BadChange(nil, "table %q has no key columns, which PostgreSQL needs; exclude the table", table.Name)
	}
	var key []string
	for _, name := range table.PrimaryKey {
		key = append(key, quote(columnName(name)))
	}
	namespace, quoted := splitName(table.Name)
	statement := fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (%s, PRIMARY KEY (%s))", quoted, define("", table.Columns), strings.Join(key, ", "))
	// Even with IF NOT EXISTS, CREATE SCHEMA needs a privilege on the database.
	var lacksSchema bool
	err := d.pool.QueryRow(ctx, "SELECT $1 <> '' AND NOT EXISTS (SELECT FROM pg_namespace WHERE nspname::text = $1)", namespace).Scan(&lacksSchema)
	if err != nil {
		return classify(err)
	}
	if lacksSchema {
		statement = "CREATE SCHEMA IF NOT EXISTS " + quote(namespace) + "; " + statement
	}
	return d.change(ctx, statement)
}

func (d database) AddColumns(ctx context.Context, table *catalog.Table, columns []tideline.Column) error {
	return d.change(ctx, "ALTER TABLE "+table.Stored+" "+define("ADD COLUMN IF NOT EXISTS ", columns))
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
// freezes holds no lock.
func (d database) change(ctx context.Context, statements string) error {
	_, err := d.pool.Exec(ctx, beforeChange+statements)
	const lockNotAvailable, deadlock, duplicateTable, uniqueViolation = "55P03", "40P01", "42P07", "23505"
	if hasCode(err, lockNotAvailable, deadlock, duplicateTable, uniqueViolation) {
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
func (d database) probe(ctx context.Context, name string, table *catalog.Table, alter bool) error {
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
		return sink.NeedsOperator(nil, "the PostgreSQL user lacks %s on table %q; grant that", strings.Join(lacked, ", "), name)
	case alter && !owner:
		return sink.NeedsOperator(nil, "table %q needs more columns, and the PostgreSQL user does not own it; add them, or change its owner", name)
	default:
		return nil
	}
}
