package simulation

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// The client gives a query up after it has missed so many heartbeats, and some slack. Package wire does the same.
	silentHeartbeats = 3
	silenceSlack     = 5 * time.Second
	// recordBytes is about what a record takes on the wire.
	recordBytes = 500
)

// A cursor is one query, with its server and its client. It implements [stream.Cursor].
type cursor struct {
	ctx       context.Context
	worker    *worker
	query     stream.Query
	partition *partition
	// recordsAMessage is the most that one Receive brings.
	recordsAMessage int
	fate            fate
	// interruptions is how many of the weather's the query has seen.
	interruptions int

	// left are the records still to send, and received those of the last message.
	left, received []stream.Record
	sent           int
	// reached is the time of the last record sent.
	reached time.Time
	// heartbeatDue is zero until the query first catches up.
	heartbeatDue time.Time
}

func newCursor(ctx context.Context, w *worker, p *partition, q stream.Query) *cursor {
	first, _ := slices.BinarySearchFunc(p.records, q.Start, func(r stream.Record, t time.Time) int {
		return r.Time.Compare(t)
	})
	weather := w.world.stream.look()
	c := &cursor{
		ctx: ctx, worker: w, query: q, partition: p, recordsAMessage: pick(w.world.dice, 1, 3, 100),
		interruptions: weather.interruptions, left: p.records[first:], reached: q.Start.Add(-time.Nanosecond),
	}
	if weather.upsets > 0 {
		c.fate = drawFate(w.world.dice)
	}
	return c
}

func (c *cursor) End() time.Time { return c.query.End }
func (*cursor) Emulated() bool   { return false }
func (*cursor) Close()           {}

func (c *cursor) Receive() (size int, err error) {
	patience := silentHeartbeats*c.query.Heartbeat + silenceSlack
	if c.sent == 0 {
		patience += c.query.Patience
	}
	ctx, cancel := context.WithTimeoutCause(c.ctx, patience, errSilent)
	defer cancel()
	c.received, err = c.nextMessage(ctx)
	lost := c.worker.link.pass(ctx, toSource)
	switch {
	case ctx.Err() != nil:
		return 0, context.Cause(ctx)
	case lost != nil:
		return 0, lost
	case err != nil:
		return 0, err
	}
	c.sent += len(c.received)
	c.reached = c.received[len(c.received)-1].Time
	return len(c.received) * recordBytes, nil
}

// Decode returns copies, as the caller may shape the changes in place.
func (c *cursor) Decode() ([]stream.Record, error) {
	records := slices.Clone(c.received)
	for i := range records {
		changes := slices.Clone(records[i].Changes)
		for j := range changes {
			changes[j].Key = slices.Clone(changes[j].Key)
			changes[j].New = bytes.Clone(changes[j].New)
		}
		records[i].Changes = changes
	}
	return records, nil
}

// nextMessage waits until the server has something to send, or ends the query.
func (c *cursor) nextMessage(ctx context.Context) ([]stream.Record, error) {
	if c.fate.delay > 0 {
		_ = wait.Sleep(ctx, c.fate.delay) // the loop sees the end
	}
	for ctx.Err() == nil {
		weather := c.worker.world.stream.look()
		c.updateFate(weather)
		now := time.Now().UTC().Truncate(tick)
		through := c.horizon(now, weather)
		var wake <-chan time.Time
		switch {
		case c.isEnding() && !errors.Is(c.fate.ending, errSilent):
			return nil, c.fate.ending
		case c.isEnding(): // the client's patience ends it
		case len(c.left) > 0 && !c.left[0].Time.After(through):
			return c.takeRecords(now, through), nil
		case hasCome(c.query.End, through), hasCome(c.partition.end, through):
			return nil, io.EOF
		case through.Before(now): // the partition stands still
		case !now.Before(c.heartbeatDue) && now.After(c.reached):
			c.heartbeatDue = now.Add(c.query.Heartbeat)
			return []stream.Record{{Kind: stream.Heartbeat, Time: now}}, nil
		default:
			wake = time.After(c.untilNext())
		}
		select {
		case <-wake:
		case <-weather.changed:
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}

func hasCome(end, now time.Time) bool { return !end.IsZero() && !end.After(now) }

// updateFate takes in an interruption, and lets the query off once the stream has settled.
func (c *cursor) updateFate(w weather) {
	switch {
	case w.interruptions > c.interruptions:
		c.interruptions = w.interruptions
		c.fate = fate{ending: w.interruptedBy}
	case w.upsets == 0:
		c.fate = fate{}
	}
}

// isEnding reports whether the query's fate has come. A clean close never parts the records that
// together announce a partition's successors, as nothing would then show that more were to come.
func (c *cursor) isEnding() bool {
	midFamily := c.sent > 0 && len(c.left) > 0 && len(c.left[0].Partitions) > 0 && c.left[0].Time.Equal(c.reached)
	mustWait := midFamily && errors.Is(c.fate.ending, io.EOF)
	return c.fate.ending != nil && c.sent >= c.fate.after && !mustWait
}

// horizon returns the latest time that the query may send.
func (c *cursor) horizon(now time.Time, w weather) time.Time {
	if hasCome(c.query.End, now) {
		now = c.query.End
	}
	for _, still := range w.standstills {
		if still.token == c.partition.token && still.at.Before(now) {
			now = still.at
		}
	}
	return now
}

func (c *cursor) takeRecords(now, through time.Time) []stream.Record {
	most := min(c.recordsAMessage, len(c.left))
	if c.fate.ending != nil {
		most = min(most, c.fate.after-c.sent)
	}
	n := 1
	for n < most && !c.left[n].Time.After(through) {
		n++
	}
	records := c.left[:n]
	c.left = c.left[n:]
	if !c.heartbeatDue.IsZero() {
		c.heartbeatDue = now.Add(c.query.Heartbeat)
	}
	return records
}

// untilNext is how long it is until time alone gives the query something to do.
func (c *cursor) untilNext() time.Duration {
	d := max(time.Until(c.heartbeatDue), time.Until(c.reached.Add(tick)))
	if len(c.left) > 0 {
		d = min(d, time.Until(c.left[0].Time))
	}
	if !c.query.End.IsZero() {
		d = min(d, time.Until(c.query.End))
	}
	return max(d, tick)
}
