package simulator

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sort"
	"sync"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/types/known/structpb"
)

// Dialect is a database's SQL dialect.
type Dialect int

// The dialects.
const (
	GoogleSQL Dialect = iota
	PostgreSQL
)

// Config describes a stream. Its zero value is usable.
type Config struct {
	Dialect Dialect
	Mutable bool      // partition_mode = 'MUTABLE_KEY_RANGE'
	Stream  string    // default "changes"
	Capture Capture   // default OldAndNewValues
	Start   time.Time // of the first partitions; default ten minutes ago
	Tables  []*Table  // needed only for tables first committed to after the database is created
	// Retention is the stream's retention_period, in whole seconds. Without one
	// it keeps seven days, as the service does.
	Retention time.Duration

	// LongSequences gives a mutable stream's record sequences a hexadecimal
	// prefix, as the service does.
	LongSequences bool
	// GroupChildren lists partitions that start together in one record, not in one each.
	GroupChildren bool
	// NullParents gives the first partitions the parents [NULL], not [].
	NullParents bool
	// UnknownFields adds fields to the records, as a later service might.
	UnknownFields bool
	// DiscardTruth saves memory in benchmarks: Changes and Rows return nothing.
	DiscardTruth bool
	// Mirrored adds each commit that passes through the server to the timeline. It is
	// for mutations of Tables whose key is id, in partitions that never split or merge.
	Mirrored bool
}

// Now, given as the time of a commit or of a change of partitions, stands for
// the present, and is always later than anything a query has passed.
var Now time.Time

const (
	defaultAge = 10 * time.Minute
	// Spanner's commit timestamps are whole microseconds.
	tick = instant(time.Microsecond)
	// never is the end of a live partition and of an unbounded query.
	never = instant(math.MaxInt64)
)

// An instant is a time in Unix nanoseconds, which keeps entries small.
type instant int64

func instantOf(t time.Time) instant {
	// Sub saturates for years that UnixNano cannot hold.
	return instant(t.Sub(time.Unix(0, 0)))
}

func (i instant) time() time.Time { return time.Unix(0, int64(i)).UTC() }

func (i instant) String() string { return i.time().Format(time.RFC3339Nano) }

type entryKind uint8

const (
	plainEntry entryKind = iota
	heartbeatEntry
	childEntry // one of the records that together list a partition's successors
)

// An entry is one record of a partition.
type entry struct {
	// wire is a PartialResultSet with one value. Protocol buffers merge when
	// joined, so a batch is a concatenation.
	wire     []byte
	at       instant
	sequence int32
	kind     entryKind
}

type partition struct {
	token      string
	start, end instant
	parents    []string
	// entries are in time order. Those at or before Timeline.closed never
	// move, so queries read them without the lock and resume by index.
	entries []entry
	changed signal
}

// after returns the index of the first entry later than at.
func (p *partition) after(at instant) int {
	if n := len(p.entries); n == 0 || p.entries[n-1].at <= at {
		return n
	}
	return sort.Search(len(p.entries), func(i int) bool { return p.entries[i].at > at })
}

// nextSequence returns a record sequence above all that p has used at a time.
func (p *partition) nextSequence(at instant) int32 {
	if i := p.after(at); i > 0 && p.entries[i-1].at == at {
		return p.entries[i-1].sequence + 1
	}
	return 0
}

func (p *partition) add(e entry) {
	i := p.after(e.at)
	if i > 0 && p.entries[i-1].at == e.at && p.entries[i-1].kind == heartbeatEntry {
		panic(fmt.Sprintf("simulator: a heartbeat of %s has closed %s", p.token, e.at))
	}
	p.entries = slices.Insert(p.entries, i, e)
	p.changed.notify()
}

// A signal wakes those who wait for a change. Its owner's lock guards it.
type signal struct{ c chan struct{} }

func (s *signal) wait() <-chan struct{} {
	if s.c == nil {
		s.c = make(chan struct{})
	}
	return s.c
}

func (s *signal) notify() {
	if s.c != nil {
		close(s.c)
		s.c = nil
	}
}

