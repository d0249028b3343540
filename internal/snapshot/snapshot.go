package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/rowcodec"
	"github.com/tideline-cdc/tideline/internal/session"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/writer"
)

// segmentBytes is how much of a chunk is sent down the lane at a time.
const segmentBytes = 512 << 10

const (
	// A table that takes longer to copy than the source keeps versions would
	// lose its chunks every time. After this many cuts, a table sink's copy
	// walks the table in key order, each step at a timestamp of its own.
	maxCuts  = 2
	stepRows = 20_000
)

// A copier does one task under one lease.
type copier struct {
	session *session.Session
	row     metadata.Partition
	task    task
	ledger  *checkpoint.Ledger
	feed    lane.Feed
	mark    checkpoint.Mark
	// beside is true if the rows go to a replica that the stream writes to meanwhile.
	beside bool
}

// Copy does a task from its beginning; a chunk cannot resume in its middle. What
// keeps it from finishing is stored as its problem.
func Copy(ctx context.Context, s *session.Session, id string) error {
	row, lease, err := s.Store.Lease(ctx, s.Pipeline, id)
	if errors.Is(err, metadata.ErrNotFound) || row.State == metadata.Finished {
		return nil
	} else if err != nil {
		return err
	}
	defer s.Metrics.Reading(ctx)()
	copying, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	row.Changes = 0
	ledger := s.Committer.Open(row, lease, stop)
	defer s.Committer.Drop(ledger)

	c := &copier{session: s, row: row, ledger: ledger, mark: ledger.Mark(), beside: s.IsReplica && s.Pipeline.IsBackfill(row.PartitionStatus)}
	origin := writer.FromStream
	if c.beside { // versions keep a replica in order, so the rows need not follow their table's queue
		origin = writer.FromTableQueue
	}
	express := lane.NewExpress(s.Buffer, s.Queues, origin, stop)
	c.feed = express.Open(ledger)
	if err = c.perform(copying); err == nil {
		err = c.feed.End(copying)
	}
	if express.Close(); err == nil {
		_, err = ledger.Finish(time.Time{})
		return err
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
	if source.IsTooOld(err) && !c.session.IsReplica {
		return fmt.Sprintf("the snapshot of %s at %s is older than the source's version retention. An event sink cannot go on at a newer time; "+
			"raise the database's version_retention_period, then delete the pipeline and start it again", table, c.row.StartTimestamp.Format(time.RFC3339Nano))
	}
	return fmt.Sprintf("the snapshot of %s fails, and is being retried: %s", table, spanner.ErrDesc(err))
}

func (c *copier) perform(ctx context.Context) error {
	if json.Unmarshal(c.row.SnapshotTask, &c.task) != nil {
		return errDamaged
	}
	// An earlier attempt may have queued some of the rows.
	if _, err := c.session.Queues.Recount(ctx); err != nil {
		return err
	}
	switch t := c.task; {
	case len(t.Keys) > 0:
		return c.repair(ctx, t.Keys)
	case t.Chunk != nil:
		if err := c.noteReadAhead(ctx, t.Chunk.At); err != nil {
			return err
		}
		err := c.copyRows(ctx, func(visit source.Visit) error { return c.session.Source.ReadChunk(ctx, *t.Chunk, visit) })
		if !source.IsChunkLost(err) {
			return err
		}
		// Chunks are opaque, so the next ones need not match: all of the table is read again.
		c.announce(task{Generation: t.Generation + 1})
		return nil
	case t.Generation >= maxCuts && c.session.IsReplica:
		return c.walkTable(ctx)
	default:
		return c.cutTable(ctx)
	}
}

func (c *copier) announce(next task) {
	next.Backfill = c.task.Backfill
	c.ledger.Announce(next.announce(c.row.SnapshotTable, c.row.StartTimestamp, c.row.PartitionToken.String))
}

// noteReadAhead lets status say that a transactional replica is no state of the
// source until the stream has come to the time of the read.
func (c *copier) noteReadAhead(ctx context.Context, at time.Time) error {
	if p := c.session.Pipeline; p.IsTransactional() && at.After(p.SnapshotAt) {
		return c.session.Store.NoteReadAhead(ctx, p.Term, at)
	}
	return nil
}

// cutTable goes on at a newer time only for a replica, which ignores the changes
// that a newer read already holds. An event sink would get them out of order.
func (c *copier) cutTable(ctx context.Context) error {
	// An empty table has no row that would create it. What the sink cannot create,
	// the table's writes report.
	if err := c.session.Writer.Prepare(ctx); err != nil && sink.Classify(err).Class == tideline.Transient {
		return sink.Classify(err)
	}
	chunks, err := c.chunksAt(ctx, c.row.StartTimestamp)
	if source.IsTooOld(err) && c.session.IsReplica {
		var now time.Time
		if now, err = c.session.Source.Now(ctx); err == nil {
			chunks, err = c.chunksAt(ctx, now)
		}
	}
	for _, chunk := range chunks {
		chunk.Removals = c.beside // a filter may have narrowed since the rows were written
		c.announce(task{Generation: c.task.Generation, Chunk: &chunk})
	}
	return err
}

func (c *copier) chunksAt(ctx context.Context, at time.Time) ([]source.Chunk, error) {
	tables, err := c.session.Source.TablesAt(ctx, at, c.row.SnapshotTable)
	if err != nil || len(tables) == 0 { // none if it was dropped or excluded since
		return nil, err
	}
	return c.session.Source.Chunks(ctx, tables[0], at)
}

// walkTable copies one step of a table, and announces the next.
func (c *copier) walkTable(ctx context.Context) error {
	db := c.session.Source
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
	err = c.copyRows(ctx, func(visit source.Visit) error {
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

func (c *copier) copyRows(ctx context.Context, read func(source.Visit) error) error {
	var rows []rowcodec.Change
	bytes := 0
	deliver := func() error {
		segment := rows
		rows, bytes = make([]rowcodec.Change, 0, len(rows)), 0
		if c.mark.Changes += int64(len(segment)); c.beside {
			return c.sendBeside(ctx, segment)
		}
		return c.send(ctx, segment)
	}
	err := read(func(row rowcodec.Change) error {
		if rows, bytes = append(rows, row), bytes+row.Size(); bytes < segmentBytes {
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
	err := c.feed.Add(&changestream.Record{Changes: rows})
	c.feed.Send(c.mark)
	return err
}
