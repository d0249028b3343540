package stream

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"time"

	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file queries a partition again and again. scan.go says what each record means.

const (
	// LeastHeartbeat is the shortest interval that Spanner allows.
	LeastHeartbeat = time.Second

	firstRequery = 20 * time.Millisecond
	lastRequery  = 5 * time.Second
	// After this many queries in a row without progress, the consumer is told why.
	fruitlessToReport = 4
	// A start that is a moment ahead of Spanner's clock is out of range. After this
	// many queries, about two seconds, it no longer is.
	fruitlessOutOfRange = 7
	// A query that has sent nothing gets ever longer for its first record, which in
	// a long backlog may be far to seek.
	firstPatience = 20 * time.Second
	lastPatience  = 30 * time.Minute
)

var errClosedEarly = errors.New("the query closed before the partition ended")

// A Consumer takes one partition's records, in their order, on its follower's goroutine.
// Its error ends the following, with the position before the record in question.
type Consumer interface {
	// Reserve waits until there is room for size more bytes. This wait is what pauses reading.
	Reserve(ctx context.Context, size int) error
	// Leave is called before the position moves to a later time.
	Leave(context.Context) error
	// Data takes a data record that the position does not cover yet.
	Data(context.Context, *Record) error
	// Move takes a move of keys, whose time the position has reached.
	Move(context.Context, *Record) error
	// Announce takes partitions to read from a time. They may have been announced before.
	// With last, they replace this partition. Otherwise the position goes on past them.
	Announce(ctx context.Context, partitions []Partition, start time.Time, last bool) error
	// Consumed follows each Reserve, with the records that came, new or not.
	Consumed([]Record)
	// Trouble says why queries bring no progress, or with nil, that they do.
	Trouble(error)
}

// A Follower reads one partition, once each record, through any number of queries.
type Follower struct {
	Source Source
	Token  string
	// Start is the partition's, and Span is what the user wants of the stream.
	Start     time.Time
	Span      Span
	Heartbeat time.Duration
	// Emulator is nil except on Google's emulator.
	Emulator *Emulator
	// Position covers what the consumer has taken. It may be set before the first Follow.
	Position position.Position

	windows Windows
	// cursor is the present query's.
	cursor Cursor
	scan
}

// A queryError is a query that ended, cleanly or not, before its partition did.
type queryError struct{ error }

// Follow returns nil once the partition has ended, or has passed the span's end. It
// may be called again after any error.
func (f *Follower) Follow(ctx context.Context, c Consumer) error {
	if f.Span.EndsBefore(f.Position.Time) {
		return nil
	}
	var patience time.Duration
	for fruitless := 0; ; {
		before := f.Position
		err := f.query(ctx, c, patience)
		failed, byQuery := errors.AsType[queryError](err)
		switch {
		case errors.Is(err, errEnded):
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case !byQuery:
			return err
		}

		d := f.Source.Diagnose(failed.error)
		fruitless++
		if before.Before(f.Position) {
			fruitless, patience = 0, 0
		} else if d.Cause == Silent {
			patience = min(max(2*patience, firstPatience), lastPatience)
		}
		if f.isLasting(d.Cause, fruitless) {
			return &Stop{d, f.Position.Time, failed.error}
		}
		if fruitless >= fruitlessToReport {
			c.Trouble(failed.error)
		}
		if fruitless == 0 && errors.Is(failed.error, errClosedEarly) {
			continue
		}
		// Whatever cut this query may have cut thousands, which must not come back in step.
		pause := wait.Backoff(fruitless, firstRequery, lastRequery)
		if err := wait.Sleep(ctx, d.RetryDelay+pause/2+rand.N(pause)); err != nil {
			return err
		}
	}
}

// Emulated reports to a consumer whether Google's emulator serves the partition.
func (f *Follower) Emulated() bool { return f.Emulator != nil || f.cursor.Emulated() }

func (f *Follower) isLasting(cause Cause, fruitless int) bool {
	if cause != OutOfRange {
		return cause > OutOfRange
	}
	if f.Emulator != nil {
		f.Emulator.fromStart = true
	}
	return fruitless >= fruitlessOutOfRange
}

// plan returns the next query. It never passes the user's end to Spanner: a query that
// closes cleanly may have closed early, so only a record past the end proves it reached.
func (f *Follower) plan(ctx context.Context, patience time.Duration) (Query, error) {
	q := Query{Token: f.Token, Start: f.Position.ResumeAt(f.Start), Heartbeat: f.Heartbeat, Patience: patience}
	if f.Span.EndsBefore(time.Now().Add(time.Minute)) { // that record is needed soon
		q.Heartbeat = LeastHeartbeat
	}
	if f.Emulator != nil {
		return f.Emulator.window(ctx, q, f.Start)
	}
	f.windows.Prepare(&q, time.Now())
	return q, nil
}

// query runs one query, and returns why it ended.
func (f *Follower) query(ctx context.Context, c Consumer, patience time.Duration) error {
	q, err := f.plan(ctx, patience)
	if err == nil {
		f.cursor, err = f.Source.Open(ctx, q)
	}
	if err != nil {
		return queryError{err}
	}
	defer f.cursor.Close()
	f.begin()
	for {
		size, err := f.cursor.Receive()
		if errors.Is(err, io.EOF) {
			return f.closed(ctx, c)
		} else if err != nil {
			return queryError{err}
		}
		if err := c.Reserve(ctx, size); err != nil {
			return err
		}
		records, malformed := f.cursor.Decode()
		if err := f.consume(ctx, c, records); err != nil {
			return err
		}
		if malformed != nil {
			return f.stop(Malformed, malformed)
		}
	}
}

func (f *Follower) stop(cause Cause, err error) error {
	return &Stop{Diagnosis{Cause: cause, Says: err.Error()}, f.Position.Time, err}
}

// closed decides what a clean close means.
func (f *Follower) closed(ctx context.Context, c Consumer) error {
	if f.lastRecords {
		return errEnded
	}
	end := f.cursor.End()
	// Unlike the service, the emulator never closes a query early.
	if f.Emulator != nil {
		f.Emulator.fromStart = false
	} else if !f.windows.Closed(end, f.from.Before(f.Position)) {
		return queryError{errClosedEarly}
	}
	err := f.step(ctx, c, &Record{Kind: Heartbeat, Time: end})
	c.Consumed(nil)
	if err != nil {
		return err
	}
	c.Trouble(nil)
	return queryError{errClosedEarly}
}

func (f *Follower) consume(ctx context.Context, c Consumer, records []Record) (err error) {
	before := f.Position
	for i := 0; i < len(records) && err == nil; i++ {
		err = f.step(ctx, c, &records[i])
	}
	c.Consumed(records)
	if err == nil && before.Before(f.Position) {
		c.Trouble(nil)
	}
	return err
}
