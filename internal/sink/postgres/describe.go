package postgres

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// givesWay holds for a relation c that is renamed when a table needs its name:
// an index such as the sink makes, which "Orders_pkey" is for table "Orders".
const givesWay = `EXISTS (SELECT FROM pg_index i WHERE i.indexrelid = c.oid AND pg_has_role(c.relowner, 'USAGE')
  AND (i.indisprimary OR i.indrelid = to_regclass('` + schema.VersionsTable + `')))`

// hidesRows holds for a table c whose policies may keep this user from a row.
// PostgreSQL reports no error for an update or a delete of such a row.
const hidesRows = `(row_security_active(c.oid) AND EXISTS (
  SELECT FROM unnest('{r,a,w,d}'::"char"[]) command, LATERAL (
    SELECT bool_or(p.polpermissive AND x.open) AS granted, bool_or(NOT p.polpermissive AND NOT x.open) AS narrowed
    FROM pg_policy p, LATERAL (SELECT
      coalesce(pg_get_expr(CASE command WHEN 'a' THEN coalesce(p.polwithcheck, p.polqual) ELSE p.polqual END,
        p.polrelid), '') = 'true' AS open) x
    WHERE p.polrelid = c.oid AND p.polcmd IN (command, '*')
      AND EXISTS (SELECT FROM unnest(p.polroles) r WHERE CASE r WHEN 0 THEN true
        ELSE pg_has_role(r, 'USAGE') END)) policies
  WHERE granted IS NOT TRUE OR narrowed))`

// findTable follows the search path, but passes over pg_catalog, where a
// source table named pg_class would otherwise be found.
const findTable = `
SELECT c.oid::bigint, n.nspname::text, row_security_active(c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relname = $2::name AND n.nspname <> 'pg_catalog' AND NOT ` + givesWay + `
  AND CASE $1::text WHEN '' THEN n.nspname = ANY (current_schemas(false)) ELSE n.nspname::text = $1 END
ORDER BY array_position(current_schemas(false), n.nspname) LIMIT 1`

// An identity outside the key cannot be updated, so it gets a type that holds nothing.
const identitySuffix = " generated always as identity"

// layers unwraps the type of a column a, through domains and arrays, and has a row for each step.
const layers = `layers(depth, oid, typmod, arrays, filled, defaulted) AS (
  SELECT 0, a.atttypid, a.atttypmod, 0, a.attnotnull, a.atthasdef OR a.attidentity <> ''
  UNION ALL SELECT l.depth + 1, CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.typelem END,
    greatest(l.typmod, t.typtypmod), l.arrays + (t.typtype <> 'd')::int,
    l.filled OR l.arrays = 0 AND t.typnotnull, l.defaulted OR l.arrays = 0 AND t.typdefaultbin IS NOT NULL
  FROM layers l JOIN pg_type t ON t.oid = l.oid WHERE t.typtype = 'd' OR t.typcategory = 'A' AND t.typelem <> 0)`

// A domain is described by its base type. A trigger before each row's insert may fill any column.
const describeColumns = `
SELECT a.attname::text,
  format_type(b.oid, NULL) || repeat('[]', m.arrays)
    || CASE WHEN a.attidentity = 'a' AND NOT k.key THEN '` + identitySuffix + `' ELSE '' END,
  CASE WHEN m.typmod < 0 THEN $2::int
    WHEN b.oid = 'numeric'::regtype THEN (((m.typmod - 4) & 2047) # 1024) - 1024
    WHEN b.oid = 'timestamptz'::regtype THEN m.typmod
    ELSE $2::int END,
  CASE WHEN m.typmod >= 0 AND b.oid = 'varchar'::regtype THEN m.typmod - 4 ELSE 0 END,
  k.key, NOT m.filled, a.attgenerated <> '' OR a.attidentity = 'a',
  m.filled AND NOT m.defaulted AND NOT EXISTS (SELECT FROM ` + firingTriggers + ` g WHERE g.tgtype & 7 = 7),
  CASE b.typtype WHEN 'e' THEN array(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = b.oid) END,
  b.typtype = 'b' AND b.typname = 'citext'
FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid,
  LATERAL (WITH RECURSIVE ` + layers + ` SELECT * FROM layers ORDER BY depth DESC LIMIT 1) m
  JOIN pg_type b ON b.oid = m.oid,
  LATERAL (SELECT EXISTS (SELECT FROM pg_constraint p
    WHERE p.conrelid = c.oid AND p.contype = 'p' AND a.attnum = ANY (p.conkey)) AS key) k
WHERE c.oid = $1::oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum`

const describeCouplings = `
SELECT CASE k.contype WHEN 'f' THEN 'foreign key' ELSE 'exclusion constraint' END, k.conname::text
FROM pg_class c, ` + constraintsOfFamily + ` k WHERE c.oid = $1::oid AND k.contype IN ('f', 'x')
UNION SELECT 'unique index', x.relname::text FROM pg_class c, pg_index i JOIN pg_class x ON x.oid = i.indexrelid
WHERE c.oid = $1::oid AND i.indrelid = ANY (` + family + `) AND i.indisunique AND NOT i.indisprimary
  AND (i.indrelid = c.oid OR NOT x.relispartition)
ORDER BY 1, 2`

