package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/engine/read/checkpoint"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// segmentBytes is how much of a chunk is sent down the lane at a time.
const segmentBytes = 512 << 10

const (
	// A table that takes longer to copy than the source keeps versions would
	// lose its chunks every time. After this many cuts, a replica's copy
	// walks the table in key order, each step at a timestamp of its own.
	maxCuts  = 2
	stepRows = 20_000
)

// A Visit takes the rows of a read, one at a time.
type Visit = func(rowcodec.Change) error

// A Source reads the source's rows, shaped. An error of a read from before its version
// retention wraps [sink.ErrTooOld].
type Source interface {
	queue.Source
	Now(ctx context.Context) (time.Time, error)
	TablesAt(ctx context.Context, at time.Time, name string) ([]schema.Table, error)
	Chunks(ctx context.Context, table schema.Table, at time.Time) ([]schema.Chunk, error)
	ReadChunk(ctx context.Context, chunk schema.Chunk, visit Visit) error
	Page(ctx context.Context, table schema.Table, after tideline.Key, limit int, at time.Time, visit Visit) error
}

// Config is what a shard gives its tasks.
type Config struct {
	Source Source
	// IsReplica is true if the sink keeps a version of each row.
	IsReplica bool
	// Lane is for a lane of the task's own, and needs no Fail.
	Lane lane.Config
}

// A copier is one try at a task.
type copier struct {
	Config
	queues *queue.Queues
	row    metadata.Partition
	task   task
	ledger *checkpoint.Ledger
	feed   lane.Feed
	mark   checkpoint.Mark
	// isBackfill is true if the rows go to a replica that the stream writes to meanwhile.
	isBackfill bool
}

// Copy does a task from its beginning; a chunk cannot resume in its middle. What
// keeps it from finishing is stored as its problem.
func Copy(ctx context.Context, config Config, row metadata.Partition, ledger *checkpoint.Ledger) error {
	copying, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	config.Lane.Fail = stop
	c := &copier{Config: config, queues: config.Lane.Queues, row: row, ledger: ledger, mark: ledger.Mark()}
	c.isBackfill = c.IsReplica && c.queues.Pipeline.IsBackfill(row.PartitionStatus)
	origin := write.FromStream
	if c.isBackfill { // versions keep a replica in order, so the rows need not follow their table's queue
		origin = write.FromTableQueue
	}
	keyed := lane.NewKeyed(config.Lane, nil, origin)
	c.feed = keyed.Open(ledger)
	err := c.perform(copying)
	if err == nil {
		_ = c.feed.End(copying) // a stop ends this wait, but the lane may finish the rows as it closes
	}
	keyed.Close()
	if err == nil {
		err = c.feed.End(copying)
	}
	if err == nil {
		return ledger.Finish(time.Time{})
	}
	if ctx.Err() == nil {
		ledger.SetProblem(metadata.Problem{Hint: c.explain(err)})
	}
	return errors.Join(err, ledger.Release())
}

var errDamaged = errors.New("its stored task is damaged")

func (c *copier) explain(err error) string {
	table := c.row.SnapshotTable
	if classed, ok := errors.AsType[*tideline.SinkError](err); ok {
		return fmt.Sprintf("the snapshot of %s waits, and is being retried: %s", table, sink.Classify(classed).Hint)
	}
	if errors.Is(err, sink.ErrTooOld) && !c.IsReplica {
		return fmt.Sprintf("the snapshot of %s at %s is older than the source's version retention. "+
			"An event sink cannot go on at a newer time; "+
			"raise the database's version_retention_period, then delete the pipeline and start it again",
			table, c.row.StartTimestamp.Format(time.RFC3339Nano))
	}
	return fmt.Sprintf("the snapshot of %s fails, and is being retried: %s", table, err)
}

func (c *copier) perform(ctx context.Context) error {
	if json.Unmarshal(c.row.SnapshotTask, &c.task) != nil {
		return errDamaged
	}
	// An earlier attempt may have queued some of the rows.
	if _, err := c.queues.Recount(ctx); err != nil {
		return err
	}
	switch t := c.task; {
	case len(t.Keys) > 0:
		return c.repair(ctx, t.Keys)
	case t.Chunk != nil:
		if err := c.noteReadAhead(ctx, t.Chunk.At); err != nil {
			return err
		}
		err := c.copyRows(ctx, func(visit Visit) error { return c.Source.ReadChunk(ctx, *t.Chunk, visit) })
		if !errors.Is(err, schema.ErrChunkLost) {
			return err
		}
		// Chunks are opaque, so the next ones need not match: all of the table is read again.
		c.announce(task{Generation: t.Generation + 1})
		return nil
	case t.Generation >= maxCuts && c.IsReplica:
		return c.walkTable(ctx)
	default:
		return c.cutTable(ctx)
	}
}

