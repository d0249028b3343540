package partition

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/gate"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	firstRequery = 20 * time.Millisecond
	lastRequery  = 5 * time.Second
	// After this many queries in a row without progress, status shows why.
	fruitlessToReport = 4
	// minHeartbeat is the least interval that Spanner allows.
	minHeartbeat = time.Second
	// A query that has sent nothing gets ever longer for its first record, which
	// in a long backlog may be far to seek.
	firstPatience = 20 * time.Second
	lastPatience  = 30 * time.Minute
)

var errClosedEarly = errors.New("the query closed before the partition ended")

// A streamError is a query that ended, cleanly or not, before its partition did.
type streamError struct{ cause error }

func (e *streamError) Error() string { return e.cause.Error() }

// Follow queries the partition again and again. It returns nil once that has
// ended and all of it is handed over, and may be called again after any error.
func (r *Reader) Follow(ctx context.Context) error {
	err := errEnded
	if !r.scan.span.EndsBefore(r.scan.mark.Position.Time) {
		err = r.queryUntilEnd(ctx)
	}
	if errors.Is(err, errEnded) {
		if g := r.scan.leaving(); g != nil {
			if err := r.leave(ctx, g); err != nil {
				return err
			}
		}
		r.setProblem("")
		return r.feed.End(ctx)
	}
	if refusal, ok := errors.AsType[*lane.Refusal](err); ok {
		err = blocked("%v", refusal)
	}
	// What came before a malformed record is good, and the position must come
	// to stand right at it.
	if stop, ok := errors.AsType[*Interruption](err); ok {
		if stop.Outcome == protocol.Blocked {
			r.setProblem(stop.Hint)
		}
		if flushed := r.feed.Flush(ctx); flushed != nil {
			return flushed
		}
	}
	return err
}

func (r *Reader) queryUntilEnd(ctx context.Context) error {
	var patience time.Duration
	for fruitless := 0; ; {
		before := r.scan.mark.Position
		err := r.query(ctx, patience)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		failed, ok := errors.AsType[*streamError](err)
		if !ok {
			return err
		}
		if err := r.giveUp(failed.cause); err != nil {
			return err
		}
		if fruitless++; before.Before(r.scan.mark.Position) {
			fruitless, patience = 0, 0
		} else if changestream.IsSilent(failed.cause) {
			patience = min(max(2*patience, firstPatience), lastPatience)
		}
		if fruitless >= fruitlessToReport {
			r.setProblem("change stream queries keep ending without progress, and are being retried: " + failed.cause.Error())
		}
		if fruitless == 0 && errors.Is(failed.cause, errClosedEarly) {
			continue
		}
		// Whatever cut this query may have cut thousands, which must not come back in step.
		pause := wait.Backoff(fruitless, firstRequery, lastRequery)
		if err := wait.Sleep(ctx, changestream.RetryDelay(failed.cause)+pause/2+rand.N(pause)); err != nil {
			return err
		}
	}
}

// giveUp returns an error if querying again at once cannot help.
func (r *Reader) giveUp(cause error) error {
	at, says := r.scan.mark.Position.Time.Format(time.RFC3339Nano), status.Convert(cause).Message()
	switch code := status.Code(cause); {
	case code == codes.OutOfRange && r.emulator.stepBack():
		return nil
	case changestream.IsExpired(cause):
		return blocked("the stream no longer has this partition's changes from %s: its retention has passed, or it was created anew. "+
			"Nothing is skipped; to go on, delete the pipeline and start it with `snapshot: true`. Spanner says: %s", at, says)
	case code == codes.PermissionDenied, code == codes.Unauthenticated:
		return blocked("the worker may not read the stream; grant it access, and reading resumes by itself. Spanner says: %s", says)
	case code == codes.OutOfRange:
		return blocked("Spanner refuses the query from %s, which is being retried. It says: %s", at, says)
	case code == codes.NotFound, code == codes.InvalidArgument, code == codes.FailedPrecondition, code == codes.Unimplemented:
		return blocked("Spanner refuses the query from %s; check that the stream still exists. It says: %s", at, says)
	default:
		return nil
	}
}

// plan returns the next query. It never passes the user's end to Spanner: a
// query that closes cleanly may have closed early, so only a record past the
// end proves that the end was reached.
func (r *Reader) plan(ctx context.Context, patience time.Duration) (changestream.Query, error) {
	q := changestream.Query{
		Token:     r.row.PartitionToken.String,
		Start:     r.scan.mark.Position.ResumeAt(r.row.StartTimestamp),
		Heartbeat: time.Duration(r.session.Pipeline.Settings.Source.HeartbeatInterval),
		Patience:  patience,
	}
	if r.scan.span.EndsBefore(time.Now().Add(time.Minute)) { // that record is needed soon
		q.Heartbeat = minHeartbeat
	}
	if r.emulator != nil {
		err := r.emulator.window(ctx, &q, r.row.StartTimestamp)
		return q, err
	}
	r.windows.Prepare(&q, time.Now())
	return q, nil
}

