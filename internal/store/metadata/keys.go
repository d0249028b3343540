package metadata

import (
	"cmp"
	"context"
	"database/sql"
	"maps"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// A KeyStatus describes a key's queue without revealing the key. A key has a
// row exactly while its queue is not empty.
type KeyStatus struct {
	Hash  string `column:"KeyHash"`
	Table string `column:"TableName"`
	// Origin tells a table's queue from a key's, and an operator's, for which it is empty.
	Origin string `column:"PartitionId"`
	// Owner says who applies a key's queue. See [Definition.HasWorkflow].
	Owner sql.NullString `column:"ClaimedBy"`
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
	// NotBefore is when the sink's Retry-After ends, if it gave one.
	NotBefore sql.NullTime `column:"ClaimedUntil"`
}

// IsFailing reports whether the last attempt at the head failed.
func (k KeyStatus) IsFailing() bool { return k.Held || k.Failures > 0 }

// WorkflowKey returns what stands for the key in Temporal.
func (k KeyStatus) WorkflowKey() protocol.Key { return protocol.Key{Table: k.Table, Hash: k.Hash} }

// ownedByWorkflow is the Owner of a queue that is not the drainer's.
const ownedByWorkflow = "workflow"

// HasWorkflow reports whether a queue is its key's workflow's to apply. Any other is the
// drainer's. A queue has one owner at a time, and only that one gives it away.
func (d Definition) HasWorkflow(k KeyStatus) bool {
	return !k.IsTable() && (k.Owner.String == ownedByWorkflow || d.Settings.Sequencing == tideline.SequencingWorkflow)
}

// OldestFirst orders queues by their oldest changes.
func OldestFirst(a, b KeyStatus) int {
	return cmp.Or(a.Oldest.Compare(b.Oldest), cmp.Compare(a.Hash, b.Hash))
}

// Depth is the number of queued changes.
func (k KeyStatus) Depth() int64 { return k.Tail - k.Head }

// The origins of a table's queue, and of a key's that a worker began.
const (
	wholeTable = "*"
	fromWorker = "queues"
)

// IsTable reports whether this is a whole table's queue. Its changes come after
// those in the queues of the table's keys.
func (k KeyStatus) IsTable() bool { return k.Origin == wholeTable }

// These are error classes beside the sink's own.
const (
	// TableRefused is that of a failure that is the whole table's.
	TableRefused = protocol.ClassTable
	// Suspected is that of a key that is not blamed, but makes way so that others can
	// show whether the sink works.
	Suspected tideline.ErrorClass = "suspected"
)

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

// into adds the failure, and the visit that found it, to a key's cells.
func (f Failure) into(c cells) cells {
	c["Held"] = f.Held
	c["Failures"] = f.Count
	c["FailedAt"] = nullable(f.At)
	c["ErrorClass"] = f.Class
	c["Hint"] = clip(f.Hint)
	c["Error"] = clip(f.Error)
	c["VisitedAt"] = rowstore.CommitTimestamp
	c["ClaimedUntil"] = nullable(f.NotBefore)
	return c
}

// Key returns a key that has a queue, or [ErrNotFound].
func (s *Store) Key(ctx context.Context, pipeline, hash string) (Key, error) {
	return one[Key](ctx, s.db.Snapshot(), keysTable, rowstore.Key{pipeline, hash})
}

// Keys returns all the keys that have a queue, by a strong read.
func (s *Store) Keys(ctx context.Context, pipeline string) ([]Key, error) {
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

// CheckTerm returns [ErrSuperseded] unless the term still lasts, by a strong read.
func (s *Store) CheckTerm(ctx context.Context, term Term) error {
	return checkTerm(ctx, s.db.Snapshot(), term)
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

// GiveToWorkflows makes those of the keys' queues that exist their workflows'. Only the
// drainer may call it, while it has no write of those keys under way.
func (s *Store) GiveToWorkflows(ctx context.Context, term Term, keys []Key) error {
	return s.change(ctx, term, keys, cells{"ClaimedBy": ownedByWorkflow, "VisitedAt": rowstore.CommitTimestamp})
}

// GiveToDrainer is the reverse, which only the key's workflow may call.
func (s *Store) GiveToDrainer(ctx context.Context, term Term, key Key) error {
	return s.change(ctx, term, []Key{key}, cells{"ClaimedBy": sql.NullString{}})
}

// change sets cells of those of the keys that have a queue.
func (s *Store) change(ctx context.Context, term Term, keys []Key, changed cells) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		queues, err := lockQueues(ctx, txn, term.Pipeline, HashesOf(keys))
		if err != nil {
			return err
		}
		var mutations []rowstore.Mutation
		for hash := range queues {
			mutations = append(mutations, updateKey(term.Pipeline, hash, maps.Clone(changed)))
		}
		return txn.Write(mutations...)
	})
}

func updateKey(pipeline, hash string, changed cells) rowstore.Mutation {
	changed["Pipeline"], changed["KeyHash"] = pipeline, hash
	return rowstore.Update(keysTable, changed)
}
