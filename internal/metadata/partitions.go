package metadata

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline/internal/gate"
	"github.com/tideline-cdc/tideline/internal/position"
)

// PartitionState only moves forward, in the order of its constants.
type PartitionState string

// The states of a partition.
const (
	Created   PartitionState = "CREATED"
	Scheduled PartitionState = "SCHEDULED"
	Reading   PartitionState = "RUNNING"
	Finished  PartitionState = "FINISHED"
)

// RootID is the ID of the partition whose token is NULL.
const RootID = "root"

// PageSize is how many partitions one commit may write. With 22 columns each
// that stays well under Spanner's 80,000 mutations.
const PageSize = 1000

// PartitionID returns the short name that a token has in keys and workflow IDs.
func PartitionID(token string) string {
	if token == "" {
		return RootID
	}
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:10])
}

// PartitionIDs is [PartitionID] for each token that is not empty.
func PartitionIDs(tokens []string) (ids []string) {
	for _, token := range tokens {
		if token != "" {
			ids = append(ids, PartitionID(token))
		}
	}
	return ids
}

// An Announcement is a partition to insert: one of the stream, or a task of the
// snapshot, which is scheduled, leased and supervised in the same way.
type Announcement struct {
	Token   string
	Parents []string
	Start   time.Time
	// SnapshotTable and SnapshotTask are set for a task of the snapshot.
	SnapshotTable string
	SnapshotTask  []byte
}

func (a Announcement) insert(p *Pipeline) *spanner.Mutation {
	return spanner.InsertMap(partitionsTable, cells{
		"Pipeline": p.Pipeline, "PartitionId": PartitionID(a.Token),
		"PartitionToken": spanner.NullString{StringVal: a.Token, Valid: a.Token != ""}, "ParentTokens": a.Parents,
		"StartTimestamp": a.Start, "EndTimestamp": nullable(p.Leg.End),
		"HeartbeatMillis": time.Duration(p.Settings.Source.HeartbeatInterval).Milliseconds(),
		"State":           Created, "Watermark": a.Start, "CreatedAt": spanner.CommitTimestamp,
		"Lease": 0, "Changes": 0, "SnapshotTable": a.SnapshotTable, "SnapshotTask": a.SnapshotTask, "Hint": "", "Error": "",
	})
}

func updatePartition(pipeline, id string, changed cells) *spanner.Mutation {
	changed["Pipeline"], changed["PartitionId"] = pipeline, id
	return spanner.UpdateMap(partitionsTable, changed)
}

// A Problem is why something makes no progress. The zero Problem is none.
type Problem struct {
	// Hint holds no row data. Error may, and never leaves this database but
	// for an operator's terminal.
	Hint  string
	Error string
}

// A PartitionStatus is the small columns of a partition.
type PartitionStatus struct {
	ID             string `spanner:"PartitionId"`
	State          PartitionState
	StartTimestamp time.Time
	Watermark      time.Time
	CreatedAt      time.Time
	CheckpointAt   spanner.NullTime
	// Lease is zero while no reader has the partition.
	Lease         int64
	Changes       int64
	SnapshotTable string
	Problem
}

// IsUnfinishedSnapshot reports whether this is a snapshot task that is left to do.
func (p PartitionStatus) IsUnfinishedSnapshot() bool {
	return p.SnapshotTable != "" && p.State != Finished
}

// A Partition is a partition's whole row.
type Partition struct {
	PartitionStatus
	PartitionToken                     spanner.NullString
	ParentTokens                       []string
	ScheduledAt, RunningAt, FinishedAt spanner.NullTime
	Seen                               []byte
	MovedTo                            []string
	SnapshotTask                       []byte
}

// Position returns how far the partition's changes have been handed over.
func (p Partition) Position() position.Position {
	return position.Position{Time: p.Watermark, Seen: position.UnpackSeen(p.Seen), MovedTo: p.MovedTo}
}

// Partition returns a partition, or [ErrNotFound].
func (s *Store) Partition(ctx context.Context, pipeline, id string) (Partition, error) {
	return one[Partition](ctx, s.db.Single(), partitionsTable, spanner.Key{pipeline, id})
}

// Partitions returns all of a pipeline's partitions.
func (s *Store) Partitions(ctx context.Context, pipeline string) ([]Partition, error) {
	return all[Partition](ctx, s.db.Single(), partitionsTable, rowsOf(pipeline))
}

// Unfinished returns the partitions that are left to read.
func (s *Store) Unfinished(ctx context.Context, pipeline string) ([]PartitionStatus, error) {
	partitions, err := all[PartitionStatus](ctx, s.db.Single(), partitionsTable, rowsOf(pipeline))
	return slices.DeleteFunc(partitions, func(p PartitionStatus) bool { return p.State == Finished }), err
}

// Progress returns what a gate needs to know of those partitions that exist.
func (s *Store) Progress(ctx context.Context, pipeline string, ids []string) (map[string]gate.Progress, error) {
	type row struct {
		ID        string `spanner:"PartitionId"`
		State     PartitionState
		Watermark time.Time
		MovedTo   []string
	}
	known := make(map[string]gate.Progress, len(ids))
	err := each(ctx, s.db.Single(), partitionsTable, keysOf(pipeline, ids), 0, func(r row) error {
		known[r.ID] = gate.Progress{Finished: r.State == Finished, Position: position.Position{Time: r.Watermark, MovedTo: r.MovedTo}}
		return nil
	})
	return known, err
}

// Lease gives the partition to a new reader, and so takes it from any other.
// It returns the row as it was before. A finished partition gets no lease.
func (s *Store) Lease(ctx context.Context, term Term, id string) (p Partition, lease int64, err error) {
	lease = random()
	err = s.fenced(ctx, term, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		if p, err = one[Partition](ctx, txn, partitionsTable, spanner.Key{term.Pipeline, id}); err != nil || p.State == Finished {
			return err
		}
		changed := cells{"Lease": lease, "State": Reading, "CheckpointAt": spanner.CommitTimestamp}
		if !p.RunningAt.Valid {
			changed["RunningAt"] = spanner.CommitTimestamp
		}
		return write(txn, updatePartition(term.Pipeline, id, changed))
	})
	return p, lease, err
}
