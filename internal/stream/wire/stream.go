package wire

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/stream"
)

// decodeAhead is shared among a client's queries, each of which decodes no more than its
// part at a time. A lane may take records from every partition before it can write any,
// and they are larger than their messages.
const decodeAhead = 16 << 20

// A Stream is an open query. It is not safe for concurrent use.
type Stream struct {
	client  *Client
	conn    *connection
	session *session
	ctx     context.Context
	cancel  context.CancelCauseFunc
	rpc     spannerpb.Spanner_ExecuteStreamingSqlClient
	end     time.Time
	// wide is true if only the lenient rule allows end, until a record shows that it was allowed.
	wide bool

	watchdog watchdog
	patience time.Duration

	tempo tempo
	// burst is nil unless messages are being received ahead.
	burst *burst

	received messages
	// portion is how much of received the next Decode takes.
	portion int
	decoder decoder
	// records is the memory of what Decode returned last.
	records *[]stream.Record
}

// Open implements [stream.Source].
func (c *Client) Open(ctx context.Context, q stream.Query) (stream.Cursor, error) {
	conn, err := c.connections.acquire(ctx)
	if err != nil {
		return nil, err
	}
	c.open.Add(1)
	s := &Stream{client: c, conn: conn, patience: q.Patience, decoder: decoder{workspaces: c.workspaces}}
	if c.form.Mutable {
		q.End, s.wide = q.Window(time.Now(), c.strict.Load())
	}
	s.end = q.End
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	s.watchdog.start(3*q.Heartbeat+c.slack, func() { s.cancel(errSilent) })
	s.watchdog.beginWait(s.patience)
	defer s.watchdog.endWait()
	s.session, err = c.currentSession(s.ctx, conn)
	if err == nil {
		undecoded := gax.WithGRPCOptions(grpc.ForceCodecV2(newRawCodec()))
		s.rpc, err = conn.api.ExecuteStreamingSql(c.withHeaders(s.ctx), c.request(s.session.name, q), undecoded)
	}
	if err != nil {
		err = s.explain(err)
		s.Close()
		return nil, err
	}
	return s, nil
}

// End returns the end that the query was given, or zero if it has none.
func (s *Stream) End() time.Time { return s.end }

// Receive waits for one or more messages, unless some are left, and returns how many
// bytes Decode would decode. It returns io.EOF if the query closed cleanly, which by
// itself says nothing of how far the query came.
func (s *Stream) Receive() (size int, err error) {
	s.freeRecords()
	if s.portion > 0 { // the caller did not want them decoded
		s.received.free()
	}
	if s.received.size() == 0 {
		// Only waiting for Spanner counts as silence, not waiting for the sink.
		s.watchdog.beginWait(s.patience)
		err = s.receive()
		s.watchdog.endWait()
	}
	if err != nil {
		return 0, s.explain(err)
	}
	s.portion = s.received.portion(decodeAhead / int(max(s.client.open.Load(), 1)))
	return s.portion + s.decoder.chunks.size, nil
}

func (s *Stream) receive() (err error) {
	if s.burst != nil {
		s.received, err = s.burst.take()
		if err != nil || s.received.size() > 0 {
			return err
		}
		s.burst = nil
	}
	if err := s.rpc.RecvMsg(&s.received); err != nil {
		return err
	}
	if bursts := s.client.bursts; s.tempo.count() && s.received.size() < burstBytes/2 && bursts.TryAcquire(1) {
		s.burst = startBurst(s.ctx, s.rpc, func() { bursts.Release(1) })
	}
	return nil
}

// An idle query keeps no buffer.
var recordLists = sync.Pool{New: func() any { return new([]stream.Record) }}

// Decode returns the records that the received messages complete. They are the
// caller's to keep, but the slice is not: the next Receive takes it back. With an
// [ErrMalformed] it returns the ones before the malformed one.
func (s *Stream) Decode() (records []stream.Record, err error) {
	s.records = recordLists.Get().(*[]stream.Record)
	records, err = s.decoder.decodeAll(*s.records, s.received.take(s.portion))
	s.portion = 0
	if s.received.size() == 0 {
		s.received.free()
	}
	*s.records = records
	if len(records) > 0 {
		s.patience, s.wide = 0, false
	}
	return records, err
}

func (s *Stream) freeRecords() {
	if s.records != nil {
		clear(*s.records)
		*s.records = (*s.records)[:0]
		recordLists.Put(s.records)
		s.records = nil
	}
}

// ResumeToken returns the first resume token that was decoded, if any.
func (s *Stream) ResumeToken() string { return s.decoder.resumeToken }

// Emulated reports whether Google's emulator serves the query, once a message has
// been decoded. It goes by the resume token, which never varies there.
func (s *Stream) Emulated() bool {
	return s.decoder.resumeToken == "dummy_resume_token_for_change_streams_on_emulator"
}

// Close ends the query.
func (s *Stream) Close() {
	s.watchdog.stop()
	s.cancel(nil)
	s.received.free()
	s.freeRecords()
	s.client.open.Add(-1)
	s.client.connections.release(s.conn)
}

func (s *Stream) explain(err error) error {
	switch {
	case errors.Is(err, io.EOF) && s.decoder.chunks.pending():
		return errCutShort
	case errors.Is(err, io.EOF):
		return io.EOF
	case s.ctx.Err() != nil:
		return context.Cause(s.ctx)
	case status.Code(err) == codes.NotFound && s.session != nil:
		// A new session is cheap, so the next query gets one whatever the words are.
		s.client.session.CompareAndSwap(s.session, nil)
		if aboutSession(err) {
			return errSession
		}
	case s.wide && s.session != nil && refusesArgument(err):
		s.client.strict.Store(true)
		return errTooWide
	}
	return err
}
