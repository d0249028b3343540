package metadata

import (
	"cmp"
	"context"
	"database/sql"
	"maps"
	"slices"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file appends to queues.

// A Route says which queue an entry goes to.
type Route int

const (
	// ToKey is the key's own queue.
	ToKey Route = iota
	// ToKeyBehindTable is the table's queue while there is one, since that may
	// have earlier changes of the key, and otherwise the key's.
	ToKeyBehindTable
	// ToTable is the table's queue. The entry needs no Hash or KeyJSON, and may
	// have changes of many keys.
	ToTable
)

// An Entry is items to append to one queue, oldest first.
type Entry struct {
	Hash, Table, KeyJSON string
	Items                []Item
	Route                Route
	// Failure is the state that the queue starts in, if it is new. With ForWorkflow, a
	// new queue of a key is its workflow's.
	Failure     Failure
	ForWorkflow bool
}

// TableHash names a table's queue, as [Pipeline.KeyHash] names a key's.
func (p *Pipeline) TableHash(table string) string { return p.KeyHash(rowcodec.RowOf(table, "")) }

// A queue is a key's row with what only its writers need.
type queue struct {
	KeyStatus
	// Items come in commit order, but for a snapshot that was cut again, a redrive, and
	// a table's pages from several partitions. Newest is the time of the last one.
	Newest sql.NullTime
	// A straggler is an item that is earlier than the one before it. StragglerTime is the
	// least time of those, and StragglersEnd the sequence number after the last.
	StragglerTime sql.NullTime  `column:"Dip"`
	StragglersEnd sql.NullInt64 `column:"DipEnd"`
}

func lockQueues(ctx context.Context, txn rowstore.Txn, pipeline string, hashes []string) (map[string]queue, error) {
	rows, err := some[queue](ctx, forUpdate{txn}, keysTable, pipeline, hashes)
	queues := make(map[string]queue, len(rows))
	for _, row := range rows {
		queues[row.Hash] = row
	}
	return queues, err
}

// Touched lists every queue that a commit has appended to. Its caller must keep
// later changes behind all of them, and not only behind those that it began:
// another worker may have begun one a moment before.
type Touched struct {
	// Begun are the queues that are new, and Extended those that were there.
	Begun, Extended []Key
}

// EnqueueRepairs appends to queues from outside a reader. The detector's next
// pass finds them, and has them applied.
func (s *Store) EnqueueRepairs(ctx context.Context, pipeline string, entries []Entry) error {
	return s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) error {
		p, err := readPipeline(ctx, txn, pipeline)
		if err == nil {
			_, err = appendEntries(ctx, txn, p, "", entries)
		}
		return err
	})
}

func appendEntries(
	ctx context.Context, txn rowstore.Txn, p *Pipeline, origin string, entries []Entry,
) (Touched, error) {
	touched, err := appendUnlisted(ctx, txn, p, origin, entries)
	if err != nil {
		return Touched{}, err
	}
	return touched, relist(ctx, txn, p.Pipeline, HashesOf(touched.Begun), nil)
}

// HashesOf returns each key's hash.
func HashesOf(keys []Key) (hashes []string) {
	for _, key := range keys {
		hashes = append(hashes, key.Hash)
	}
	return hashes
}

