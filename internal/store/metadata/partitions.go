package metadata

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/gate"
	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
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

// PageSize is how many partitions one commit may write. With 24 columns and an index each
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
// snapshot, which is scheduled in the same way.
type Announcement struct {
	Token   string
	Parents []string
	Start   time.Time
	// SnapshotTable and SnapshotTask are set for a task of the snapshot.
	SnapshotTable string
	SnapshotTask  []byte
	// Shard, if not nil, is the number of one in the same commit that takes the partition.
	Shard *int64
}

func (a Announcement) insert(p *Pipeline) rowstore.Mutation {
	return rowstore.Insert(partitionsTable, a.cells(p))
}

func (a Announcement) cells(p *Pipeline) cells {
	return cells{
		"Pipeline": p.Pipeline, "PartitionId": PartitionID(a.Token),
		"PartitionToken": sql.NullString{String: a.Token, Valid: a.Token != ""}, "ParentTokens": a.Parents,
		"StartTimestamp": a.Start, "EndTimestamp": nullable(p.ReadSpan.End),
		"HeartbeatMillis": time.Duration(p.Settings.Source.HeartbeatInterval).Milliseconds(),
		"State":           Created, "Watermark": a.Start, "CreatedAt": rowstore.CommitTimestamp,
		"Lease":         0,
		"Changes":       0,
		"SnapshotTable": a.SnapshotTable,
		"SnapshotTask":  a.SnapshotTask,
		"Hint":          "",
		"Error":         "",
	}
}

func updatePartition(pipeline, id string, changed cells) rowstore.Mutation {
	changed["Pipeline"], changed["PartitionId"] = pipeline, id
	return rowstore.Update(partitionsTable, changed)
}

// A Problem is why something makes no progress. The zero Problem is none.
type Problem struct {
	// Hint has no row data. Error may, and never leaves this database but
	// for an operator's terminal.
	Hint  string
	Error string
}

// A PartitionStatus is the small columns of a partition.
type PartitionStatus struct {
	ID             string `column:"PartitionId"`
	State          PartitionState
	StartTimestamp time.Time
	Watermark      time.Time
	CreatedAt      time.Time
	CheckpointAt   sql.NullTime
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
	PartitionToken                     sql.NullString
	ParentTokens                       []string
	ScheduledAt, RunningAt, FinishedAt sql.NullTime
	Seen                               []byte
	MovedTo                            []string
	SnapshotTask                       []byte
}

// Position returns how far the partition's changes have been handed over.
func (p Partition) Position() position.Position {
	return position.Position{Time: p.Watermark, Seen: position.UnpackSeen(p.Seen), MovedTo: p.MovedTo}
}

// Partition returns a partition's own row, or [ErrNotFound].
func (s *Store) Partition(ctx context.Context, pipeline, id string) (Partition, error) {
	return one[Partition](ctx, s.db.Snapshot(), partitionsTable, rowstore.Key{pipeline, id})
}

// Partitions returns all of a pipeline's partitions, each with what its shard knows of it.
func (s *Store) Partitions(ctx context.Context, pipeline string) (partitions []PlacedPartition, err error) {
	snapshot := s.db.Snapshot()
	shards, err := all[Shard](ctx, snapshot, shardsTable, rowsOf(pipeline))
	if err != nil {
		return nil, err
	}
	err = each(ctx, snapshot, partitionsTable, rowsOf(pipeline), 0, func(row PlacedPartition) error {
		if i := slices.IndexFunc(shards, func(s Shard) bool {
			return row.Shard.Valid && s.Number == row.Shard.Int64
		}); i >= 0 {
			row.Partition = shards[i].cover(row.Partition)
		}
		partitions = append(partitions, row)
		return nil
	})
	return partitions, err
}

// Unassigned returns the partitions that stand for themselves in a survey: all but
// those that a shard has, and those that are finished and counted.
func (s *Store) Unassigned(ctx context.Context, pipeline string) ([]PartitionStatus, error) {
	return partitionsOf[PartitionStatus](ctx, s.db.Snapshot(), pipeline, sql.NullInt64{})
}

// Progress returns what a gate needs to know of those partitions that exist.
func (s *Store) Progress(ctx context.Context, pipeline string, ids []string) (map[string]gate.Progress, error) {
	type row struct {
		ID        string `column:"PartitionId"`
		State     PartitionState
		Watermark time.Time
		MovedTo   []string
	}
	known := make(map[string]gate.Progress, len(ids))
	err := each(ctx, s.db.Snapshot(), partitionsTable, keysOf(pipeline, ids), 0, func(r row) error {
		known[r.ID] = gate.Progress{
			Finished: r.State == Finished,
			Position: position.Position{Time: r.Watermark, MovedTo: r.MovedTo},
		}
		return nil
	})
	return known, err
}
