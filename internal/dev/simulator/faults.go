package simulator

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
)

// AnyPartition matches every query, those of Root too.
const AnyPartition = ""

func matches(pattern, token string) bool { return pattern == AnyPartition || pattern == token }

// FaultKind is a way for a query to go wrong.
type FaultKind string

// The kinds of fault.
const (
	// Cut ends the query with UNAVAILABLE.
	Cut FaultKind = "cut"
	// CloseOK ends the query early with OK. It never falls between two child
	// records of one partition, where no reader could detect it.
	CloseOK FaultKind = "close-ok"
	// CloseCancelled ends the query early with CANCELLED.
	CloseCancelled FaultKind = "close-cancelled"
	// Silent keeps the query open, and sends nothing more.
	Silent FaultKind = "silent"
)

// A Fault strikes queries that open after it is injected.
type Fault struct {
	Kind      FaultKind
	Partition string // a token, Root, or AnyPartition
	// After is the number of records that the query sends first, heartbeats
	// included. A query that has fewer ends as usual.
	After      int
	Skip       int           // how many matching queries pass before the first is struck
	Times      int           // how many are struck; default 1
	Code       codes.Code    // of a Cut, in place of UNAVAILABLE
	Message    string        // of a Cut
	RetryAfter time.Duration // of a Cut, which sends it as RetryInfo
	// MidRecord sends the first chunk of one more record, if one is ready,
	// before any fault but CloseOK.
	MidRecord bool
}

// Inject scripts faults. A query takes the first that matches it.
func (s *Stream) Inject(faults ...Fault) {
	s.adjust(func() {
		for _, f := range faults {
			s.faults = append(s.faults, &f)
		}
	})
}

func (s *Stream) scriptedFault(token string) *Fault {
	for i, f := range s.faults {
		if !matches(f.Partition, token) {
			continue
		}
		if f.Skip > 0 {
			f.Skip--
			continue
		}
		f.Times--
		if f.Times <= 0 {
			s.faults = slices.Delete(s.faults, i, i+1)
		}
		return f
	}
	return nil
}

// Interrupt strikes the open queries of a partition, or of AnyPartition, and
// returns how many there were.
func (s *Stream) Interrupt(partition string, kind FaultKind) (struck int) {
	s.adjust(func() {
		for token, cursors := range s.open {
			for c := range cursors {
				if matches(partition, token) {
					c.fault, c.drawn = &Fault{Kind: kind}, false
					struck++
				}
			}
		}
	})
	return struck
}

// Chaos draws faults at random. A query's fate depends only on the seed, its
// partition, and how many queries that partition had before.
type Chaos struct {
	Seed uint64
	// The share of queries that draw each fault.
	Cut, CloseOK, CloseCancelled, Silent float64
	// MaxAfter is the most records that a query sends before its fault; default 20.
	MaxAfter int
	// CloseOKWhenBounded lets CloseOK strike queries that have an end. A reader
	// may be unable to tell that from a window with no more records, so by
	// default those get CloseCancelled.
	CloseOKWhenBounded bool
	// Slow is the share of queries that wait up to MaxDelay, by default 200 ms,
	// before they send anything.
	Slow     float64
	MaxDelay time.Duration
	// Chunk is the share of values that are cut into chunks.
	Chunk float64
}

// SetChaos replaces the random faults; the zero Chaos has none. Faults that were
// drawn and have not struck are dropped.
func (s *Stream) SetChaos(chaos Chaos) {
	s.adjust(func() {
		s.chaos = chaos
		for _, cursors := range s.open {
			for c := range cursors {
				if c.drawn {
					c.fault = nil
				}
			}
		}
	})
}

func queryHash(token string, number int) uint64 {
	hash := fnv.New64a()
	fmt.Fprintln(hash, token, number)
	return hash.Sum64()
}

func (c Chaos) draw(random *rand.Rand, q *Query) *Fault {
	const defaultMaxAfter = 20
	fault := &Fault{After: random.IntN(cmp.Or(c.MaxAfter, defaultMaxAfter) + 1), MidRecord: random.IntN(2) == 0}
	switch x := random.Float64(); {
	case x < c.Cut:
		fault.Kind = Cut
	case x < c.Cut+c.Silent:
		fault.Kind = Silent
	case x < c.Cut+c.Silent+c.CloseOK && (q.End.IsZero() || c.CloseOKWhenBounded):
		fault.Kind = CloseOK
	case x < c.Cut+c.Silent+c.CloseOK+c.CloseCancelled:
		fault.Kind = CloseCancelled
	default:
		return nil
	}
	return fault
}

func (c Chaos) delay(random *rand.Rand) time.Duration {
	const defaultMaxDelay = 200 * time.Millisecond
	if random.Float64() >= c.Slow {
		return 0
	}
	return time.Duration(random.Int64N(int64(cmp.Or(c.MaxDelay, defaultMaxDelay))))
}

type hold struct {
	partition string
	from      instant
}

// Hold keeps a partition's queries from reaching a time: they send what comes
// before it, and then nothing until release is called. With Now, they stop at
// the present.
func (s *Stream) Hold(partition string, from time.Time) (release func()) {
	if from.IsZero() {
		from = time.Now().Truncate(time.Microsecond)
	}
	h := &hold{partition, instantOf(from)}
	s.adjust(func() { s.holds = append(s.holds, h) })
	return func() {
		s.adjust(func() { s.holds = slices.DeleteFunc(s.holds, func(other *hold) bool { return other == h }) })
	}
}

// Slow has a partition, or AnyPartition, wait before each record. Zero ends that.
func (s *Stream) Slow(partition string, delay time.Duration) {
	s.adjust(func() { s.delays[partition] = delay })
}

// Heal removes all faults, chaos, holds and delays, and cuts the queries that
// have gone silent.
func (s *Stream) Heal() {
	s.adjust(func() {
		s.faults, s.holds, s.chaos = nil, nil, Chaos{}
		clear(s.delays)
		clear(s.slowStarts)
		for _, cursors := range s.open {
			for c := range cursors {
				c.fault = nil
			}
		}
	})
}

// switches is the state of a stream's faults, as they concern one query.
type switches struct {
	manners
	fault   *Fault
	chaos   Chaos
	limit   instant // the last time that no hold covers
	delay   time.Duration
	changed <-chan struct{}
}

func (s *Stream) switchesFor(c *cursor) switches {
	s.mu.Lock()
	defer s.mu.Unlock()
	token := c.query.Partition
	sw := switches{
		manners: s.manners, fault: c.fault, chaos: s.chaos, limit: never,
		delay: max(s.delays[token], s.delays[AnyPartition]), changed: s.changed.wait(),
	}
	for _, h := range s.holds {
		if matches(h.partition, token) {
			sw.limit = min(sw.limit, h.from-1)
		}
	}
	return sw
}
