package stream

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/api/option"
	"google.golang.org/grpc"

	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
)

func TestReadingFromEachPositionLosesAndRepeatsNothing(t *testing.T) {
	inEachForm(t, func(t *testing.T, config sim.Config) {
		timeline := generate(t, sim.Workload{
			Config: config, Seed: 5, Backlog: 60, Keys: 40, MaxTransaction: 3, Ties: 0.6, Reshapes: 8,
		})
		_, r := simulate(t, timeline)
		ties := 0
		r.each = func(Transaction) bool { return false }
		for before := Position(""); r.From != before; {
			before = r.From
			require.NoError(t, r.run())
			ties += strings.Count(string(r.From), separator)
		}
		r.requireTruth(timeline.Changes())
		require.Greater(t, ties, 3, "some stops must be within a commit time")
		require.True(t, r.From.Time().After(r.End))
		require.Empty(t, r.warnings)
	})
}

func TestThePositionAdvancesOnAnIdleStream(t *testing.T) {
	t.Parallel()
	timeline := sim.New(sim.Config{}, "A")
	timeline.Commit(timeline.At(1), notes.Insert("A", sim.Row{"id": 1}))
	_, r := simulate(t, timeline)
	r.From, r.End = "", time.Time{}
	var times []time.Time
	r.each = func(txn Transaction) bool {
		times = append(times, txn.Position.Time())
		return len(times) < 2
	}
	require.NoError(t, r.run())
	require.Empty(t, r.changes)
	require.True(t, times[1].After(times[0]))
	require.NoError(t, r.run(), "and reading goes on from there")
}

func TestTheCallersOptionsReachEveryConnection(t *testing.T) {
	t.Parallel()
	timeline := sim.New(sim.Config{}, "A")
	timeline.Commit(timeline.At(1), notes.Insert("A", sim.Row{"id": 1}))
	_, r := simulate(t, timeline)
	calls := make(chan *grpc.ClientConn, 100)
	r.Options = []option.ClientOption{option.WithGRPCDialOption(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
			invoke grpc.UnaryInvoker, options ...grpc.CallOption,
		) error {
			calls <- conn
			return invoke(ctx, method, request, reply, conn, options...)
		}))}
	require.NoError(t, r.run())
	require.Len(t, calls, 2, "one session for the schema, and one for the stream")
}

func TestBadInputIsNamed(t *testing.T) {
	t.Parallel()
	timeline := sim.New(sim.Config{}, "A")
	timeline.Commit(timeline.At(1), notes.Insert("A", sim.Row{"id": 1}))
	_, good := simulate(t, timeline)
	for cause, spoil := range map[string]func(*Config){
		"position is damaged":         func(c *Config) { c.From = c.From[:20] },
		"in the future":               func(c *Config) { c.From, c.End = At(time.Now().Add(time.Hour)), time.Time{} },
		"end has passed":              func(c *Config) { c.From = "" },
		`which has ["changes"]`:       func(c *Config) { c.Stream = "x(); --" },
		`does not watch a table "no"`: func(c *Config) { c.Tables = []string{"no"} },
		"should conform to pattern":   func(c *Config) { c.Database = "shop" },
	} {
		r := *good
		spoil(&r.Config)
		require.ErrorContains(t, r.run(), cause)
	}
}

func FuzzPosition(f *testing.F) {
	f.Add(string(place{time.Unix(1, 5), []string{digestOf("a")}}.position()) + "\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := parsePosition(Position(text))
		if err != nil {
			require.True(t, Position(text).Time().IsZero())
			return
		}
		again, err := parsePosition(parsed.position())
		require.NoError(t, err)
		require.True(t, again.time.Equal(parsed.time) && slices.Equal(again.done, parsed.done))
	})
}
