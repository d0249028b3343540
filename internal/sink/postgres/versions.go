package postgres

import (
	"bytes"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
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
SELECT d, c, f, a, CASE WHEN gone THEN now() END
FROM unnest($1::bytea[], $2::bigint[], $3::bigint[], $4::text[], $5::boolean[]) u(d, c, f, a, gone)`

	upsertVersions = insertVersions + `
ON CONFLICT (id) DO UPDATE
SET commit_ns = excluded.commit_ns, first_ns = excluded.first_ns, applied = excluded.applied, deleted_at = excluded.deleted_at`

	// claimVersions locks every version, whether or not its condition holds,
	// and returns those that it advanced.
	claimVersions = upsertVersions + " WHERE v.commit_ns < excluded.first_ns RETURNING id"

	readVersions = "SELECT id, commit_ns, applied FROM " + schema.VersionsTable + " WHERE id = ANY ($1::bytea[])"

	sweepVersions = `DELETE FROM ` + schema.VersionsTable + ` WHERE id = ANY (array(
SELECT id FROM ` + schema.VersionsTable + ` WHERE deleted_at < now() - make_interval(days => $1) LIMIT $2 FOR UPDATE SKIP LOCKED))`
)

// versionIDs makes the primary keys of version records: a hash of pipeline and
// table, then the row's key. A short key is not hashed, so that rows that are
// neighbours in their table's index tend to be so in this one.
type versionIDs struct {
	pipeline string
	// target is the last table, and digest its hash.
	target string
	digest replica.Digest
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
	return append(v.digest[:tableIDBytes:tableIDBytes], path...)
}

// claim begins a transaction and locks the rows' versions. Usually all of a
// row's changes are new, and one upsert both proves that and records them.
// Other rows are folded again, and their versions are queued in next.
func claim(ctx context.Context, conn *pgx.Conn, entries []*entry, next *pgx.Batch) error {
	contested := make(map[string]*entry, len(entries))
	for _, e := range entries {
		contested[string(e.id)] = e
	}
	batch := begin()
	batch.Queue(claimVersions, versionArrays(inLockOrder(entries))...).Query(func(rows pgx.Rows) error {
		var id pgtype.DriverBytes
		_, err := pgx.ForEachRow(rows, []any{&id}, func() error {
			delete(contested, string(id))
			return nil
		})
		return err
	})
	if err := conn.SendBatch(ctx, batch).Close(); err != nil || len(contested) == 0 {
		return err
	}
	var ids [][]byte
	for _, e := range contested {
		ids = append(ids, e.id)
	}
	stored, err := versions(ctx, conn, ids)
	if err != nil {
		return err
	}
	var advanced []*entry
	for id, e := range contested {
		if e.write = e.Fold(stored[id]); e.write.Action != replica.Skip {
			advanced = append(advanced, e)
		}
	}
	if len(advanced) > 0 {
		next.Queue(upsertVersions, versionArrays(advanced)...)
	}
	return nil
}

// inLockOrder sorts a copy. With one order of locks, two writers cannot deadlock.
func inLockOrder(entries []*entry) []*entry {
	return slices.SortedFunc(slices.Values(entries), func(a, b *entry) int { return bytes.Compare(a.id, b.id) })
}

func versionArrays(entries []*entry) []any {
	n := len(entries)
	ids, commits, firsts, applied, deleted := make([][]byte, n), make([]int64, n), make([]int64, n), make([]string, n), make([]bool, n)
	for i, e := range entries {
		ids[i], commits[i], firsts[i] = e.id, e.write.Version.Time.UnixNano(), e.Earliest().UnixNano()
		applied[i], deleted[i] = string(e.write.Version.Applied), e.write.Action == replica.Delete
	}
	return []any{ids, commits, firsts, applied, deleted}
}

func versions(ctx context.Context, conn *pgx.Conn, ids [][]byte) (map[string]replica.Version, error) {
	rows, err := conn.Query(ctx, readVersions, ids)
	if err != nil {
		return nil, err
	}
	stored := make(map[string]replica.Version, len(ids))
	var id []byte
	var nanoseconds int64
	var applied string
	_, err = pgx.ForEachRow(rows, []any{&id, &nanoseconds, &applied}, func() error {
		stored[string(id)] = replica.Version{Time: time.Unix(0, nanoseconds).UTC(), Applied: replica.Applied(applied)}
		return nil
	})
	return stored, err
}

func (s *Sink) sweep(ctx context.Context) error {
	for {
		removed, err := s.pool.Exec(ctx, sweepVersions, replica.TombstoneDays, sweepRows)
		if err != nil || removed.RowsAffected() < sweepRows {
			return classify(err)
		}
	}
}
