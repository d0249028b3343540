package chaos_test

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// withheld is how much of a generated stream's end waits until the storm is over,
// so that the pipeline cannot complete before every fault has had its turn.
const withheld = 2 * time.Second

// A source is a run's changes. Its stream is nil if the emulator serves them.
type source struct {
	timeline *simulator.Timeline
	stream   *simulator.Stream
	// ceiling is the time from which a generated stream is withheld.
	ceiling time.Time
	// copied are the rows that a snapshot should find.
	copied []simulator.Change
	// stopWriting returns the writer's error, if there is a writer.
	stopWriting func() error
}

func (r *run) openSource() {
	if r.plan.origin == generated {
		var err error
		r.timeline, err = simulator.Generate(r.plan.workload)
		require.NoError(r.T, err)
		r.stream, r.ceiling = r.Simulate(r.timeline), r.timeline.Last().Add(-withheld)
		r.EndAt(r.timeline.Last())
	} else {
		r.startWriter()
	}
	if r.stream != nil {
		r.stream.SetStrictWindow(r.plan.strictWindow)
		r.stream.SetOneRecordAMessage(r.plan.oneRecordAMessage)
		r.stream.SetPastHeartbeats(r.plan.pastHeartbeats)
	}
}

func (r *run) startWriter() {
	writer, err := simulator.NewWriter(r.plan.workload)
	require.NoError(r.T, err)
	r.timeline = writer.Timeline()
	if r.plan.isSimulated() {
		r.stream = r.Simulate(r.timeline)
	} else {
		r.CreateSource(r.plan.dialect(), r.timeline.DDL()...)
	}
	db, err := r.Spanner.Client(r.T.Context(), r.Source)
	require.NoError(r.T, err)
	r.T.Cleanup(db.Close)
	filled, err := writer.Fill(r.T.Context(), db)
	require.NoError(r.T, err)
	if r.plan.snapshot {
		r.Settings.Source.Start.Time, r.Settings.Source.Snapshot = filled, true
		r.copied = rowsAsInserts(r.timeline, r.plan.tables(), filled)
	}

	stop, result := make(chan struct{}), make(chan error, 1)
	go func() { result <- writer.Run(db, stop) }()
	r.stopWriting = sync.OnceValue(func() error {
		close(stop)
		return <-result
	})
	r.T.Cleanup(func() { _ = r.stopWriting() }) // a run that completes has seen the error
}

func rowsAsInserts(timeline *simulator.Timeline, tables []string, at time.Time) (inserts []simulator.Change) {
	for _, table := range tables {
		for _, row := range timeline.Rows(table) {
			mod := simulator.Mod{Keys: simulator.Row{"id": row["id"]}, New: maps.Clone(row)}
			delete(mod.New, "id")
			inserts = append(inserts, simulator.Change{Mod: mod, Table: table, Op: simulator.Insert, Commit: at})
		}
	}
	return inserts
}

// truth returns what the sink should get of the changes so far. A snapshot's rows
// stand for those before it.
func (r *run) truth() []simulator.Change {
	changes := r.timeline.Changes()
	if !r.plan.snapshot {
		return changes
	}
	changes = slices.Concat(r.copied, changes[len(committedBefore(changes, r.copied[0].Commit)):])
	counters := make(map[string]int)
	for i, c := range changes {
		counters[c.Key()]++
		changes[i].Counter = counters[c.Key()]
	}
	return changes
}

// holdAll keeps a simulated stream from reaching a time.
func (s *source) holdAll(from time.Time) (release func()) {
	if s.stream == nil || from.IsZero() {
		return func() {}
	}
	return s.stream.Hold(simulator.AnyPartition, from)
}
