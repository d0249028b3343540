package simulator

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"sync"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A Stream is a timeline being served: the switches for its faults, and the log
// of its queries. It is safe for concurrent use.
type Stream struct {
	Database string
	Name     string
	Timeline *Timeline

	metadata []byte // a PartialResultSet that holds only the row type
	batches  *batchPool

	mu         sync.Mutex
	retention  time.Duration
	manners    manners
	sessions   map[string]error // nil until the session expires
	slowStarts map[string]time.Duration
	faults     []*Fault
	chaos      Chaos
	holds      []*hold
	delays     map[string]time.Duration
	changed    signal
	log        []*Query
	open       map[string]map[*cursor]bool // by partition
	accepted   map[string]int              // by partition
	sent       map[string]Span
}

// A Query is the log entry of one change stream query, refused ones included.
type Query struct {
	Partition  string    // a token, or Root
	Start, End time.Time // End is zero for NULL
	Heartbeat  time.Duration
	Priority   spannerpb.RequestOptions_Priority
	Role       string // the session's database role
	Session    string
	Resumed    bool // it came with a resume token

	Opened, Closed time.Time // Closed is zero while it runs
	Records        int       // sent so far, heartbeats included
	Fault          FaultKind // that struck it, if any
	Code           codes.Code
}

// A Span holds when a partition first sent a record of its timeline, and when it
// last did. The heartbeats of a query that has caught up do not count.
type Span struct{ First, Last time.Time }

func newStream(database string, timeline *Timeline, batches *batchPool) *Stream {
	return &Stream{
		Database: database, Name: timeline.config.Stream, Timeline: timeline,
		metadata: marshal(&spannerpb.PartialResultSet{Metadata: metadataOf(timeline.form.column())}),
		batches:  batches, retention: cmp.Or(timeline.config.Retention, defaultRetention),
		sessions: map[string]error{}, slowStarts: map[string]time.Duration{},
		delays: map[string]time.Duration{}, open: map[string]map[*cursor]bool{},
		accepted: map[string]int{}, sent: map[string]Span{},
	}
}

// Queries returns the queries of a partition, or of AnyPartition, oldest first.
func (s *Stream) Queries(partition string) []Query {
	s.mu.Lock()
	defer s.mu.Unlock()
	var queries []Query
	for _, q := range s.log {
		if matches(partition, q.Partition) {
			queries = append(queries, *q)
		}
	}
	return queries
}

// Sent returns a Span for each partition that has sent a record.
func (s *Stream) Sent() map[string]Span {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.sent)
}

// SetRetention changes how old a query's start may be. The default is Config.Retention.
func (s *Stream) SetRetention(retention time.Duration) {
	s.adjust(func() { s.retention = retention })
}

// adjust changes a switch, and has the open queries look at it.
func (s *Stream) adjust(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.changed.notify()
}

func (s *Stream) serve(call grpc.ServerStream, r streamRequest) error {
	c := &cursor{stream: s, call: call, query: &Query{
		Priority: r.GetRequestOptions().GetPriority(), Role: r.role, Session: r.GetSession(),
		Resumed: len(r.GetResumeToken()) > 0, Opened: time.Now(),
	}}
	err := s.admit(c, r)
	if err == nil {
		err = c.run()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open[c.query.Partition], c)
	c.query.Closed, c.query.Code = time.Now(), status.Code(err)
	return err
}

// admit logs a query, checks it, and positions its cursor.
func (s *Stream) admit(c *cursor, r streamRequest) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	q := c.query
	s.log = append(s.log, q)
	if err := s.checkShape(r); err != nil {
		return err
	}
	if err := r.parse(q); err != nil {
		return err
	}
	if err := s.checkSession(q.Session); err != nil {
		return err
	}
	if err := s.checkTimes(q); err != nil {
		return err
	}
	if err := c.seek(r.GetResumeToken()); err != nil {
		return err
	}
	if len(s.open[q.Partition]) >= maxReaders && q.Partition != Root {
		return status.Errorf(
			codes.ResourceExhausted,
			"a change stream partition can have at most %d concurrent readers",
			maxReaders,
		)
	}
	if s.open[q.Partition] == nil {
		s.open[q.Partition] = map[*cursor]bool{}
	}
	s.open[q.Partition][c] = true
	s.accepted[q.Partition]++
	c.random = rand.New(rand.NewPCG(s.chaos.Seed, queryHash(q.Partition, s.accepted[q.Partition])))
	c.slowStart = max(s.slowStarts[q.Partition], s.slowStarts[AnyPartition], s.chaos.delay(c.random))
	c.fault = s.scriptedFault(q.Partition)
	if c.fault == nil {
		c.fault = s.chaos.draw(c.random, q)
		c.drawn = true
	}
	return nil
}

// noteSent logs records just before they go out, so that whoever has received
// one finds it in the log.
func (s *Stream) noteSent(q *Query, records int, ofTimeline bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	q.Records += records
	if ofTimeline {
		span := s.sent[q.Partition]
		span.Last = time.Now()
		if span.First.IsZero() {
			span.First = span.Last
		}
		s.sent[q.Partition] = span
	}
}
