package stream

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/schema"
)

var (
	emulator  *devstack.Spanner
	server    *sim.Server
	databases atomic.Int32
	forms     = map[string]sim.Config{
		"structs": {}, "jsonb": {Dialect: sim.PostgreSQL},
		"proto": {Mutable: true}, "proto bytes": {Dialect: sim.PostgreSQL, Mutable: true},
	}
	notes = sim.NewTable("notes", sim.Key("id", sim.Int64), sim.Col("note", sim.String))
)

func TestMain(m *testing.M) {
	var err error
	emulator, err = devstack.StartSpanner(context.Background(), devstack.SpannerOptions{ChurnEvery: time.Second})
	if err != nil {
		log.Fatal(err)
	}
	defer emulator.Stop()
	server, err = sim.Start(sim.Options{Upstream: emulator.Addr})
	if err != nil {
		log.Panic(err)
	}
	defer server.Stop()
	os.Setenv("SPANNER_EMULATOR_HOST", server.Addr)
	m.Run()
}

// A reading is one loop, and what it got.
type reading struct {
	Config
	t        *testing.T
	changes  []tideline.Change
	warnings chan string
	// each, if not nil, sees each transaction, and may end the loop.
	each func(Transaction) bool
}

func newReading(t *testing.T, database string, start, end time.Time, tables ...string) *reading {
	r := &reading{t: t, warnings: make(chan string, 1000)}
	r.Config = Config{
		Database: database, Stream: "changes", From: At(start), End: end, Tables: tables,
		Warn: func(text string) { r.warnings <- text },
	}
	return r
}

// run goes on from where the last one stopped.
func (r *reading) run() error {
	ctx, cancel := context.WithTimeout(r.t.Context(), 2*time.Minute)
	defer cancel()
	for txn, err := range Read(ctx, r.Config) {
		if err != nil {
			return err
		}
		r.changes, r.From = append(r.changes, txn.Changes...), txn.Position
		if r.each != nil && !r.each(txn) {
			break
		}
	}
	return nil
}

func simulate(t *testing.T, timeline *sim.Timeline, tables ...string) (*sim.Stream, *reading) {
	name := fmt.Sprint("db", databases.Add(1))
	stream, err := server.CreateDatabase(t.Context(), emulator.Instance+"/databases/"+name, timeline)
	require.NoError(t, err)
	t.Cleanup(func() { _ = emulator.DropDatabase(context.Background(), stream.Database) })
	return stream, newReading(t, stream.Database, timeline.Config().Start, timeline.Last(), tables...)
}

func generate(t *testing.T, w sim.Workload) *sim.Timeline {
	timeline, err := sim.Generate(w)
	require.NoError(t, err)
	return timeline
}

// requireTruth requires each of the changes once, whole transactions in commit
// order, and each row's changes in their own order.
func (r *reading) requireTruth(truth []sim.Change) {
	const form = "%d %s %s %s %v"
	var want, got []string
	wantRows, gotRows := map[string][]string{}, map[string][]string{}
	for _, c := range truth {
		line := fmt.Sprintf(form, c.Commit.UnixNano(), c.Transaction, c.Sequence, c.Table, c.Keys["id"])
		row := fmt.Sprint(c.Table, "/", c.Keys["id"])
		want, wantRows[row] = append(want, line), append(wantRows[row], line)
	}
	ended := map[string]bool{}
	for i, c := range r.changes {
		id := strings.Trim(string(c.Key[0].Value), `"`)
		line := fmt.Sprintf(form, c.CommitTime.UnixNano(), c.Transaction.ID, c.Transaction.Sequence, c.Table, id)
		row := c.Table + "/" + id
		got, gotRows[row] = append(got, line), append(gotRows[row], line)
		require.False(r.t, ended[c.Transaction.ID], "a change after its transaction's last")
		ended[c.Transaction.ID] = c.Transaction.Last
		if i > 0 {
			before := r.changes[i-1]
			require.False(r.t, c.CommitTime.Before(before.CommitTime))
			require.True(r.t, before.Transaction.Last ||
				before.Transaction.ID == c.Transaction.ID && before.Transaction.Sequence <= c.Transaction.Sequence)
		}
	}
	require.NotEmpty(r.t, want)
	require.Equal(r.t, slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got)))
	require.Equal(r.t, wantRows, gotRows)
}

func inEachForm(t *testing.T, test func(*testing.T, sim.Config)) {
	t.Parallel()
	for name, config := range forms {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, config)
		})
	}
}

func TestEachChangeIsReadOnceInCommitOrderThroughFaults(t *testing.T) {
	inEachForm(t, func(t *testing.T, config sim.Config) {
		timeline := generate(t, sim.Mixed(config, 7))
		stream, r := simulate(t, timeline)
		stream.SetOneRecordAMessage(true)
		stream.SetChaos(sim.Chaos{
			Seed:               7,
			Cut:                0.2,
			CloseOK:            0.2,
			CloseCancelled:     0.1,
			CloseOKWhenBounded: true,
			MaxAfter:           8,
			Slow:               0.3,
			MaxDelay:           30 * time.Millisecond,
			Chunk:              0.2,
		})
		r.bufferBytes = 8 << 10
		require.NoError(t, r.run())
		r.requireTruth(timeline.Changes())
	})
}

func TestTwoDaysWithLongSilencesAreReadUnderEitherRuleForAnEnd(t *testing.T) {
	t.Parallel()
	for _, strict := range []bool{false, true} {
		timeline := generate(t, sim.Long(sim.Config{Mutable: true}, 3, 48*time.Hour))
		stream, r := simulate(t, timeline)
		stream.SetStrictWindow(strict)
		require.NoError(t, r.run())
		r.requireTruth(timeline.Changes())
		require.Empty(t, r.warnings)
	}
}

