package chaos_test

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

const (
	// A sink that limits its rate takes a write each limitedPace, and asks the others to wait retryAfter.
	limitedPace = 500 * time.Millisecond
	retryAfter  = time.Second
	// slowWrite is well within sinkTimeout.
	slowWrite = 300 * time.Millisecond
)

// A scope is the writes that a mood concerns.
type scope int

const (
	allWrites scope = iota
	oneTable
	oneKey
	someKeys
)

// A mood is what a sink does to writes.
type mood struct {
	scope scope
	// table and ids are what a run makes of the scope.
	table string
	ids   []int

	// class is that of the error, if the write gets one.
	class tideline.ErrorClass
	// limited gives that error only to writes above a rate, and says when to try again.
	limited bool
	// slow delays each write. stalls outlasts sink.timeout, and the write may land
	// after its sender gave up.
	slow, stalls bool
	// once passes with the first write that meets it.
	once bool
	// accepts keeps the write, though its sender sees a failure.
	accepts bool
}

// delay is how long a write is kept, by a sink that cannot tell when its sender gives up.
func (m mood) delay() time.Duration {
	switch {
	case m.stalls:
		return sinkTimeout * 3 / 2
	case m.slow || m.limited:
		return slowWrite
	}
	return 0
}

// A rowName names a row in a write.
type rowName struct{ table, id string }

func nameOf(c tideline.Change) rowName {
	return rowName{c.Table, strings.Trim(string(c.Key[0].Value), `"`)}
}

func namesOf(changes []tideline.Change) (names []rowName) {
	for _, c := range changes {
		names = append(names, nameOf(c))
	}
	return names
}

func (m mood) concerns(row rowName) bool {
	isRow := func(id int) bool { return strconv.Itoa(id) == row.id }
	return m.scope == allWrites || row.table == m.table && (m.scope == oneTable || slices.ContainsFunc(m.ids, isRow))
}

// A temper holds the present moods of a sink whose writes pass through the test.
type temper struct {
	mu     sync.Mutex
	spells []*spell
}

type spell struct {
	mood
	met      bool
	lastTook time.Time
}

func (t *temper) begin(m mood) (met func() bool, lift func() error, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := &spell{mood: m}
	t.spells = append(t.spells, s)
	met = func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		return s.met
	}
	return met, func() error {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.spells = slices.DeleteFunc(t.spells, func(other *spell) bool { return other == s })
		return nil
	}, nil
}

// meet delays a write as its mood says, and returns that mood. The zero mood is a good one.
func (t *temper) meet(ctx context.Context, rows []rowName) mood {
	m := t.moodFor(rows)
	if m.slow {
		time.Sleep(slowWrite)
	}
	if m.stalls {
		<-ctx.Done()
	}
	return m
}

func (t *temper) moodFor(rows []rowName) mood {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.spells {
		switch {
		case !slices.ContainsFunc(rows, s.concerns) || s.once && s.met:
		case s.limited && time.Since(s.lastTook) >= limitedPace:
			s.lastTook = time.Now()
		default:
			s.met = true
			return s.mood
		}
	}
	return mood{}
}

var grpcCodes = map[tideline.ErrorClass]codes.Code{
	tideline.Transient:     codes.Unavailable,
	tideline.BadChange:     codes.InvalidArgument,
	tideline.NeedsOperator: codes.PermissionDenied,
}

// meddler applies the moods to the calls of one gRPC method.
func (t *temper) meddler(method string, rowsOf func(request []byte) []rowName) simulator.Meddler {
	return func(ctx context.Context, called string, request []byte) *simulator.Outage {
		if called != method {
			return nil
		}
		switch m := t.meet(ctx, rowsOf(request)); {
		case m.limited:
			return &simulator.Outage{Code: codes.ResourceExhausted, RetryAfter: retryAfter}
		case m.class != "":
			return &simulator.Outage{Code: grpcCodes[m.class], LoseReply: m.accepts}
		}
		return nil
	}
}

// emulate starts one of Google's emulators, which the run's programs reach through a meddler.
func (r *run) emulate(
	start func(context.Context) (*devstack.Emulator, error), meddler simulator.Meddler,
) *devstack.Emulator {
	emulator, err := start(r.T.Context())
	require.NoError(r.T, err)
	r.T.Cleanup(emulator.Stop)
	r.env = append(r.env, strings.Replace(emulator.Env()[0], emulator.Addr, r.proxy(emulator.Addr, meddler), 1))
	return emulator
}

// proxy returns the address at which a gRPC server is reached through a meddler.
func (r *run) proxy(upstream string, meddler simulator.Meddler) string {
	proxy, err := simulator.Start(simulator.Options{Upstream: upstream, UnlimitedStreams: true})
	require.NoError(r.T, err)
	r.T.Cleanup(proxy.Stop)
	proxy.Meddle(meddler)
	return proxy.Addr
}
