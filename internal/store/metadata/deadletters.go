package metadata

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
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
	ID         string    `column:"ChangeId"`
	Table      string    `column:"TableName"`
	KeyJSON    string    `column:"KeyJson"`
	CommitTime time.Time `column:"CommitTimestamp"`
	Reason     Reason
	Error      string
	CreatedAt  time.Time
}

// A Letter is a change to set aside.
type Letter struct {
	Item   Item
	Reason Reason
	Cause  string
}

// AddDeadLetters sets changes aside that were never queued.
func (s *Store) AddDeadLetters(ctx context.Context, term Term, letters []Letter) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		return addDeadLetters(ctx, txn, term.Pipeline, letters)
	})
}

func addDeadLetters(ctx context.Context, txn rowstore.Txn, pipeline string, letters []Letter) error {
	if len(letters) == 0 {
		return nil
	}
	var mutations []rowstore.Mutation
	added := make(map[string]bool)
	for _, letter := range letters {
		change, err := letter.Item.Change()
		if err != nil {
			return err
		}
		added[change.ID] = true
		mutations = storedLetter{DeadLetter{
			ID: change.ID, Table: change.Table, KeyJSON: change.Key.String(), CommitTime: letter.Item.CommitTime,
			Reason: letter.Reason, Error: letter.Cause, CreatedAt: rowstore.CommitTimestamp,
		}, letter.Item.Data}.replace(mutations, pipeline)
	}
	// A change that was read twice can be set aside twice.
	existing, err := existingDeadLetters(ctx, txn, pipeline, slices.Collect(maps.Keys(added)))
	if err != nil {
		return err
	}
	if err := countDeadLetters(ctx, txn, pipeline, int64(len(added)-len(existing))); err != nil {
		return err
	}
	return txn.Write(mutations...)
}

// A storedLetter is a dead letter with its change.
type storedLetter struct {
	DeadLetter
	Data []byte
}

// replace appends the mutations that put the letter in place of any with its ID.
func (l storedLetter) replace(mutations []rowstore.Mutation, pipeline string) []rowstore.Mutation {
	mutations = append(mutations, rowstore.Delete(deadLettersTable, rowstore.Prefix{pipeline, l.ID}))
	for i, piece := range slices.Collect(slices.Chunk(l.Data, pieceSize)) {
		mutations = append(mutations, rowstore.Upsert(deadLettersTable, cells{
			"Pipeline": pipeline, "ChangeId": l.ID, "Piece": i, "TableName": l.Table, "KeyJson": l.KeyJSON,
			"CommitTimestamp": l.CommitTime,
			"Reason":          l.Reason,
			"Error":           clip(l.Error),
			"CreatedAt":       l.CreatedAt,
			"Data":            piece,
		}))
	}
	return mutations
}

func existingDeadLetters(
	ctx context.Context, txn rowstore.Reader, pipeline string, ids []string,
) (existing []string, err error) {
	type row struct {
		ID string `column:"ChangeId"`
	}
	var firstPieces []rowstore.Key
	for _, id := range ids {
		firstPieces = append(firstPieces, rowstore.Key{pipeline, id, 0})
	}
	if len(ids) == 0 {
		return nil, nil
	}
	err = each(ctx, txn, deadLettersTable, rowstore.Keys(firstPieces), 0, func(r row) error {
		existing = append(existing, r.ID)
		return nil
	})
	return existing, err
}

// countDeadLetters keeps a total, so that status need not scan the table.
func countDeadLetters(ctx context.Context, txn rowstore.Txn, pipeline string, delta int64) error {
	row, err := one[struct{ DeadLetters int64 }](ctx, forUpdate{txn}, pipelinesTable, rowstore.Key{pipeline})
	if err != nil {
		return err
	}
	return txn.Write(updatePipeline(pipeline, cells{"DeadLetters": row.DeadLetters + delta}))
}

// DeadLetters returns a pipeline's dead letters, oldest commit first.
func (s *Store) DeadLetters(ctx context.Context, pipeline string) ([]DeadLetter, error) {
	letters, err := all[DeadLetter](ctx, s.db.Snapshot(), deadLettersTable, rowsOf(pipeline))
	letters = slices.CompactFunc(letters, func(a, b DeadLetter) bool { return a.ID == b.ID }) // one for all its pieces
	slices.SortStableFunc(letters, func(a, b DeadLetter) int { return a.CommitTime.Compare(b.CommitTime) })
	return letters, err
}

// DeadLetter returns a dead letter with its change, or [ErrNotFound].
func (s *Store) DeadLetter(ctx context.Context, pipeline, id string) (DeadLetter, Item, error) {
	return readDeadLetter(ctx, s.db.Snapshot(), pipeline, id)
}

func readDeadLetter(
	ctx context.Context, txn rowstore.Reader, pipeline, id string,
) (letter DeadLetter, item Item, err error) {
	err = each(ctx, txn, deadLettersTable, rowstore.Prefix{pipeline, id}, 0, func(r storedLetter) error {
		letter = r.DeadLetter
		item.CommitTime = r.CommitTime
		item.Data = append(item.Data, r.Data...)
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
	return s.removeDeadLetter(ctx, p.Pipeline,
		id, func(ctx context.Context, txn rowstore.Txn, letter DeadLetter, item Item) error {
			item.Repair = repair
			_, err := appendEntries(ctx, txn, p, "", []Entry{{
				Hash:    p.KeyHash(rowcodec.RowOf(letter.Table, letter.KeyJSON)),
				Table:   letter.Table,
				KeyJSON: letter.KeyJSON,
				Items:   []Item{item},
			}})
			return err
		})
}

// Purge deletes a dead letter for good.
func (s *Store) Purge(ctx context.Context, pipeline, id string) error {
	return s.removeDeadLetter(ctx, pipeline, id,
		func(context.Context, rowstore.Txn, DeadLetter, Item) error { return nil })
}

func (s *Store) removeDeadLetter(
	ctx context.Context, pipeline, id string, then func(context.Context, rowstore.Txn, DeadLetter, Item) error,
) error {
	return s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) error {
		letter, item, err := readDeadLetter(ctx, txn, pipeline, id)
		if err != nil {
			return err
		}
		if err := countDeadLetters(ctx, txn, pipeline, -1); err != nil {
			return err
		}
		if err := txn.Write(rowstore.Delete(deadLettersTable, rowstore.Prefix{pipeline, id})); err != nil {
			return err
		}
		return then(ctx, txn, letter, item)
	})
}