func TestStartEndAndTablesNarrowTheOutputInclusively(t *testing.T) {
	inEachForm(t, func(t *testing.T, config sim.Config) {
		timeline := generate(t, sim.Mixed(config, 8))
		_, r := simulate(t, timeline, "ITEMS2")
		truth := slices.DeleteFunc(timeline.Changes(), func(c sim.Change) bool { return c.Table != "items2" })
		start := truth[len(truth)/3].Commit
		r.From, r.End = At(start), truth[2*len(truth)/3].Commit
		require.NoError(t, r.run())
		r.requireTruth(slices.DeleteFunc(truth, func(c sim.Change) bool {
			return c.Commit.Before(start) || c.Commit.After(r.End)
		}))
		require.Empty(t, r.warnings, "counts are taken before the filter")
	})
}

func TestReadingWaitsForASlowLoop(t *testing.T) {
	t.Parallel()
	const backlog = 6000
	timeline := generate(t,
		sim.Workload{Config: sim.Config{DiscardTruth: true}, Partitions: 1, Backlog: backlog, ValueBytes: 1000})
	stream, r := simulate(t, timeline)
	var sent int
	r.bufferBytes, r.each = 64<<10, func(Transaction) bool {
		for before := -1; sent > before; time.Sleep(200 * time.Millisecond) {
			before, sent = sent, stream.Queries(timeline.Partitions()[0].Token)[0].Records
		}
		return false
	}
	require.NoError(t, r.run())
	require.Less(t, sent, backlog/2)
}

func TestNothingIsYieldedPastAPartitionThatCannotBeRead(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]sim.Fault{
		"expired": {Code: codes.OutOfRange, Message: sim.PartitionExpired},
		"denied":  {Code: codes.PermissionDenied},
	} {
		timeline := sim.New(sim.Config{}, "A", "B")
		timeline.Commit(timeline.At(1), notes.Insert("A", sim.Row{"id": 1}))
		timeline.Commit(timeline.At(2), notes.Insert("A", sim.Row{"id": 2}))
		stream, r := simulate(t, timeline)
		fault.Kind, fault.Partition = sim.Cut, "B"
		stream.SlowStart("B", 100*time.Millisecond)
		stream.Inject(fault)
		err := r.run()
		require.Equal(t, fault.Code, status.Code(err), name)
		require.Equal(t, name == "expired", errors.Is(err, ErrExpired))
		require.Empty(t, r.changes, name)
	}
}

func TestAPartitionThatKeepsFailingIsReportedAndThenRead(t *testing.T) {
	t.Parallel()
	timeline := sim.New(sim.Config{}, "A")
	timeline.Commit(timeline.At(1), notes.Insert("A", sim.Row{"id": 1}))
	stream, r := simulate(t, timeline)
	stream.Inject(sim.Fault{Kind: sim.Cut, Partition: "A", Times: 6, Message: "overloaded"})
	require.NoError(t, r.run())
	r.requireTruth(timeline.Changes())
	require.Len(t, r.warnings, 1)
	require.Contains(t, <-r.warnings, "overloaded")
}

func TestTheEmulatorIsFollowedLiveThroughItsSplits(t *testing.T) {
	t.Parallel()
	for dialect, ddl := range map[schema.Dialect][]string{
		schema.GoogleSQL: {
			"CREATE TABLE a (id INT64) PRIMARY KEY (id)", "CREATE TABLE settings (level INT64) PRIMARY KEY ()",
		},
		schema.PostgreSQL: {
			"CREATE TABLE a (id bigint PRIMARY KEY)", "CREATE TABLE settings (level bigint PRIMARY KEY)",
		},
	} {
		t.Run(string(dialect), func(t *testing.T) {
			t.Parallel()
			database, err := emulator.CreateDatabase(t.Context(), fmt.Sprint("db", databases.Add(1)),
				dialect, append(ddl, "CREATE CHANGE STREAM changes FOR ALL")...)
			require.NoError(t, err)
			start := time.Now() // the emulator has this host's clock
			r := newReading(t, database, start, start.Add(4*time.Second))
			done := make(chan error)
			go func() { done <- r.run() }()
			want := writeUntil(t, database, r.End)
			require.NoError(t, <-done)
			var got []string
			for _, c := range r.changes {
				got = append(got, fmt.Sprint(c.CommitTime.UnixNano(), c.Table))
			}
			require.True(t, slices.IsSortedFunc(r.changes, func(a, b tideline.Change) int {
				return a.CommitTime.Compare(b.CommitTime)
			}))
			require.NotEmpty(t, want)
			require.ElementsMatch(t, want, got)
			require.Empty(t, r.warnings)
		})
	}
}

// writeUntil commits to both tables until the end, and names the changes that are within it.
func writeUntil(t *testing.T, database string, end time.Time) (changes []string) {
	db, err := emulator.Client(t.Context(), database)
	require.NoError(t, err)
	defer db.Close()
	for id := 0; ; id++ {
		at, err := db.Apply(t.Context(), []*spanner.Mutation{
			spanner.Insert("a", []string{"id"}, []any{id}),
			spanner.InsertOrUpdate("settings", []string{"level"}, []any{id}),
		})
		require.NoError(t, err)
		if at.After(end) {
			return changes
		}
		changes = append(changes, fmt.Sprint(at.UnixNano(), "a"), fmt.Sprint(at.UnixNano(), "settings"))
		time.Sleep(50 * time.Millisecond)
	}
}
