package postgres

import (
	"bytes"
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

const (
	tableIDBytes     = 8
	maxPlainKeyBytes = 40
	sweepRows        = 5000
)

const (
	insertVersions = `INSERT INTO ` + schema.VersionsTable + ` AS v (id, commit_ns, first_ns, applied, deleted_at)
SELECT d, c, f, a, CASE get_byte($5::bytea, n) WHEN 1 THEN now() END
  FROM (SELECT generate_series(0, length($5::bytea) - 1) n,
  unnest($1::bytea[]) d, unnest($2::bigint[]) c, unnest($3::bigint[]) f, unnest($4::text[]) a) u`

	upsertVersions = insertVersions + `
ON CONFLICT (id) DO UPDATE
SET commit_ns = excluded.commit_ns, first_ns = excluded.first_ns, applied = excluded.applied,
  deleted_at = excluded.deleted_at`

	// claimVersions locks every version, whether or not its condition holds,
	// and returns those that it advanced.
	claimVersions = upsertVersions + " WHERE v.commit_ns < excluded.first_ns RETURNING id"

	readVersions = "SELECT id, commit_ns, applied FROM " + schema.VersionsTable + " WHERE id = ANY ($1::bytea[])"

	sweepVersions = `DELETE FROM ` + schema.VersionsTable + ` WHERE id = ANY (array(
SELECT id FROM ` + schema.VersionsTable +
		` WHERE deleted_at < now() - make_interval(days => $1) LIMIT $2 FOR UPDATE SKIP LOCKED))`
)

// versionIDs makes the primary keys of version records: a hash of pipeline and
// table, then the row's key. A short key is not hashed, so that rows that are
// neighbours in their table's index tend to be so in this one.
type versionIDs struct {
	pipeline string
	// target is the last table, and digest its hash.
	target string
	digest replica.Digest
	// slab holds all the IDs, to spare an allocation for each.
	slab []byte
}

func (v *versionIDs) of(target, path string) []byte {
	if target != v.target {
		v.target, v.digest = target, replica.DigestOf(v.pipeline, target)
	}
	if len(path) > maxPlainKeyBytes {
		// No path begins with a control character.
		digest := replica.DigestOf(path)
		path = "\x00" + string(digest[:])
	}
	start := len(v.slab)
	v.slab = append(append(v.slab, v.digest[:tableIDBytes]...), path...)
	return v.slab[start:]
}

// claim locks the rows' versions, after the queries that begin the transaction.
// Usually all of a row's changes are new, and one upsert both proves that and
// records them. Other rows are folded again, and next records their versions.
func (t *transaction) claim(ctx context.Context, begin []query) (next []query, err error) {
	claimed := make([]bool, len(t.entries))
	upsert := versionQuery(claimVersions, t.entries)
	upsert.row = func(values [][]byte) {
		i, found := slices.BinarySearchFunc(t.entries, values[0], func(e *entry, id []byte) int {
			return bytes.Compare(e.id, id)
		})
		if found {
			claimed[i] = true
		}
	}
	if err := send(ctx, t.conn, append(begin, upsert)...); err != nil || !slices.Contains(claimed, false) {
		return nil, err
	}
	var contested []*entry
	var ids [][]byte
	for i, e := range t.entries {
		if !claimed[i] {
			contested, ids = append(contested, e), append(ids, e.id)
		}
	}
	stored := make(map[string]replica.Version, len(ids))
	if err := send(ctx, t.conn, versionsOf(ids, stored)); err != nil {
		return nil, err
	}
	for _, e := range contested {
		e.write, e.fresh = e.Fold(stored[string(e.id)]), false
	}
	advanced := slices.DeleteFunc(contested, func(e *entry) bool {
		return e.write.Action == replica.Skip
	})
	if len(advanced) > 0 {
		next = append(next, versionQuery(upsertVersions, advanced))
	}
	return next, nil
}

func versionQuery(sql string, entries []*entry) query {
	n, first := len(entries), entries[0]
	ids := newArray(pgtype.ByteaOID, n, len(first.id)+1)
	applied := newArray(pgtype.TextOID, n, len(first.write.Version.Applied))
	commits := newArray(pgtype.Int8OID, n, 8)
	firsts := newArray(pgtype.Int8OID, n, 8)
	deleted := make([]byte, n)
	for i, e := range entries {
		add(&ids, e.id)
		commits.addInt64(e.write.Version.Time.UnixNano())
		firsts.addInt64(e.Earliest().UnixNano())
		add(&applied, string(e.write.Version.Applied))
		if e.write.Deletes() {
			deleted[i] = 1
		}
	}
	return query{sql: sql, params: [][]byte{ids.bytes(), commits.bytes(), firsts.bytes(), applied.bytes(), deleted}}
}

// versionsOf returns a query that puts the versions which exist in stored, by ID.
func versionsOf(ids [][]byte, stored map[string]replica.Version) query {
	wanted := newArray(pgtype.ByteaOID, len(ids), len(ids[0]))
	for _, id := range ids {
		add(&wanted, id)
	}
	return query{sql: readVersions, params: [][]byte{wanted.bytes()}, row: func(values [][]byte) {
		at := time.Unix(0, int64(binary.BigEndian.Uint64(values[1]))).UTC()
		stored[string(values[0])] = replica.Version{Time: at, Applied: replica.Applied(values[2])}
	}}
}

func (s *Sink) sweep(ctx context.Context) error {
	for {
		removed, err := s.pool.Exec(ctx, sweepVersions, replica.TombstoneDays, sweepRows)
		if err != nil || removed.RowsAffected() < sweepRows {
			return classify(err)
		}
	}
}
