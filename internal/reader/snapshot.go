package reader

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/delivery"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
)

// CopySlots is how many snapshot chunks of one pipeline a worker reads at once.
const CopySlots = 8

// copySegmentBytes is how much of a chunk makes one segment.
const copySegmentBytes = 512 << 10

const (
	// A table that takes longer to copy than the source keeps versions would
	// lose its chunks every time. After this many cuts, a table sink's copy
	// walks the table in key order, each step at a timestamp of its own.
	maxCuts  = 2
	stepRows = 20_000
)

// A snapshotTask is what a snapshot's row in the partition table has to do.
// Without a chunk, that is to cut its table into chunks and announce them.
type snapshotTask struct {
	// Generation counts how often the table's chunks were lost.
	Generation int           `json:"generation,omitempty"`
	Chunk      *source.Chunk `json:"chunk,omitempty"`
	// After is the last key of a walk's previous step.
	After tideline.Key `json:"after,omitempty"`
}

// SnapshotTable returns the task that begins a table's snapshot at a time.
func SnapshotTable(table string, at time.Time) metadata.Announcement {
	return announceTask(table, at, snapshotTask{})
}

// announceTask names a task by its content, so that announcing it twice inserts it once.
func announceTask(table string, at time.Time, task snapshotTask, parents ...string) metadata.Announcement {
	encoded, _ := json.Marshal(task) // it holds nothing that JSON cannot
	return metadata.Announcement{
		Token: fmt.Sprintf("snapshot/%s/%x", table, sha256.Sum256(encoded)), Parents: parents,
		Start: at, SnapshotTable: table, SnapshotTask: encoded,
	}
}

func (l *lease) waitForCopySlot(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, briefWait)
	defer cancel()
	if l.Copying.Acquire(ctx, 1) != nil {
		return waiting("waiting for a worker with room for another snapshot chunk")
	}
	return nil
}

// copy does a snapshot task from its beginning.
func (l *lease) copy(ctx context.Context) error {
	var task snapshotTask
	if err := json.Unmarshal(l.partition.SnapshotTask, &task); err != nil {
		return blocked("the stored snapshot task is damaged")
	}
	l.mark.Changes = 0
	err := l.perform(ctx, task)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case source.IsTooOld(err) && !l.hasVersions():
		return blocked("the snapshot of %s at %s is older than the source's version retention. An event sink cannot go on at a newer time; "+
			"raise the database's version_retention_period, then delete the pipeline and start it again",
			l.partition.SnapshotTable, l.SnapshotAt.Format(time.RFC3339Nano))
	case err != nil:
		return blocked("the snapshot of %s fails, and is being retried: %s", l.partition.SnapshotTable, spanner.ErrDesc(err))
	default:
		return l.flush(ctx)
	}
}

func (l *lease) perform(ctx context.Context, task snapshotTask) error {
	switch {
	case task.Chunk != nil:
		err := l.copyRows(ctx, func(visit source.Visit) error { return l.Source.ReadChunk(ctx, *task.Chunk, visit) })
		if !source.IsChunkLost(err) {
			return err
		}
		// Chunks are opaque, so the next ones need not match: all of the table is read again.
		l.announceTask(snapshotTask{Generation: task.Generation + 1})
		return nil
	case task.Generation >= maxCuts && l.hasVersions():
		return l.walkTable(ctx, task)
	default:
		return l.cutTable(ctx, task)
	}
}

// hasVersions reports whether the sink ignores the changes that a newer read
// already holds. An event sink would get them out of order.
func (l *lease) hasVersions() bool { return builtin.IsTable(l.Settings.Sink.Type) }

func (l *lease) announceTask(task snapshotTask) {
	l.ledger.Announce(announceTask(l.partition.SnapshotTable, l.SnapshotAt, task, l.partition.PartitionToken.StringVal))
}

func (l *lease) cutTable(ctx context.Context, task snapshotTask) error {
	chunks, err := l.chunksAt(ctx, l.SnapshotAt)
	if source.IsTooOld(err) && l.hasVersions() {
		var now time.Time
		if now, err = l.Source.Now(ctx); err == nil {
			chunks, err = l.chunksAt(ctx, now)
		}
	}
	for _, chunk := range chunks {
		l.announceTask(snapshotTask{Generation: task.Generation, Chunk: &chunk})
	}
	return err
}

func (l *lease) chunksAt(ctx context.Context, at time.Time) ([]source.Chunk, error) {
	tables, err := l.Source.TablesAt(ctx, at, l.partition.SnapshotTable)
	if err != nil || len(tables) == 0 { // none if it was dropped or excluded since
		return nil, err
	}
	return l.Source.Chunks(ctx, tables[0], at)
}

// walkTable copies one step of a table, and announces the next.
func (l *lease) walkTable(ctx context.Context, task snapshotTask) error {
	now, err := l.Source.Now(ctx)
	if err != nil {
		return err
	}
	tables, err := l.Source.TablesAt(ctx, now, l.partition.SnapshotTable)
	if err != nil || len(tables) == 0 {
		return err
	}
	next, rows := task, 0
	err = l.copyRows(ctx, func(visit source.Visit) error {
		return l.Source.Page(ctx, tables[0], task.After, stepRows, now, func(row rowcodec.Change) error {
			next.After, rows = row.Key, rows+1
			return visit(row)
		})
	})
	if err == nil && rows == stepRows {
		l.announceTask(next)
	}
	return err
}

func (l *lease) copyRows(ctx context.Context, read func(source.Visit) error) error {
	var changes []*rowcodec.Change
	bytes := 0
	send := func() error {
		release, err := l.buffer.Reserve(ctx, bytes)
		if err != nil {
			return err
		}
		segment := &delivery.Segment{Changes: changes, Release: release}
		changes, bytes = nil, 0
		return l.push(ctx, segment)
	}
	err := read(func(row rowcodec.Change) error {
		if changes, bytes = append(changes, &row), bytes+row.Size(); bytes < copySegmentBytes {
			return nil
		}
		return send()
	})
	if err != nil {
		return err
	}
	return send()
}