// A Timeline is the history, and the future, of one change stream. It is safe
// for concurrent use. Methods that take a time return the one they used.
type Timeline struct {
	config Config
	form   wireForm

	mu           sync.Mutex
	partitions   map[string]*partition
	created      []*partition
	tables       []*Table
	alterations  []alteration
	rows         map[rowID]Row // for the old values and whole rows of later records
	changes      []Change
	count        int
	transactions int
	last         instant
	closed       instant // nothing more can happen at or before it
}

// New returns a timeline that begins with the given partitions.
func New(config Config, partitions ...string) *Timeline {
	config.Stream = cmp.Or(config.Stream, "changes")
	config.Capture = cmp.Or(config.Capture, OldAndNewValues)
	if config.Start.IsZero() {
		config.Start = time.Now().Add(-defaultAge).Truncate(time.Second)
	}
	config.Start = config.Start.UTC()
	t := &Timeline{
		config:     config,
		form:       newWireForm(config),
		partitions: map[string]*partition{},
		tables:     slices.Clone(config.Tables),
		rows:       map[rowID]Row{},
		last:       instantOf(config.Start),
	}
	for _, token := range partitions {
		t.create(token, t.last, nil)
	}
	return t
}

// Config returns the timeline's Config, with the defaults filled in.
func (t *Timeline) Config() Config { return t.config }

// At returns the time that many seconds after the timeline's start.
func (t *Timeline) At(seconds float64) time.Time {
	return t.config.Start.Add(time.Duration(seconds * float64(time.Second))).Round(time.Microsecond)
}

// Heartbeat puts a heartbeat in a partition's backlog. Queries that have caught
// up send their own.
func (t *Timeline) Heartbeat(at time.Time, token string) time.Time {
	return t.edit(at, func(at instant) {
		t.append(t.live(token, at), at, heartbeatEntry, func(int32) *structpb.Value { return t.form.heartbeat(at) })
	})
}

// Raw puts any value in a partition, as the one column of a row.
func (t *Timeline) Raw(at time.Time, token string, value *structpb.Value) time.Time {
	return t.edit(at, func(at instant) {
		t.append(t.live(token, at), at, plainEntry, func(int32) *structpb.Value { return value })
	})
}

// Malformed puts a data change record that is cut short in a partition.
func (t *Timeline) Malformed(at time.Time, token string) time.Time {
	return t.Raw(at, token, t.form.malformed())
}

// edit resolves a time, and runs change before any query can pass it.
func (t *Timeline) edit(when time.Time, change func(at instant)) time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	at := instantOf(when)
	if when.IsZero() {
		t.closed = t.closed/tick*tick + tick
		at = t.now()
	} else if at <= t.closed {
		panic(fmt.Sprintf("simulator: %s is already closed; use Now or a later time", at))
	}
	change(at)
	t.last = max(t.last, at)
	return at.time()
}

// now reads a clock that never goes back, and closes everything up to it.
func (t *Timeline) now() instant {
	t.closed = max(t.closed, instantOf(time.Now())/tick*tick)
	return t.closed
}

func (t *Timeline) create(token string, at instant, parents []string) *partition {
	if token == "" || token == Root || t.partitions[token] != nil {
		panic(fmt.Sprintf("simulator: the token %q is reserved or taken", token))
	}
	p := &partition{token: token, start: at, end: never, parents: slices.Clone(parents)}
	t.partitions[token] = p
	t.created = append(t.created, p)
	return p
}

func (t *Timeline) endedBefore(token string, at time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.partitions[token]
	return p != nil && p.end < instantOf(at)
}

// live returns a partition that can take a record at the given time.
func (t *Timeline) live(token string, at instant) *partition {
	p := t.partitions[token]
	if p == nil || at < p.start || at >= p.end {
		panic(fmt.Sprintf("simulator: no partition %q is live at %s", token, at))
	}
	return p
}

// append adds a record that takes the partition's next sequence at that time.
func (t *Timeline) append(p *partition, at instant, kind entryKind, record func(sequence int32) *structpb.Value) {
	sequence := p.nextSequence(at)
	p.add(entry{wire: encodeRow(record(sequence)), at: at, sequence: sequence, kind: kind})
}

func encodeRow(value *structpb.Value) []byte {
	return marshal(&spannerpb.PartialResultSet{Values: []*structpb.Value{value}})
}