func (c *copier) announce(next task) {
	next.Backfill = c.task.Backfill
	c.ledger.Announce(next.announce(c.row.SnapshotTable, c.row.StartTimestamp, c.row.PartitionToken.String))
}

// noteReadAhead lets status say that a replica is not consistent until the stream has come to the
// time of the read. Till then it may have rows that the source had deleted, in their old shape.
func (c *copier) noteReadAhead(ctx context.Context, at time.Time) error {
	if p := c.queues.Pipeline; (p.IsTransactional() || c.isBackfill) && at.After(p.SnapshotAt) {
		return c.queues.Store.NoteReadAhead(ctx, p.Term, at)
	}
	return nil
}

// cutTable goes on at a newer time only for a replica, which ignores the changes
// that a newer read already holds. An event sink would get them out of order.
func (c *copier) cutTable(ctx context.Context) error {
	// An empty table has no row that would create it. What the sink cannot create,
	// the table's writes report.
	if err := c.queues.Writer.Prepare(ctx); err != nil && sink.Classify(err).Class == tideline.Transient {
		return sink.Classify(err)
	}
	chunks, err := c.chunksAt(ctx, c.row.StartTimestamp)
	if errors.Is(err, sink.ErrTooOld) && c.IsReplica {
		var now time.Time
		now, err = c.Source.Now(ctx)
		if err == nil {
			chunks, err = c.chunksAt(ctx, now)
		}
	}
	for _, chunk := range chunks {
		chunk.Removals = c.isBackfill // a filter may have narrowed since the rows were written
		c.announce(task{Generation: c.task.Generation, Chunk: &chunk})
	}
	return err
}

func (c *copier) chunksAt(ctx context.Context, at time.Time) ([]schema.Chunk, error) {
	tables, err := c.Source.TablesAt(ctx, at, c.row.SnapshotTable)
	if err != nil || len(tables) == 0 { // none if it was dropped or excluded since
		return nil, err
	}
	return c.Source.Chunks(ctx, tables[0], at)
}

// walkTable copies one step of a table, and announces the next.
func (c *copier) walkTable(ctx context.Context) error {
	db := c.Source
	now, err := db.Now(ctx)
	if err != nil {
		return err
	}
	tables, err := db.TablesAt(ctx, now, c.row.SnapshotTable)
	if err != nil || len(tables) == 0 {
		return err
	}
	if err := c.noteReadAhead(ctx, now); err != nil {
		return err
	}
	next, rows := c.task, 0
	err = c.copyRows(ctx, func(visit Visit) error {
		return db.Page(ctx, tables[0], c.task.After, stepRows, now, func(row rowcodec.Change) error {
			next.After, rows = row.Key, rows+1
			return visit(row)
		})
	})
	if err == nil && rows == stepRows {
		c.announce(next)
	}
	return err
}

func (c *copier) copyRows(ctx context.Context, read func(Visit) error) error {
	var rows []rowcodec.Change
	bytes := 0
	deliver := func() error {
		segment := rows
		rows, bytes = make([]rowcodec.Change, 0, len(rows)), 0
		c.mark.Changes += int64(len(segment))
		if c.isBackfill {
			return c.sendBackfill(ctx, segment)
		}
		return c.send(ctx, segment)
	}
	err := read(func(row rowcodec.Change) error {
		rows, bytes = append(rows, row), bytes+row.Size()
		if bytes < segmentBytes {
			return nil
		}
		return deliver()
	})
	if err != nil {
		return err
	}
	return deliver()
}

func (c *copier) send(ctx context.Context, rows []rowcodec.Change) error {
	bytes := 0
	for i := range rows {
		bytes += rows[i].Size()
	}
	if err := c.feed.Reserve(ctx, bytes); err != nil {
		return err
	}
	err := c.feed.Add(&stream.Record{Changes: rows})
	c.feed.Send(c.mark)
	return err
}
