package simulator

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

const (
	// batchBytes is the size at which a message of a backlog is full.
	batchBytes = 64 << 10
	// bufferBytes leaves room for the row type and the resume token too.
	bufferBytes = batchBytes + 4<<10
	// A message below smallBytes gets a buffer of its own size. Thousands of
	// heartbeats fall due together, and each would otherwise take a batch's.
	smallBytes = 4 << 10
	// A resume token holds the index of the partition's next entry, and the time
	// reached. Google's client passes a heartbeat on only if its token is new.
	resumeFormat = "%d %d"
	// tokenBytes is room enough for one, with its tag and length.
	tokenBytes = 64
	// resumeTokenField is the number of PartialResultSet.resume_token.
	resumeTokenField = 4
)

// A cursor answers one query.
type cursor struct {
	stream *Stream
	call   grpc.ServerStream
	query  *Query
	random *rand.Rand
	// slowStart is the wait before the first response.
	slowStart time.Duration

	// The stream's lock guards these two.
	fault *Fault
	drawn bool // the fault came from Chaos

	partition *partition
	end       instant
	next      int     // index of the next entry
	reached   instant // time of the last record sent
	began     bool    // the row type has been sent
	// heartbeatDue is zero until the query first catches up.
	heartbeatDue instant
}

// seek finds the query's partition and first entry.
func (c *cursor) seek(resumeToken []byte) error {
	t, q := c.stream.Timeline, c.query
	t.mu.Lock()
	defer t.mu.Unlock()
	start := instantOf(q.Start)
	c.end, c.reached = never, start-1
	if !q.End.IsZero() {
		c.end = instantOf(q.End)
	}
	p := t.partitions[q.Partition]
	switch {
	case q.Partition == Root:
		p = &partition{entries: t.root(start), end: max(start, instantOf(t.config.Start))}
		c.end = never
	case p == nil:
		return status.Errorf(codes.InvalidArgument, "Specified partition_token is invalid: %q", q.Partition)
	case start < p.start || start > p.end:
		return status.Errorf(
			codes.OutOfRange,
			"%s It must be within %s and %s, not %s",
			OutsidePartition,
			p.start,
			min(p.end, t.now()),
			start,
		)
	}
	// A start from a clock that runs ahead must not hide the next commit.
	t.closed = max(t.closed, start-1)
	c.partition, c.next = p, p.after(start-1)
	if len(resumeToken) > 0 {
		first := c.next
		_, err := fmt.Sscanf(string(resumeToken), resumeFormat, &c.next, &c.reached)
		if err != nil || c.next < first || c.next > p.after(min(t.now(), c.end)) {
			return status.Error(codes.InvalidArgument, "the resume token is not from this query")
		}
	}
	return nil
}

// A view is what a query can do at one moment.
type view struct {
	now       instant
	ready     []entry
	silent    instant // the next record, or else the end of what can be read, is no earlier
	done      bool    // nothing can follow ready
	midFamily bool    // the last record sent and the next are both child records
	wake      instant // when time alone makes a difference
	changed   <-chan struct{}
}

func (c *cursor) look(limit instant) view {
	t, p := c.stream.Timeline, c.partition
	t.mu.Lock()
	defer t.mu.Unlock()
	v := view{now: t.now(), wake: c.end, changed: p.changed.wait()}
	through := min(v.now, c.end, limit)
	stop := max(c.next, p.after(through))
	v.ready = p.entries[c.next:stop]
	v.silent = min(through, p.end)
	if len(v.ready) > 0 {
		v.silent = v.ready[0].at
	}
	v.done = through >= min(c.end, p.end)
	if stop < len(p.entries) {
		v.wake = min(v.wake, p.entries[stop].at)
	}
	v.midFamily = c.began && c.next > 0 && c.next < len(p.entries) &&
		p.entries[c.next-1].kind == childEntry && p.entries[c.next].kind == childEntry &&
		p.entries[c.next-1].at == p.entries[c.next].at
	return v
}

func (c *cursor) run() error {
	if c.slowStart > 0 {
		if err := c.wait(c.slowStart, nil, nil); err != nil {
			return err
		}
	}
	for {
		sw := c.stream.switchesFor(c)
		v := c.look(sw.limit)
		var err error
		switch f := sw.fault; {
		case f != nil && c.query.Records >= f.After && (f.Kind != CloseOK || !v.midFamily):
			return c.strike(f, v.ready)
		case c.query.Partition != Root && sw.beatsBetween(c.reached, v.silent):
			c.reached = (c.reached + instant(sw.pastHeartbeats)) / tick * tick
			err = c.sendHeartbeat(sw)
		case len(v.ready) > 0:
			err = c.sendReady(v.ready, sw)
		case v.done:
			return c.finish()
		case v.now > sw.limit:
			err = c.wait(c.query.Heartbeat, sw.changed, v.changed)
		case v.now >= c.heartbeatDue && v.now > c.reached:
			c.reached, c.heartbeatDue = v.now, v.now+instant(c.query.Heartbeat)
			err = c.sendHeartbeat(sw)
		default:
			wake := min(v.wake, max(c.heartbeatDue, c.reached+tick))
			// The timeline's clock has whole ticks, so nothing changes before the next one.
			err = c.wait(max(time.Until(wake.time()), time.Duration(tick)), sw.changed, v.changed)
		}
		if err != nil {
			return err
		}
	}
}