func (r *Reader) query(ctx context.Context, patience time.Duration) error {
	q, err := r.plan(ctx, patience)
	if err != nil {
		return &streamError{err}
	}
	r.session.Metrics.Query(ctx)
	stream, err := r.session.Stream.Open(ctx, q)
	if err != nil {
		return &streamError{err}
	}
	defer stream.Close()
	before := r.scan.mark.Position
	r.scan.begin()
	for {
		size, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			return r.closed(ctx, stream.End(), before.Before(r.scan.mark.Position))
		} else if err != nil {
			return &streamError{err}
		}
		if err := r.feed.Reserve(ctx, size); err != nil {
			return err
		}
		records, malformed := stream.Decode()
		if err := r.consume(ctx, records); err != nil {
			return err
		}
		if malformed != nil {
			return blocked("%v. The partition stays before that record; a later version of Tideline may read it", malformed)
		}
	}
}

// closed decides what a clean close means.
func (r *Reader) closed(ctx context.Context, end time.Time, progressed bool) error {
	if r.scan.lastRecords {
		return errEnded
	}
	if r.emulator.closeWindow() || r.windows.Closed(end, progressed) {
		err := r.apply(ctx, &changestream.Record{Kind: changestream.Heartbeat, Time: end})
		if r.feed.Send(r.scan.mark); err != nil {
			return err
		}
		r.setProblem("")
	}
	return &streamError{errClosedEarly}
}

// consume sends on a message's records.
func (r *Reader) consume(ctx context.Context, records []changestream.Record) (err error) {
	data, before := 0, r.scan.mark.Position
	for i := 0; i < len(records) && err == nil; i++ {
		switch records[i].Kind {
		case changestream.Data:
			data++
			if err = r.shape(ctx, &records[i]); err != nil {
				continue
			}
		case changestream.Heartbeat:
			r.session.Metrics.Heartbeat(ctx)
		}
		err = r.apply(ctx, &records[i])
	}
	if r.feed.Send(r.scan.mark); data > 0 {
		r.session.Metrics.Records(ctx, data)
		r.emulator.sawData()
	}
	if r.troubled && before.Before(r.scan.mark.Position) {
		r.setProblem("")
	}
	return err
}

// shape filters and masks a record's changes, before anything else sees them.
func (r *Reader) shape(ctx context.Context, record *changestream.Record) (err error) {
	if len(record.Changes) == 0 || !r.scan.isNew(record) {
		return nil
	}
	s, first := r.session, &record.Changes[0]
	if err = s.Guard.Check(ctx, first.Table, first.Columns, first.CommitTime); err == nil {
		record.Changes, err = s.Source.Shape().Apply(record.Changes, s.IsReplica)
	}
	if err != nil {
		return blocked("%s", sink.Classify(err).Hint)
	}
	return nil
}

// apply gives the scan one record, and carries out the effects.
func (r *Reader) apply(ctx context.Context, record *changestream.Record) error {
	before := r.scan.mark
	e, err := r.scan.step(record)
	if e.leave != nil {
		if err := r.leave(ctx, e.leave); err != nil {
			return err
		}
		e, err = r.scan.step(record)
	}
	switch {
	case err != nil:
		return err
	case e.deliver:
		// A merge can stop between any two commit times, and the position must follow it that far.
		if r.scan.ungated && record.Time.After(before.Position.Time) {
			r.feed.Send(before)
		}
		if err = r.feed.Add(record); err != nil {
			r.scan.mark = before
		}
		return err
	case len(e.announce) > 0:
		r.ledger.Announce(e.announce...)
	}
	if e.publish {
		r.feed.Send(r.scan.mark)
		if err := r.feed.Flush(ctx); err != nil {
			return err
		}
	}
	if e.commit || e.publish {
		if _, err := r.ledger.Commit(); err != nil {
			return err
		}
	}
	if e.enter != nil {
		return r.passMove(ctx, e.enter)
	}
	return nil
}

// leave waits until the position may leave the time of its move-ins. By now every
// record at that time has been read, and every move-out published.
func (r *Reader) leave(ctx context.Context, g *gate.Gate) error {
	r.feed.Send(r.scan.mark)
	if err := r.feed.Flush(ctx); err != nil {
		return err
	}
	if err := r.passMove(ctx, g); err != nil {
		return err
	}
	r.scan.left()
	return nil
}
