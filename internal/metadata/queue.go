package metadata

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
)

// pieceSize keeps a change of any size under Spanner's 10 MiB a cell.
const pieceSize = 1 << 20

// An Item is one element of a key's queue.
type Item struct {
	// Data is the change's JSON.
	Data       []byte
	CommitTime time.Time
	// Repair asks for the row as it is in the source when its turn comes. Only
	// the change's table and key are then used.
	Repair bool
}

// ItemOf returns the item that delivers a change.
func ItemOf(c *tideline.Change) Item {
	return Item{Data: c.AppendJSON(make([]byte, 0, len(c.New)+len(c.Old)+512)), CommitTime: c.CommitTime}
}

// Change decodes the item.
func (i Item) Change() (c tideline.Change, err error) {
	if c.UnmarshalJSON(i.Data) != nil { // its error could quote the row
		return c, errors.New("a stored change is damaged")
	}
	return c, nil
}

// An Entry is items to append to one key's queue, oldest first.
type Entry struct {
	Hash, Table, KeyJSON string
	Items                []Item
	// Failure is the state that the key starts in, if it has no queue yet.
	Failure Failure
}

// appendEntries needs each key to appear once.
func appendEntries(ctx context.Context, txn *spanner.ReadWriteTransaction, pipeline, partitionID string, entries []Entry) (created []string, err error) {
	hashes := make([]string, len(entries))
	for i, e := range entries {
		hashes[i] = e.Hash
	}
	keys, err := readKeyStatuses(ctx, txn, pipeline, hashes)
	if err != nil {
		return nil, err
	}
	var mutations []*spanner.Mutation
	for _, e := range entries {
		key, exists := keys[e.Hash]
		row := cells{"Pipeline": pipeline, "KeyHash": e.Hash}
		mutate := spanner.UpdateMap
		if !exists {
			created, mutate, key.Tail = append(created, e.Hash), spanner.InsertMap, random()
			row["TableName"], row["KeyJson"], row["PartitionId"] = e.Table, e.KeyJSON, partitionID
			row["Head"], row["Oldest"] = key.Tail, e.Items[0].CommitTime
			e.Failure.into(row)
		}
		for _, item := range e.Items {
			pieces := slices.Collect(slices.Chunk(item.Data, pieceSize))
			for i, piece := range pieces {
				mutations = append(mutations, spanner.Insert(queueTable,
					[]string{"Pipeline", "KeyHash", "Seq", "Piece", "Pieces", "CommitTimestamp", "Repair", "Data"},
					[]any{pipeline, e.Hash, key.Tail, i, len(pieces), item.CommitTime, item.Repair, piece}))
			}
			key.Tail++
			key.QueuedBytes += int64(len(item.Data))
		}
		row["Tail"], row["QueuedBytes"] = key.Tail, key.QueuedBytes
		mutations = append(mutations, mutate(keysTable, row))
	}
	return created, write(txn, mutations...)
}

// EnqueueRepairs appends to queues from outside a reader. The detector's next
// round finds the keys, and starts their workflows. Only a queue's head holds the
// watermark back, so an item's CommitTime must not be after the watermark.
func (s *Store) EnqueueRepairs(ctx context.Context, pipeline string, entries []Entry) error {
	return s.db.Transact(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		_, err := appendEntries(ctx, txn, pipeline, "", entries)
		return err
	})
}

func queueRange(pipeline string, key KeyStatus, n int) spanner.KeySet {
	return spanner.KeyRange{
		Start: spanner.Key{pipeline, key.Hash, key.Head},
		End:   spanner.Key{pipeline, key.Hash, key.Head + int64(n)},
		Kind:  spanner.ClosedOpen,
	}
}

var errEnough = errors.New("enough")

// Peek returns up to n items from the key's head, and stops after the one that
// reaches maxBytes. It returns none if the head has moved.
func (s *Store) Peek(ctx context.Context, pipeline string, key KeyStatus, n, maxBytes int) (items []Item, err error) {
	type row struct {
		Seq, Piece, Pieces int64
		CommitTimestamp    time.Time
		Repair             bool
		Data               []byte
	}
	var data []byte
	err = each(ctx, s.db.Single(), queueTable, queueRange(pipeline, key, n), 0, func(r row) error {
		if r.Seq != key.Head+int64(len(items)) {
			return errEnough
		}
		if r.Piece == 0 {
			data = slices.Grow(r.Data, int(r.Pieces-1)*pieceSize)
		} else {
			data = append(data, r.Data...)
		}
		if r.Piece < r.Pieces-1 {
			return nil
		}
		items = append(items, Item{Data: data, CommitTime: r.CommitTimestamp, Repair: r.Repair})
		if maxBytes -= len(data); maxBytes <= 0 {
			return errEnough
		}
		return nil
	})
	if errors.Is(err, errEnough) {
		err = nil
	}
	return items, err
}

// Settle removes items that the sink has taken from the key's head, and
// reports whether that emptied the queue. It needs no lease or epoch: a
// delivered change is delivered whoever did it.
func (s *Store) Settle(ctx context.Context, pipeline string, key KeyStatus, items []Item) (drained bool, err error) {
	return s.atHead(ctx, pipeline, key, func(ctx context.Context, txn *spanner.ReadWriteTransaction, key KeyStatus) (bool, error) {
		return dequeue(ctx, txn, pipeline, key, items)
	})
}

func dequeue(ctx context.Context, txn *spanner.ReadWriteTransaction, pipeline string, key KeyStatus, items []Item) (drained bool, err error) {
	remove := spanner.Delete(queueTable, queueRange(pipeline, key, len(items)))
	for _, item := range items {
		key.Head++
		key.QueuedBytes -= int64(len(item.Data))
	}
	if key.Depth() == 0 {
		return true, write(txn, remove, spanner.Delete(keysTable, spanner.Key{pipeline, key.Hash}))
	}
	next, err := one[struct{ CommitTimestamp time.Time }](ctx, txn, queueTable, spanner.Key{pipeline, key.Hash, key.Head, 0})
	if err != nil {
		return false, fmt.Errorf("read a queue's next change: %w", err)
	}
	return false, write(txn, remove, spanner.UpdateMap(keysTable, Failure{}.into(cells{
		"Pipeline": pipeline, "KeyHash": key.Hash, "Head": key.Head, "QueuedBytes": key.QueuedBytes, "Oldest": next.CommitTimestamp,
	})))
}
