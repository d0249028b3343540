package postgres

import (
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// This file finds what in the target reacts to a write: triggers, rules and
// cascades. Each can change or remove data with no error.
//
// The sink does not switch them off with session_replication_role. That takes a
// privilege which managed services may not give, and switches off foreign keys too.

// family is the OIDs of a table c and of its partitions and heirs, all of which a write to it can reach.
const family = `array(WITH RECURSIVE members(oid) AS (
  SELECT c.oid UNION ALL SELECT i.inhrelid FROM pg_inherits i JOIN members m ON i.inhparent = m.oid
) SELECT oid FROM members)`

// firingTriggers are those that the session's inserts, updates and deletes on a table c fire.
// One is not the user's own if it enforces a constraint. In tgtype, 1 stands for each row,
// 2 for before, and 4, 8 and 16 for insert, delete and update.
const firingTriggers = `LATERAL (SELECT g.oid, g.tgname, g.tgtype, NOT g.tgisinternal OR g.tgconstraint = 0 AS own
  FROM pg_trigger g WHERE g.tgrelid = ANY (` + family + `)
    AND g.tgtype & 28 <> 0 AND (g.tgrelid = c.oid OR g.tgtype & 1 = 1)
    AND g.tgenabled::text IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R'
      ELSE 'O' END))`

// mayReact is false for a table c that is sure to have no trigger, rule or partition, as most are.
const mayReact = `(c.relhastriggers OR c.relhasrules OR c.relhassubclass)`

// fingerprint changes when a table c gains a trigger or a rule. A foreign key has triggers at both its ends.
const fingerprint = `CASE WHEN ` + mayReact + ` THEN array(SELECT g.oid FROM ` + firingTriggers + ` g
  UNION ALL SELECT r.oid FROM pg_rewrite r WHERE r.ev_class = c.oid ORDER BY 1)::text ELSE '' END`

const describeFingerprint = `SELECT ` + fingerprint + ` FROM pg_class c WHERE c.oid = $1::oid`

// These fail by a cast, whose text explains it in the server's log. The first
// is for tables with empty fingerprints, and is far cheaper to plan.
const (
	failOnTable = `SELECT ('tideline: triggers, rules or foreign keys have changed on ' || c.relname)::int `

	failIfReacting = failOnTable + `FROM pg_class c WHERE c.oid = ANY ($1::text[]::regclass[]) AND ` + mayReact
	failIfChanged  = failOnTable + `FROM unnest($1::text[], $2::text[]) u(name, seen)
  JOIN pg_class c ON c.oid = to_regclass(u.name) WHERE u.seen <> ` + fingerprint
)

// guard returns a query that fails the transaction if anything has reacted to it
// that the tables' descriptions lack. It comes after the rows, whose locks keep
// more from being added, and it fails by itself so that COMMIT can go with it.
func guard(tables ...*catalog.Table) query {
	names := newArray(pgtype.TextOID, len(tables), 0)
	seen := newArray(pgtype.TextOID, len(tables), 0)
	for _, table := range tables {
		add(&names, table.Stored)
		add(&seen, table.Fingerprint)
	}
	if !slices.ContainsFunc(tables, func(t *catalog.Table) bool { return t.Fingerprint != "" }) {
		return query{sql: failIfReacting, params: [][]byte{names.bytes()}, guards: true}
	}
	return query{sql: failIfChanged, params: [][]byte{names.bytes(), seen.bytes()}, guards: true}
}

// constraintsOfFamily are the constraints from and to a table c or a part of it, each as it was declared.
const constraintsOfFamily = `LATERAL (SELECT k.* FROM pg_constraint k WHERE ARRAY[k.conrelid, k.confrelid] && ` +
	family + `
  AND (k.conparentid = 0 OR c.relispartition AND c.oid IN (k.conrelid, k.confrelid)))`

// describeCascades gives each end's own name, and every name under which its rows
// can be written: its own and its ancestors', with the schema and, if need not be, without.
const describeCascades = `
SELECT k.conname::text,
  array(SELECT a.attname::text FROM pg_attribute a WHERE a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)),
  (SELECT relname::text FROM pg_class WHERE oid = k.confrelid),
  array(SELECT name FROM ` + namesOfEnds + ` WHERE e.oid = k.confrelid),
  (SELECT relname::text FROM pg_class WHERE oid = k.conrelid),
  array(SELECT name FROM ` + namesOfEnds + ` WHERE e.oid = k.conrelid)
FROM pg_class c, ` + constraintsOfFamily + ` k
WHERE c.oid = $1::oid AND k.contype = 'f' AND k.confdeltype NOT IN ('a', 'r') ORDER BY 1`

const namesOfEnds = `pg_class e
  JOIN pg_class r ON r.oid = ANY (e.oid || array(SELECT relid::oid FROM pg_partition_ancestors(e.oid)))
  JOIN pg_namespace n ON n.oid = r.relnamespace,
  unnest(ARRAY[n.nspname || '.' || r.relname]
    || CASE WHEN pg_table_is_visible(r.oid) THEN ARRAY['.' || r.relname] END) name`

// queueReactions has a batch describe what reacts to writes to a table. It goes first
// in its batch, so that what is added meanwhile makes the fingerprint outdated.
func queueReactions(batch *pgx.Batch, oid int64, table *catalog.Table) {
	batch.Queue(describeFingerprint, oid).Query(forEachRow(func() {}, &table.Fingerprint))
	var name, parent, child string
	var columns, parentNames, childNames []string
	batch.Queue(describeCascades, oid).Query(forEachRow(func() {
		table.Cascades = append(table.Cascades, catalog.Cascade{
			Name: fmt.Sprintf("foreign key %q", name), Columns: columns,
			Parent: end(parent, parentNames), Child: end(child, childNames),
		})
	}, &name, &columns, &parent, &parentNames, &child, &childNames))
}

func end(name string, reachedAs []string) catalog.End {
	return catalog.End{Name: name, Is: func(target string) bool {
		namespace, table := splitName(target)
		return slices.Contains(reachedAs, namespace+"."+table)
	}}
}
