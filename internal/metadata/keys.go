package metadata

import (
	"context"
	"errors"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
)

// A KeyStatus describes a key's queue without revealing the key. A key has a
// row exactly while its queue is not empty.
type KeyStatus struct {
	Hash  string `spanner:"KeyHash"`
	Table string `spanner:"TableName"`
	// PartitionID is the reader that began the queue.
	PartitionID string `spanner:"PartitionId"`
	// Head and Tail bound the queue's sequence numbers. A queue begins at a
	// random one, so that a worker that wakes up late cannot take a new queue
	// for the one that it was applying.
	Head, Tail  int64
	QueuedBytes int64
	// Oldest is the commit time of the change at the head.
	Oldest time.Time
	// VisitedAt is when the queue was made, or its workflow last acted on it.
	VisitedAt time.Time
	// Held is true once the failure is blamed on this key, not on an outage.
	Held bool
	// Failures counts the failed attempts at the head.
	Failures   int64
	FailedAt   spanner.NullTime
	ErrorClass tideline.ErrorClass
	Hint       string
}

// Depth is the number of queued changes.
func (k KeyStatus) Depth() int64 { return k.Tail - k.Head }

// A Key is a KeyStatus with its row data.
type Key struct {
	KeyStatus
	// KeyJSON is [tideline.Key.String].
	KeyJSON string `spanner:"KeyJson"`
	Error   string
}

// A Failure is the state of a key whose head the sink has not taken. The zero
// Failure is a healthy key.
type Failure struct {
	Problem
	Class tideline.ErrorClass
	Held  bool
	Count int64
	At    time.Time
}

// into adds the failure, and the visit that found it, to a key's cells.
func (f Failure) into(c cells) cells {
	c["Held"], c["Failures"], c["FailedAt"], c["ErrorClass"] = f.Held, f.Count, nullable(f.At), f.Class
	c["Hint"], c["Error"], c["VisitedAt"] = clip(f.Hint), clip(f.Error), spanner.CommitTimestamp
	return c
}

// Key returns a key that has a queue, or [ErrNotFound].
func (s *Store) Key(ctx context.Context, pipeline, hash string) (Key, error) {
	return one[Key](ctx, s.db.Single(), keysTable, spanner.Key{pipeline, hash})
}

// Keys returns all the keys that have a queue, by a strong read.
func (s *Store) Keys(ctx context.Context, pipeline string) ([]Key, error) {
	return all[Key](ctx, s.db.Single(), keysTable, rowsOf(pipeline))
}

// KeyStatuses returns those of the keys that have a queue, by a strong read.
func (s *Store) KeyStatuses(ctx context.Context, pipeline string, hashes []string) (map[string]KeyStatus, error) {
	return readKeyStatuses(ctx, s.db.Single(), pipeline, hashes)
}

func readKeyStatuses(ctx context.Context, txn reader, pipeline string, hashes []string) (map[string]KeyStatus, error) {
	found := make(map[string]KeyStatus)
	if len(hashes) == 0 {
		return found, nil
	}
	err := each(ctx, txn, keysTable, keysOf(pipeline, hashes), 0, func(k KeyStatus) error {
		found[k.Hash] = k
		return nil
	})
	return found, err
}

// A headChange changes a queue at its head, and reports whether that empties it.
type headChange func(context.Context, *spanner.ReadWriteTransaction, KeyStatus) (drained bool, err error)

// atHead runs fn if the key's head is still where the caller saw it. If not,
// another attempt has done the caller's work, and nothing happens.
func (s *Store) atHead(ctx context.Context, pipeline string, seen KeyStatus, fn headChange) (drained bool, err error) {
	err = s.db.Transact(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		drained = false
		key, err := one[KeyStatus](ctx, txn, keysTable, spanner.Key{pipeline, seen.Hash})
		if errors.Is(err, ErrNotFound) || err == nil && key.Head != seen.Head {
			return nil
		} else if err != nil {
			return err
		}
		drained, err = fn(ctx, txn, key)
		return err
	})
	return drained && err == nil, err
}

// Fail records a failed attempt at the key's head.
func (s *Store) Fail(ctx context.Context, pipeline string, key KeyStatus, failure Failure) error {
	_, err := s.atHead(ctx, pipeline, key, func(_ context.Context, txn *spanner.ReadWriteTransaction, _ KeyStatus) (bool, error) {
		return false, write(txn, spanner.UpdateMap(keysTable, failure.into(cells{"Pipeline": pipeline, "KeyHash": key.Hash})))
	})
	return err
}
