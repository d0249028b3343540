package metadata

import (
	"context"
	"database/sql"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/rowstore"
)

// A KeyStatus describes a key's queue without revealing the key. A key has a
// row exactly while its queue is not empty.
type KeyStatus struct {
	Hash  string `column:"KeyHash"`
	Table string `column:"TableName"`
	// PartitionID is the reader that began the queue.
	PartitionID string `column:"PartitionId"`
	// Head and Tail bound the queue's sequence numbers. A queue begins at a
	// random one, so that a worker that wakes up late cannot take a new queue
	// for the one that it was applying.
	Head, Tail  int64
	QueuedBytes int64
	// Oldest is no later than the commit time of any queued change.
	Oldest time.Time
	// VisitedAt is when the queue was made, or its workflow last acted on it.
	VisitedAt time.Time
	// Held is true once the failure is blamed on this key, not on an outage.
	Held bool
	// Failures counts the failed attempts at the head.
	Failures   int64
	FailedAt   sql.NullTime
	ErrorClass tideline.ErrorClass
	Hint       string
}

// Depth is the number of queued changes.
func (k KeyStatus) Depth() int64 { return k.Tail - k.Head }

// wholeTable stands in PartitionID for the queue of a whole table.
const wholeTable = "*"

// IsTable reports whether this is a whole table's queue. Its changes come after
// those in the queues of the table's keys.
func (k KeyStatus) IsTable() bool { return k.PartitionID == wholeTable }

// FromDrainer stands in PartitionID for a queue that no one partition began.
const FromDrainer = "queues"

// TableRefused is the ErrorClass of a failure that is the whole table's.
const TableRefused = protocol.ClassTable

// HeldTables returns, for each table that the sink refuses, the queue that says so.
func HeldTables(keys []KeyStatus) map[string]KeyStatus {
	held := make(map[string]KeyStatus)
	for _, key := range keys {
		if key.ErrorClass == TableRefused && !held[key.Table].IsTable() {
			held[key.Table] = key
		}
	}
	return held
}

// A Key is a KeyStatus with its row data.
type Key struct {
	KeyStatus
	// KeyJSON is [tideline.Key.String].
	KeyJSON string `column:"KeyJson"`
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
	// NotBefore is when the sink's Retry-After ends, if it gave one.
	NotBefore time.Time
}

// into adds the failure, and the visit that found it, to a key's cells. That ends any claim.
func (f Failure) into(c cells) cells {
	c["Held"], c["Failures"], c["FailedAt"], c["ErrorClass"] = f.Held, f.Count, nullable(f.At), f.Class
	c["Hint"], c["Error"], c["VisitedAt"] = clip(f.Hint), clip(f.Error), rowstore.CommitTimestamp
	c["ClaimedBy"], c["ClaimedUntil"] = retryAfter, nullable(f.NotBefore)
	return c
}

// Key returns a key that has a queue, or [ErrNotFound].
func (s *Store) Key(ctx context.Context, pipeline, hash string) (Key, error) {
	return one[Key](ctx, s.db.Snapshot(), keysTable, rowstore.Key{pipeline, hash})
}

// Keys returns all the keys that have a queue, by a strong read.
func (s *Store) Keys(ctx context.Context, pipeline string) ([]Key, error) {
	old, err := s.isOld(ctx)
	if err != nil {
		return nil, err
	} else if old {
		return all[Key](ctx, s.db.Snapshot(), keysTable, rowsOf(pipeline))
	}
	return listedKeys[Key](ctx, s.db.Snapshot(), pipeline)
}

// KeyStatuses returns those of the keys that have a queue, by a strong read.
func (s *Store) KeyStatuses(ctx context.Context, pipeline string, hashes []string) (map[string]KeyStatus, error) {
	keys, err := some[KeyStatus](ctx, s.db.Snapshot(), keysTable, pipeline, hashes)
	found := make(map[string]KeyStatus, len(keys))
	for _, key := range keys {
		found[key.Hash] = key
	}
	return found, err
}

// KeysOf returns those of the keys that have a queue, if the term still lasts.
// A pipeline that has taken the name since may have another sink.
func (s *Store) KeysOf(ctx context.Context, term Term, hashes []string) ([]Key, error) {
	snapshot := s.db.Snapshot()
	if err := checkTerm(ctx, snapshot, term); err != nil {
		return nil, err
	}
	return some[Key](ctx, snapshot, keysTable, term.Pipeline, hashes)
}

// A Claimant is one who may apply a key's queue.
type Claimant string

// The claimants. Each is alone of its kind, by its workflow's ID.
const (
	KeyWorkflow Claimant = "workflow"
	Drainer     Claimant = "drainer"
	// retryAfter claims a key for as long as the sink has asked not to see it.
	retryAfter Claimant = "retry-after"
)

// A Claim keeps others from applying some keys' queues.
type Claim struct {
	By    Claimant
	Until time.Time
	// Ordered is true if an operator asked for this, whatever the sink's Retry-After.
	Ordered bool
}

// A ClaimedKey is a key, and whether a claim got it.
type ClaimedKey struct {
	Key
	// Busy is zero if it did. Otherwise it is when the other's claim ends, and
	// RetryAfter is true if that is the sink's.
	Busy       time.Time
	RetryAfter bool
}

// ClaimKeys claims those of the keys that have a queue, until they are settled.
func (s *Store) ClaimKeys(ctx context.Context, term Term, hashes []string, claim Claim) (keys []ClaimedKey, err error) {
	type row struct {
		Key
		ClaimedBy    sql.NullString
		ClaimedUntil sql.NullTime
	}
	err = s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		rows, err := some[row](ctx, forUpdate{txn}, keysTable, term.Pipeline, hashes)
		if err != nil {
			return err
		}
		keys = nil
		var mutations []rowstore.Mutation
		for _, r := range rows {
			other, until := Claimant(r.ClaimedBy.String), r.ClaimedUntil.Time
			if other != claim.By && until.After(time.Now()) && (other != retryAfter || !claim.Ordered) {
				keys = append(keys, ClaimedKey{r.Key, until, other == retryAfter})
				continue
			}
			keys = append(keys, ClaimedKey{Key: r.Key})
			mutations = append(mutations, updateKey(term.Pipeline, r.Hash, cells{"ClaimedBy": claim.By, "ClaimedUntil": claim.Until}))
		}
		return txn.Write(mutations...)
	})
	return keys, err
}

func updateKey(pipeline, hash string, changed cells) rowstore.Mutation {
	changed["Pipeline"], changed["KeyHash"] = pipeline, hash
	return rowstore.Update(keysTable, changed)
}