// describeSettings spares a compilation that takes far longer than the queries, whose cost the planner overrates.
const describeSettings = `SELECT set_config('jit', 'off', true)`

// describeFlaws gives keys of [flaws], each with the name that it is about.
const describeFlaws = `
WITH key AS (SELECT a.attname::text AS name, a.attgenerated, a.attcollation, k.condeferrable, k.conindid
  FROM pg_constraint k JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)
    WHERE k.conrelid = $1::oid AND k.contype = 'p')
SELECT 'kind', relname::text FROM pg_class WHERE oid = $1::oid AND relkind NOT IN ('r', 'p')
UNION SELECT 'unlogged', relname::text FROM pg_class
  WHERE oid = ANY ($1::oid || array(SELECT relid::oid FROM pg_partition_tree($1::oid))) AND relpersistence <> 'p'
UNION SELECT 'rule', rulename::text FROM pg_rewrite WHERE ev_class = $1::oid AND ev_type <> '1'
UNION SELECT 'trigger', g.tgname::text FROM pg_class c, ` + firingTriggers + ` g
  WHERE c.oid = $1::oid AND g.own AND g.tgname::text <> ALL (coalesce($3::text[], '{}'))
UNION SELECT 'policy', current_user::text FROM pg_class c WHERE oid = $1::oid AND ` + hidesRows + `
UNION SELECT 'deferrable', name FROM key WHERE condeferrable
UNION SELECT 'generated', name FROM key WHERE attgenerated <> ''
UNION SELECT 'collation', name FROM key JOIN pg_collation c ON c.oid = attcollation WHERE NOT collisdeterministic
UNION SELECT 'cascade', conname::text FROM pg_constraint WHERE $2::boolean AND confrelid = $1::oid
  AND (confdeltype NOT IN ('a', 'r') OR confupdtype NOT IN ('a', 'r')) AND conindid NOT IN (SELECT conindid FROM key)
ORDER BY 1, 2`

// flaws say why a table cannot be a replica, whatever the source's columns. Each follows the table's name.
var flaws = map[string]string{
	"kind":     "cannot be made, since %q is an index, a view or the like; rename that, or use sink.rename",
	"unlogged": "would be emptied by a crash, since %q is UNLOGGED; use ALTER TABLE to SET LOGGED",
	"rule":     "has rule %q, which rewrites what is written; drop it",
	"trigger": "has trigger %q, which could change or remove what is written; " +
		"disable it, or if it leaves the source's columns and rows alone, name it in sink.allowTriggers",
	"policy": "has row-level security that can hide rows from user %q; " +
		"give that user a policy FOR ALL USING (true), or BYPASSRLS",
	"deferrable": "has column %q in a DEFERRABLE primary key, which upserts cannot use; make the key NOT DEFERRABLE",
	"generated":  "has a generated key column %q, which cannot take the source's key; make it a plain column",
	"collation":  "has a collation on key column %q under which different keys are equal; use a deterministic one",
	"caseless":   "has key column %q of type citext, under which different keys are equal; make it text",
	"cascade":    catalog.OffKeyCascade,
}

func refuse(table, flaw string) error {
	return sink.NeedsOperator(nil, "target table %q %s", table, flaw)
}

func (d *database) Describe(ctx context.Context, name string) (*catalog.Table, error) {
	namespace, name := splitName(name)
	var oid int64
	var policed bool
	err := d.pool.QueryRow(ctx, findTable, namespace, name).Scan(&oid, &namespace, &policed)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, nil
	} else if err != nil {
		return nil, classify(err)
	}
	if policed {
		d.policed.Store(true)
	}
	// With its schema, the name is never taken for a system table's or a WITH query's.
	table := &catalog.Table{Stored: pgx.Identifier{namespace, name}.Sanitize(), ColumnName: columnName}
	var batch pgx.Batch
	var c catalog.Column
	var kind, subject string
	batch.Queue(describeSettings)
	queueReactions(&batch, oid, table)
	batch.Queue(describeColumns, oid, anyScale).Query(forEachRow(func() {
		table.Columns = append(table.Columns, c)
		if c.Key && c.Caseless {
			table.Refusals = append(table.Refusals, fmt.Sprintf(flaws["caseless"], c.Name))
		}
	}, &c.Name, &c.Type, &c.Scale, &c.Length, &c.Key, &c.Nullable, &c.Generated, &c.Required, &c.Labels, &c.Caseless))
	batch.Queue(describeCouplings, oid).Query(forEachRow(func() {
		table.Couplings = append(table.Couplings, fmt.Sprintf("%s %q", kind, subject))
	}, &kind, &subject))
	batch.Queue(describeFlaws, oid, d.judgesCascades, d.allowedTriggers).Query(forEachRow(func() {
		table.Refusals = append(table.Refusals, fmt.Sprintf(flaws[kind], subject))
	}, &kind, &subject))
	if err := d.pool.SendBatch(ctx, &batch).Close(); err != nil {
		return nil, classify(err)
	}
	// The catalog judges only the source's tables.
	if name == schema.VersionsTable && len(table.Refusals) > 0 {
		return nil, refuse(name, table.Refusals[0])
	}
	return table, nil
}

// forEachRow returns a reader that scans every row into the targets, and then calls use.
func forEachRow(use func(), targets ...any) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, targets, func() error { use(); return nil })
		return err
	}
}
