package metadata

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// This file reads queues from their heads, and removes what has been applied.

func queueRange(pipeline string, key KeyStatus, n int64) rowstore.KeySet {
	return rowstore.Range{
		Start: rowstore.Key{pipeline, key.Hash, key.Head},
		End:   rowstore.Key{pipeline, key.Hash, key.Head + n},
	}
}

// A Peek asks for the items that begin within N changes of a queue's head.
type Peek struct {
	Key KeyStatus
	N   int64
}

var errEnough = errors.New("enough")

// Peek returns items by their queues' hashes, and stops after the one that
// reaches maxBytes. It returns none of a queue whose head has moved.
func (s *Store) Peek(ctx context.Context, pipeline string, maxBytes int, peeks ...Peek) (map[string][]Item, error) {
	type row struct {
		KeyHash            string
		Seq, Piece, Pieces int64
		CommitTimestamp    time.Time
		Repair             bool
		Data               []byte
	}
	items, next := make(map[string][]Item), make(map[string]int64)
	if len(peeks) == 0 {
		return items, nil
	}
	var ranges []rowstore.KeySet
	for _, p := range peeks {
		next[p.Key.Hash], ranges = p.Key.Head, append(ranges, queueRange(pipeline, p.Key, p.N))
	}
	var data []byte
	err := each(ctx, s.db.Snapshot(), queueTable, rowstore.Union(ranges), 0, func(r row) error {
		if r.Seq != next[r.KeyHash] {
			return nil
		}
		if r.Piece == 0 {
			data = slices.Grow(r.Data, int(r.Pieces-1)*pieceSize)
		} else {
			data = append(data, r.Data...)
		}
		if r.Piece < r.Pieces-1 {
			return nil
		}
		item := Item{Data: data, CommitTime: r.CommitTimestamp, Repair: r.Repair}
		items[r.KeyHash], next[r.KeyHash] = append(items[r.KeyHash], item), r.Seq+item.Len()
		maxBytes -= len(data)
		if maxBytes <= 0 {
			return errEnough
		}
		return nil
	})
	if errors.Is(err, errEnough) {
		err = nil
	}
	return items, err
}

// A Settlement is what one attempt did to a queue. It counts only if the head
// is still where the attempt saw it; if not, another has done its work.
type Settlement struct {
	Key KeyStatus
	// Done are the leading items that leave the queue.
	Done []Item
	// Letters are those of them that were set aside, and Moved what became of a
	// table's that went to their keys' queues.
	Letters []Letter
	Moved   []Entry
	// Failure is the state of what is left.
	Failure Failure
}

// Settled is the result of [Store.Settle].
type Settled struct {
	// Emptied has the hashes of the queues that are gone.
	Emptied []string
	Touched
}

// Settle records attempts in one commit.
func (s *Store) Settle(ctx context.Context, p *Pipeline, settlements ...Settlement) (result Settled, err error) {
	hashes := make([]string, len(settlements))
	for i, settlement := range settlements {
		hashes[i] = settlement.Key.Hash
	}
	err = s.fenced(ctx, p.Term, func(ctx context.Context, txn rowstore.Txn) error {
		queues, err := lockQueues(ctx, txn, p.Pipeline, hashes)
		if err != nil {
			return err
		}
		valid := slices.DeleteFunc(slices.Clone(settlements), func(s Settlement) bool {
			return queues[s.Key.Hash].Head != s.Key.Head
		})
		var letters []Letter
		var moved []Entry
		for _, settlement := range valid {
			letters = append(letters, settlement.Letters...)
			moved = append(moved, settlement.Moved...)
		}
		result.Emptied, err = dequeue(ctx, txn, p.Pipeline, queues, valid)
		if err != nil {
			return err
		}
		result.Touched, err = appendUnlisted(ctx, txn, p, fromWorker, moved)
		if err != nil {
			return err
		}
		if err := addDeadLetters(ctx, txn, p.Pipeline, letters); err != nil {
			return err
		}
		return relist(ctx, txn, p.Pipeline, HashesOf(result.Begun), result.Emptied)
	})
	if err != nil {
		return Settled{}, err
	}
	return result, nil
}

func dequeue(
	ctx context.Context, txn rowstore.Txn, pipeline string, queues map[string]queue, settlements []Settlement,
) (emptied []string, err error) {
	var mutations []rowstore.Mutation
	var heads []rowstore.Key
	for _, s := range settlements {
		q := queues[s.Key.Hash]
		for _, item := range s.Done {
			q.Head += item.Len()
			q.QueuedBytes -= int64(len(item.Data))
		}
		queues[q.Hash] = q
		if len(s.Done) > 0 {
			mutations = append(mutations, rowstore.Delete(queueTable, queueRange(pipeline, s.Key, q.Head-s.Key.Head)))
		}
		if q.Depth() == 0 {
			emptied = append(emptied, q.Hash)
			mutations = append(mutations, rowstore.Delete(keysTable, rowstore.Key{pipeline, q.Hash}))
			continue
		}
		mutations = append(mutations,
			updateKey(pipeline, q.Hash, s.Failure.into(cells{"Head": q.Head, "QueuedBytes": q.QueuedBytes})))
		if len(s.Done) > 0 {
			heads = append(heads, rowstore.Key{pipeline, q.Hash, q.Head, 0})
		}
	}
	if err := txn.Write(mutations...); err != nil || len(heads) == 0 {
		return emptied, err
	}
	type head struct {
		KeyHash         string
		CommitTimestamp time.Time
	}
	return emptied, each(ctx, txn, queueTable, rowstore.Keys(heads), 0, func(h head) error {
		q := queues[h.KeyHash]
		if q.Head >= q.StragglersEnd.Int64 {
			q.StragglerTime = sql.NullTime{}
		}
		return txn.Write(updateKey(pipeline, q.Hash, cells{
			"Oldest": earliest(h.CommitTimestamp, q.StragglerTime.Time),
			"Dip":    q.StragglerTime,
		}))
	})
}
