package reader

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	firstRequery = 20 * time.Millisecond
	lastRequery  = 5 * time.Second
	// After this many queries in a row without progress, status shows why.
	fruitlessToReport = 4
	// minHeartbeat is the least interval that Spanner allows.
	minHeartbeat = time.Second
)

// errEnded is how a query says that its partition has nothing more to deliver.
var errEnded = errors.New("the partition has ended")

// A follower queries a partition again and again until it ends.
type follower struct {
	*lease
	emulator *emulator // nil on the service
	// moveIns are the move-ins at the position's time that still keep what
	// comes after it waiting.
	moveIns []string
}

func (l *lease) follow(ctx context.Context) error {
	f := &follower{lease: l}
	if l.Emulated && l.partition.ID != metadata.RootID {
		f.emulator = &emulator{source: l.Source}
	}
	err := errEnded
	if !l.Leg.EndsBefore(l.mark.Position.Time) {
		err = f.queryUntilEnd(ctx)
	}
	if errors.Is(err, errEnded) {
		if err = f.passMoveIns(ctx); err == nil {
			err = l.flush(ctx)
		}
		return err
	}
	// What came before a malformed record is good, and the position must come
	// to stand right at it.
	if stop, ok := errors.AsType[*interruption](err); ok && stop != errYield {
		if flushed := l.flush(ctx); flushed != nil {
			return flushed
		}
	}
	return err
}

func (f *follower) queryUntilEnd(ctx context.Context) error {
	for fruitless := 0; ; {
		before := f.mark.Position
		err := f.query(ctx)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		var failed *streamError
		if !errors.As(err, &failed) {
			return err
		}
		if err := f.giveUp(failed.cause); err != nil {
			return err
		}
		if fruitless++; before.Before(f.mark.Position) {
			fruitless = 0
			continue
		}
		if fruitless >= fruitlessToReport {
			f.ledger.SetProblem(metadata.Problem{Hint: "change stream queries keep ending without progress, and are being retried: " + failed.cause.Error()})
		}
		if err := wait.Sleep(ctx, wait.Backoff(fruitless, firstRequery, lastRequery)); err != nil {
			return err
		}
	}
}

// A streamError is a query that ended, cleanly or not, before its partition did.
type streamError struct{ cause error }

func (e *streamError) Error() string { return e.cause.Error() }

// giveUp returns an error if querying again at once cannot help.
func (f *follower) giveUp(cause error) error {
	at := f.mark.Position.Time.Format(time.RFC3339Nano)
	switch status.Code(cause) {
	case codes.OutOfRange:
		if f.emulator.stepBack() {
			return nil
		}
		return blocked("the stream no longer has this partition's changes from %s: its retention has passed, or it was created anew. "+
			"Nothing is skipped; to go on, delete the pipeline and start it with `snapshot: true`. Spanner says: %s", at, status.Convert(cause).Message())
	case codes.PermissionDenied, codes.Unauthenticated:
		return blocked("the worker may not read the stream; grant it access, and reading resumes by itself. Spanner says: %s", status.Convert(cause).Message())
	case codes.NotFound, codes.InvalidArgument, codes.FailedPrecondition, codes.Unimplemented:
		return blocked("Spanner refuses the query from %s; check that the stream still exists. It says: %s", at, status.Convert(cause).Message())
	default:
		return nil
	}
}

// plan returns the next query. It never passes the user's end to Spanner: a
// query that closes cleanly may have closed early, so only a record past the
// end proves that the end was reached.
func (f *follower) plan(ctx context.Context) (changestream.Query, error) {
	q := changestream.Query{
		Token:     f.partition.PartitionToken.StringVal,
		Start:     f.mark.Position.ResumeAt(f.partition.StartTimestamp),
		Heartbeat: time.Duration(f.Settings.Source.HeartbeatInterval),
	}
	if f.Leg.EndsBefore(time.Now().Add(time.Minute)) { // that record is needed soon
		q.Heartbeat = minHeartbeat
	}
	if f.emulator != nil {
		return q, f.emulator.window(ctx, &q, f.partition.StartTimestamp)
	}
	return q, nil
}

func (f *follower) query(ctx context.Context) error {
	q, err := f.plan(ctx)
	if err != nil {
		return &streamError{err}
	}
	f.Metrics.Query(ctx)
	stream, err := f.Stream.Open(ctx, q)
	if err != nil {
		return &streamError{err}
	}
	defer stream.Close()
	s := &scan{follower: f, from: f.mark.Position.Time, covers: f.mark.Position.Covers()}
	for {
		size, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			return s.closed(ctx, q)
		} else if err != nil {
			return &streamError{err}
		}
		release, err := f.buffer.Reserve(ctx, size)
		if err != nil {
			return err
		}
		records, malformed := stream.Decode()
		if err := s.consume(ctx, records, release); err != nil {
			return err
		}
		if malformed != nil {
			return blocked("%v. The partition stays before that record; a later version of Tideline may read it", malformed)
		}
	}
}