// wait returns after a time, or sooner if the switches or the partition change.
func (c *cursor) wait(d time.Duration, switches, entries <-chan struct{}) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-c.call.Context().Done():
		return status.FromContextError(c.call.Context().Err()).Err()
	case <-timer.C:
	case <-switches:
	case <-entries:
	}
	return nil
}

// sendReady sends one batch: as much as fits, and the switches allow.
func (c *cursor) sendReady(ready []entry, sw switches) error {
	if sw.fault != nil {
		ready = ready[:min(len(ready), max(1, sw.fault.After-c.query.Records))]
	}
	if sw.delay > 0 {
		if err := c.wait(sw.delay, sw.changed, nil); err != nil {
			return err
		}
		select {
		case <-sw.changed:
			return nil // look again: a hold or a fault may have come
		default:
			ready = ready[:1]
		}
	}
	n, size := 1, len(ready[0].wire)
	for ; n < len(ready) && size+len(ready[n].wire) <= batchBytes && !sw.beatsBetween(ready[n-1].at, ready[n].at); n++ {
		size += len(ready[n].wire)
	}
	if c.heartbeatDue != 0 {
		c.heartbeatDue = instantOf(time.Now().Add(c.query.Heartbeat))
	}
	c.stream.noteSent(c.query, n, true)
	perMessage := n
	if sw.oneRecord {
		perMessage = 1
	}
	for entries := range slices.Chunk(ready[:n], perMessage) {
		c.next, c.reached = c.next+len(entries), entries[len(entries)-1].at
		if err := c.send(entries, sw); err != nil {
			return err
		}
	}
	return nil
}

// sendHeartbeat closes the time that the cursor has reached.
func (c *cursor) sendHeartbeat(sw switches) error {
	c.stream.noteSent(c.query, 1, false)
	return c.send([]entry{{wire: encodeRow(c.stream.Timeline.form.heartbeat(c.reached))}}, sw)
}

// appendToken writes resumeFormat without fmt, since every message has one.
func (c *cursor) appendToken(b []byte, sw switches) []byte {
	if sw.emulator {
		return append(b, emulatorToken...)
	}
	return strconv.AppendInt(append(strconv.AppendInt(b, int64(c.next), 10), ' '), int64(c.reached), 10)
}

// send writes whole records and a resume token, without which Google's client
// would hold the rows back. A record above batchBytes comes alone.
func (c *cursor) send(entries []entry, sw switches) error {
	if sw.chaos.Chunk > 0 || len(entries[0].wire) > maxValueBytes {
		messages := chunk(valuesOf(entries), c.random, sw.chaos.Chunk)
		messages[len(messages)-1].ResumeToken = c.appendToken(nil, sw)
		for _, message := range messages {
			if err := c.sendMessage(message); err != nil {
				return err
			}
		}
		return nil
	}
	size := tokenBytes
	for _, e := range entries {
		size += len(e.wire)
	}
	if size < smallBytes {
		return c.call.SendMsg(c.appendMessage(make([]byte, 0, size), entries, sw))
	}
	buffer := c.stream.batches.Get(bufferBytes)
	*buffer = c.appendMessage((*buffer)[:0], entries, sw)
	return c.call.SendMsg(mem.NewBuffer(buffer, c.stream.batches))
}

func (c *cursor) appendMessage(b []byte, entries []entry, sw switches) []byte {
	b = c.begin(b)
	for _, e := range entries {
		b = append(b, e.wire...)
	}
	var token [tokenBytes]byte
	return protowire.AppendBytes(
		protowire.AppendTag(b, resumeTokenField, protowire.BytesType),
		c.appendToken(token[:0], sw),
	)
}

func valuesOf(entries []entry) []*structpb.Value {
	all := &spannerpb.PartialResultSet{}
	for _, e := range entries {
		must(all, proto.UnmarshalOptions{Merge: true}.Unmarshal(e.wire, all))
	}
	return all.GetValues()
}

// begin appends the row type if this is the query's first message.
func (c *cursor) begin(message []byte) []byte {
	if c.began {
		return message
	}
	c.began = true
	return append(message, c.stream.metadata...)
}

func (c *cursor) sendMessage(message *spannerpb.PartialResultSet) error {
	return c.call.SendMsg(must(proto.MarshalOptions{}.MarshalAppend(c.begin(nil), message)))
}

// finish ends a query with OK. One without rows still gives its row type.
func (c *cursor) finish() error {
	if c.began {
		return nil
	}
	return c.sendMessage(&spannerpb.PartialResultSet{})
}

func (c *cursor) strike(f *Fault, ready []entry) error {
	c.stream.mu.Lock()
	c.query.Fault = f.Kind
	c.stream.mu.Unlock()
	if f.Kind == CloseOK {
		return c.finish()
	}
	if f.MidRecord && len(ready) > 0 {
		if first := chunk(valuesOf(ready[:1]), c.random, 1)[0]; first.GetChunkedValue() {
			if err := c.sendMessage(first); err != nil {
				return err
			}
		}
	}
	if f.Kind == CloseCancelled {
		return status.Error(codes.Canceled, "simulated early close")
	}
	// Silence lasts until the reader gives up, or its fault is lifted or replaced.
	for sw := c.stream.switchesFor(c); sw.fault != nil && sw.fault.Kind == Silent; sw = c.stream.switchesFor(c) {
		if err := c.wait(time.Hour, sw.changed, nil); err != nil {
			return err
		}
	}
	return refusal(c.call, cmp.Or(f.Code, codes.Unavailable), cmp.Or(f.Message, "simulated cut"), f.RetryAfter)
}
