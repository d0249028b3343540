package tideline

import (
	"context"
	"time"
)

// A Sink receives changes. If it is also an [io.Closer], it is closed when its
// worker no longer runs the pipeline.
type Sink interface {
	// Write returns nil once every change is durable. A key's changes arrive
	// oldest first. After an error, any of them may be sent again.
	//
	// Write is called concurrently for different keys. It must return when
	// ctx ends, and must not modify the changes or keep the slice. An error
	// is transient unless it wraps a [SinkError] of another class.
	Write(ctx context.Context, changes []Change) error
}

// A WatermarkSink is a [Sink] that can take sink.watermarks.
type WatermarkSink interface {
	Sink
	// WriteWatermark tells consumers that every change which was committed through a time
	// has been written, by this worker or another, or is a dead letter. It is called beside
	// Write, on any worker. After a fault, a time can come behind a later one.
	WriteWatermark(ctx context.Context, through time.Time) error
}

// A BufferedSink is a [Sink] that acknowledges later, so that it can gather many changes in
// one file. Its Write returns once it has accepted them. Tideline counts them as delivered, and
// moves its position, only after the next Flush.
type BufferedSink interface {
	Sink
	// Flush returns nil once every change is durable whose Write returned before the call. After
	// an error the sink must keep them, as Flush is called again. It is called beside Write: each
	// sink.flushInterval, and sooner when something waits for it. Without that setting it follows each Write.
	Flush(ctx context.Context) error
}

// An OpenSink makes the sink of the named pipeline. A worker calls it once for
// each start of the pipeline that it serves.
type OpenSink func(ctx context.Context, pipeline string, config SinkConfig) (Sink, error)

// An ErrorClass tells Tideline how to respond to a failed write.
type ErrorClass string

const (
	// Transient is an outage or throttling: the write is retried with back-off.
	Transient ErrorClass = "transient"
	// BadChange is a change that the sink cannot take: the write is split
	// until that change fails alone, and only its key is held.
	BadChange ErrorClass = "badChange"
	// NeedsOperator is a missing permission, table or the like: the write is
	// retried slowly, and status says what to fix.
	NeedsOperator ErrorClass = "operator"
)

// A SinkError is a failed write with its class.
type SinkError struct {
	Class ErrorClass
	// Hint says what is wrong and what to do. It appears in Temporal and in
	// logs, so it must hold no key, value or secret.
	Hint string
	// RetryAfter is the least time to wait before the next write, if known.
	RetryAfter time.Duration
	// SlowDown says that the sink is limiting its rate. Tideline then sends
	// fewer and larger writes, and blames no row.
	SlowDown bool
	// ChangeID names the [Change] that the sink refuses, which spares the search
	// for it. To name several, join an error for each with [errors.Join].
	ChangeID string
	// Table says that the sink refuses every change of this source table. The
	// table is then held as one thing, and the others go on.
	Table string
	// Err is the cause. Its text may quote row data, so it is stored only in
	// the metadata database.
	Err error
}

func (e *SinkError) Error() string {
	switch {
	case e.Err == nil:
		return e.Hint
	case e.Hint == "":
		return e.Err.Error()
	default:
		return e.Hint + ": " + e.Err.Error()
	}
}

func (e *SinkError) Unwrap() error { return e.Err }