// appendUnlisted needs each key to appear once. The caller must list the queues that it begins.
func appendUnlisted(
	ctx context.Context, txn rowstore.Txn, p *Pipeline, origin string, entries []Entry,
) (touched Touched, err error) {
	var hashes []string
	tables := make(map[string]string)
	for _, e := range entries {
		if e.Route != ToTable {
			hashes = append(hashes, e.Hash)
		}
		if e.Route != ToKey && tables[e.Table] == "" {
			tables[e.Table] = p.TableHash(e.Table)
		}
	}
	queues, err := lockQueues(ctx, txn, p.Pipeline, slices.AppendSeq(hashes, maps.Values(tables)))
	if err != nil {
		return Touched{}, err
	}
	var mutations []rowstore.Mutation
	for _, e := range route(entries, tables, queues) {
		q, exists := queues[e.Hash]
		row := cells{"Pipeline": p.Pipeline, "KeyHash": e.Hash}
		if !exists {
			q = newQueue(e, origin)
			row["TableName"] = e.Table
			row["KeyJson"] = e.KeyJSON
			row["PartitionId"] = q.Origin
			row["Head"], row["ClaimedBy"] = q.Head, q.Owner
			e.Failure.into(row)
		}
		for _, item := range e.Items {
			mutations = q.append(mutations, p.Pipeline, item)
		}
		row["Tail"] = q.Tail
		row["QueuedBytes"] = q.QueuedBytes
		row["Oldest"] = q.Oldest
		row["Newest"] = q.Newest
		row["Dip"] = q.StragglerTime
		row["DipEnd"] = q.StragglersEnd
		key := Key{KeyStatus: q.KeyStatus, KeyJSON: e.KeyJSON}
		if exists {
			mutations = append(mutations, rowstore.Update(keysTable, row))
			touched.Extended = append(touched.Extended, key)
		} else {
			mutations = append(mutations, rowstore.Insert(keysTable, row))
			touched.Begun = append(touched.Begun, key)
		}
	}
	return touched, txn.Write(mutations...)
}

func newQueue(e Entry, origin string) queue {
	if e.Route == ToTable {
		origin = wholeTable
	}
	var owner sql.NullString
	if e.ForWorkflow {
		owner = sql.NullString{String: ownedByWorkflow, Valid: true}
	}
	head := random()
	return queue{Newest: nullable(e.Items[0].CommitTime), KeyStatus: KeyStatus{
		Hash: e.Hash, Table: e.Table, Origin: origin, Owner: owner, Head: head, Tail: head,
		Held: e.Failure.Held, ErrorClass: e.Failure.Class,
	}}
}

// route returns one entry for each queue. tables has the hashes of tables' queues.
func route(entries []Entry, tables map[string]string, queues map[string]queue) (routed []Entry) {
	byTable := make(map[string]Entry)
	for _, e := range entries {
		if _, queued := queues[tables[e.Table]]; e.Route == ToKey || e.Route == ToKeyBehindTable && !queued {
			routed = append(routed, e)
			continue
		}
		whole := byTable[e.Table]
		byTable[e.Table] = Entry{
			Hash:    tables[e.Table],
			Table:   e.Table,
			Route:   ToTable,
			Items:   append(whole.Items, e.Items...),
			Failure: cmp.Or(whole.Failure, e.Failure),
		}
	}
	for _, whole := range byTable {
		whole.Items = paginate(whole.Items)
		routed = append(routed, whole)
	}
	return routed
}

func (q *queue) append(mutations []rowstore.Mutation, pipeline string, item Item) []rowstore.Mutation {
	pieces := slices.Collect(slices.Chunk(item.Data, pieceSize))
	for i, piece := range pieces {
		mutations = append(mutations, rowstore.Insert(queueTable, cells{
			"Pipeline": pipeline, "KeyHash": q.Hash, "Seq": q.Tail, "Piece": i, "Pieces": len(pieces),
			"CommitTimestamp": item.CommitTime, "Repair": item.Repair, "Data": piece,
		}))
	}
	q.Tail += item.Len()
	q.QueuedBytes += int64(len(item.Data))
	q.Oldest = earliest(q.Oldest, item.CommitTime)
	// Version 1 did not record the time of a queue's last item.
	if !q.Newest.Valid || item.CommitTime.Before(q.Newest.Time) {
		q.StragglerTime = nullable(earliest(q.StragglerTime.Time, item.CommitTime))
		q.StragglersEnd = sql.NullInt64{Int64: q.Tail, Valid: true}
	}
	q.Newest = nullable(item.CommitTime)
	return mutations
}
