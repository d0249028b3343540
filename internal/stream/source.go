// Package stream is a change stream's records, and the one follower of a partition.
//
// It owns what a record means for a reader's position: which records are new, when a
// partition has ended, and when a query must be opened again. It keeps nothing and
// imports no client. Package wire is its [Source] on Spanner. The engine's readers and
// `tideline tail` are its consumers.
//
// Only a record or a heartbeat moves a position. A query that closes, cleanly or not,
// proves nothing unless it has sent the partition's last records.
package stream

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// RootToken is the token of the query that lists the first partitions.
const RootToken = ""

// Form is what decides how a stream is queried.
type Form struct {
	Dialect schema.Dialect `json:"dialect"`
	// Mutable is true for partition_mode = 'MUTABLE_KEY_RANGE'.
	Mutable bool `json:"mutable"`
}

// A Span is a stretch of the stream, inclusive at both ends. A zero End is never.
type Span struct{ Start, End time.Time }

// EndsBefore reports whether t lies past the span.
func (s Span) EndsBefore(t time.Time) bool { return !s.End.IsZero() && s.End.Before(t) }

// A Source answers the queries of one change stream. It is safe for concurrent use.
type Source interface {
	// Open starts a query. The caller must close the cursor.
	Open(context.Context, Query) (Cursor, error)
	// Diagnose explains an error of Open or of a cursor.
	Diagnose(error) Diagnosis
	Close() error
}

// A Query reads one partition between two times, both inclusive.
type Query struct {
	Token string
	Start time.Time
	// End may be zero. The query may close without reaching it, and may be given
	// an earlier one: see [Cursor.End].
	End       time.Time
	Heartbeat time.Duration
	// Patience is extra time for the first record to come. Nothing bounds how long
	// Spanner takes over that, so it is raised after each query that was [Silent].
	Patience time.Duration

	// toPresent asks for an end in the future, however old Start is. See [Windows].
	toPresent bool
}

// A Cursor is an open query. It is not safe for concurrent use.
type Cursor interface {
	// Receive waits for more, and returns how many bytes Decode would decode. It
	// returns io.EOF if the query closed cleanly.
	Receive() (size int, err error)
	// Decode returns what was received. The next Receive takes the slice back. With
	// an error it returns the records before the one that is malformed.
	Decode() ([]Record, error)
	// End returns the end that the query was given, or zero if it has none.
	End() time.Time
	// Emulated reports whether Google's emulator serves the query, once a message has been decoded.
	Emulated() bool
	Close()
}

// A Cause is why a query ended before its partition did.
type Cause uint8

const (
	// Interrupted is any cause that another query may mend.
	Interrupted Cause = iota
	// Silent queries sent nothing, not even heartbeats.
	Silent
	// OutOfRange is a start in the future, or outside the partition's life.
	OutOfRange
	// Expired is a start that the stream no longer retains.
	Expired
	// Denied is a lack of credentials or of a permission.
	Denied
	// Refused is any other lasting refusal, such as that of a stream that is gone.
	Refused
	// Malformed is a record that cannot be decoded, and Disordered one that goes back in time.
	Malformed
	Disordered
)

// A Diagnosis explains a query's end. It has no row data.
type Diagnosis struct {
	Cause Cause
	Says  string
	// RetryDelay is how long Spanner asks a client to wait, or zero.
	RetryDelay time.Duration
}

// A Stop is the error of a follower that another query would not help.
type Stop struct {
	Diagnosis
	// At is the position's time.
	At  time.Time
	err error
}

func (s *Stop) Error() string {
	return "reading from " + s.At.Format(time.RFC3339Nano) + ": " + s.err.Error()
}

func (s *Stop) Unwrap() error { return s.err }
