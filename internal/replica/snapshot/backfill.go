package snapshot

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file copies rows to a replica while the stream writes to it. If a later
// change gets there first, the replica ignores the copy. That change may have had
// only some of the columns, so the row must go again.

// heldTablePoll is how often a copy that waits for the sink looks whether its table is held.
const heldTablePoll = time.Second

// repair copies the rows of some keys. One that the source lacks is deleted.
func (c *copier) repair(ctx context.Context, keys []tideline.Key) error {
	return c.copyRows(ctx, func(visit Visit) error {
		rows, err := c.readRows(ctx, keys)
		for i := 0; i < len(rows) && err == nil; i++ {
			err = visit(rows[i])
		}
		return err
	})
}

// readRows returns none if the table was dropped or excluded since.
func (c *copier) readRows(ctx context.Context, keys []tideline.Key) ([]rowcodec.Change, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(c.queues.Pipeline.Settings.Sink.Timeout))
	defer cancel()
	changes, err := c.Source.ReadRows(ctx, c.row.SnapshotTable, keys)
	if errors.Is(err, schema.ErrNoTable) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	rows := make([]rowcodec.Change, len(changes))
	for i, change := range changes {
		rows[i] = rowcodec.Change{Change: change, Row: rowcodec.RowOf(change.Table, change.Key.String())}
	}
	return rows, c.noteReadAhead(ctx, changes[0].CommitTime)
}

// sendBackfill reads the rows that were overtaken once more, since the first read
// may be hours old. What is overtaken again is a busy key, and is repaired through
// its queue, where no change can pass it.
func (c *copier) sendBackfill(ctx context.Context, rows []rowcodec.Change) error {
	overtaken, err := c.land(ctx, rows)
	if err != nil || len(overtaken) == 0 {
		return err
	}
	rows, err = c.readRows(ctx, queue.KeysOf(overtaken))
	if err != nil {
		return err
	}
	overtaken, err = c.land(ctx, rows)
	if err != nil || len(overtaken) == 0 {
		return err
	}
	defer c.queues.WakeDetector()
	return c.queues.QueueRepairs(ctx, overtaken)
}

// land writes rows, and returns those that a later change has got ahead of, or
// may yet from their keys' queues.
func (c *copier) land(ctx context.Context, rows []rowcodec.Change) (overtaken []*rowcodec.Change, err error) {
	rows = slices.DeleteFunc(rows, func(row rowcodec.Change) bool {
		_, queued := c.queues.Behind(&row)
		if queued {
			overtaken = append(overtaken, new(row))
		}
		return queued
	})
	if err := c.send(ctx, rows); err != nil {
		return nil, err
	}
	if err := c.flush(ctx); err != nil || len(rows) == 0 {
		return overtaken, err
	}
	sent := make([]*rowcodec.Change, len(rows))
	for i := range rows {
		sent[i] = &rows[i]
	}
	ahead, f := c.queues.Overtaken(ctx, sent)
	if f != nil {
		return nil, f.SinkError
	}
	for i, row := range sent {
		if ahead[i] {
			overtaken = append(overtaken, row)
		}
	}
	return overtaken, nil
}

// flush gives up on a held table, so that the task says why it waits.
func (c *copier) flush(ctx context.Context) error {
	for {
		flushing, cancel := context.WithTimeout(ctx, heldTablePoll)
		err := c.feed.Flush(flushing)
		cancel()
		if err == nil || ctx.Err() != nil {
			return err
		}
		if held := c.queues.Writer.HeldTable(c.row.SnapshotTable); held != nil {
			return held.SinkError
		}
	}
}
