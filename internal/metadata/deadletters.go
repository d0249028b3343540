package metadata

import (
	"context"
	"errors"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline/internal/rowcodec"
)

// Reason is why a change became a dead letter.
type Reason string

// The reasons.
const (
	Refused Reason = "refused"
	Skipped Reason = "skipped"
)

// A DeadLetter describes a change that was set aside.
type DeadLetter struct {
	ID         string    `spanner:"ChangeId"`
	Table      string    `spanner:"TableName"`
	KeyJSON    string    `spanner:"KeyJson"`
	CommitTime time.Time `spanner:"CommitTimestamp"`
	Reason     Reason
	Error      string
	CreatedAt  time.Time
}

// Bury moves the item at the key's head to the dead letters, in one commit,
// and reports whether that emptied the queue.
func (s *Store) Bury(ctx context.Context, pipeline string, key Key, item Item, reason Reason, cause string) (drained bool, err error) {
	change, err := item.Change()
	if err != nil {
		return false, err
	}
	return s.atHead(ctx, pipeline, key.KeyStatus, func(ctx context.Context, txn *spanner.ReadWriteTransaction, status KeyStatus) (bool, error) {
		// A change that was read twice can be buried twice.
		_, err := one[DeadLetter](ctx, txn, deadLettersTable, spanner.Key{pipeline, change.ID, 0})
		if errors.Is(err, ErrNotFound) {
			err = countDeadLetter(ctx, txn, pipeline, +1)
		}
		if err != nil {
			return false, err
		}
		mutations := []*spanner.Mutation{spanner.Delete(deadLettersTable, spanner.Key{pipeline, change.ID}.AsPrefix())}
		for i, piece := range slices.Collect(slices.Chunk(item.Data, pieceSize)) {
			mutations = append(mutations, spanner.InsertOrUpdateMap(deadLettersTable, cells{
				"Pipeline": pipeline, "ChangeId": change.ID, "Piece": i, "TableName": key.Table, "KeyJson": key.KeyJSON,
				"CommitTimestamp": item.CommitTime, "Reason": reason, "Error": clip(cause),
				"CreatedAt": spanner.CommitTimestamp, "Data": piece,
			}))
		}
		if err := write(txn, mutations...); err != nil {
			return false, err
		}
		return dequeue(ctx, txn, pipeline, status, []Item{item})
	})
}

// countDeadLetter keeps a total, so that status need not scan the table.
func countDeadLetter(ctx context.Context, txn *spanner.ReadWriteTransaction, pipeline string, delta int64) error {
	row, err := one[struct{ DeadLetters int64 }](ctx, txn, pipelinesTable, spanner.Key{pipeline})
	if err != nil {
		return err
	}
	return write(txn, updatePipeline(pipeline, cells{"DeadLetters": row.DeadLetters + delta}))
}

// DeadLetters returns a pipeline's dead letters, oldest commit first.
func (s *Store) DeadLetters(ctx context.Context, pipeline string) ([]DeadLetter, error) {
	letters, err := all[DeadLetter](ctx, s.db.Single(), deadLettersTable, rowsOf(pipeline))
	letters = slices.CompactFunc(letters, func(a, b DeadLetter) bool { return a.ID == b.ID }) // one for all its pieces
	slices.SortStableFunc(letters, func(a, b DeadLetter) int { return a.CommitTime.Compare(b.CommitTime) })
	return letters, err
}

// DeadLetter returns a dead letter with its change, or [ErrNotFound].
func (s *Store) DeadLetter(ctx context.Context, pipeline, id string) (DeadLetter, Item, error) {
	return readDeadLetter(ctx, s.db.Single(), pipeline, id)
}

func readDeadLetter(ctx context.Context, txn reader, pipeline, id string) (letter DeadLetter, item Item, err error) {
	type row struct {
		DeadLetter
		Data []byte
	}
	err = each(ctx, txn, deadLettersTable, spanner.Key{pipeline, id}.AsPrefix(), 0, func(r row) error {
		letter, item.CommitTime, item.Data = r.DeadLetter, r.CommitTime, append(item.Data, r.Data...)
		return nil
	})
	if err == nil && letter.ID == "" {
		err = ErrNotFound
	}
	return letter, item, err
}

// Redrive moves a dead letter to the tail of its key's queue. With repair, the
// source row is written in its place, since later changes have overtaken it.
func (s *Store) Redrive(ctx context.Context, p *Pipeline, id string, repair bool) error {
	return s.removeDeadLetter(ctx, p.Pipeline, id, func(ctx context.Context, txn *spanner.ReadWriteTransaction, letter DeadLetter, item Item) error {
		item.Repair = repair
		_, err := appendEntries(ctx, txn, p.Pipeline, "", []Entry{{
			Hash: p.KeyHash(rowcodec.RowOf(letter.Table, letter.KeyJSON)), Table: letter.Table, KeyJSON: letter.KeyJSON, Items: []Item{item},
		}})
		return err
	})
}

// Purge deletes a dead letter for good.
func (s *Store) Purge(ctx context.Context, pipeline, id string) error {
	return s.removeDeadLetter(ctx, pipeline, id, func(context.Context, *spanner.ReadWriteTransaction, DeadLetter, Item) error { return nil })
}

func (s *Store) removeDeadLetter(ctx context.Context, pipeline, id string, then func(context.Context, *spanner.ReadWriteTransaction, DeadLetter, Item) error) error {
	return s.db.Transact(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		letter, item, err := readDeadLetter(ctx, txn, pipeline, id)
		if err != nil {
			return err
		}
		if err := countDeadLetter(ctx, txn, pipeline, -1); err != nil {
			return err
		}
		if err := write(txn, spanner.Delete(deadLettersTable, spanner.Key{pipeline, id}.AsPrefix())); err != nil {
			return err
		}
		return then(ctx, txn, letter, item)
	})
}
