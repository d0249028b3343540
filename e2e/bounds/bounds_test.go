// Package bounds_test shows that payloads and histories stay bounded under
// large rows, hot keys and many partitions. Memory is the benchmark's to measure.
package bounds_test

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

var items = simulator.NewTable("items", simulator.Key("id", simulator.Int64), simulator.Col("note", simulator.String))

func tokens(n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = "P" + strconv.Itoa(i)
	}
	return names
}

// overgrown allows a tenth of Temporal's limits.
const overgrown = "(HistoryLength > 5000 OR HistorySizeBytes > 5000000 " +
	"OR ExecutionStatus = 'Terminated' OR ExecutionStatus = 'Failed')"

// requireSmallHistories sees the size of closed runs only, so it stops the pipeline first.
func requireSmallHistories(b *testbed.Bed) {
	b.T.Helper()
	if b.IsRunning(b.Name) {
		b.Stop()
	}
	b.Until("closed runs are listed", func() bool { return len(b.Workflows("HistoryLength > 0")) > 0 })
	require.Empty(b.T, b.Workflows(overgrown))
}

func TestFullCellAndHundredMiBTransactionGoThroughAndKeepProgress(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *testbed.Bed) {
		tl := simulator.New(simulator.Config{}, "P")
		records := []simulator.Record{items.Insert("P", simulator.Row{"id": 0, "note": strings.Repeat("c", 10<<20)})}
		for id := 1; id <= 45; id++ {
			records = append(records, items.Insert("P", simulator.Row{"id": id, "note": strings.Repeat("r", 2<<20)}))
		}
		tl.Commit(tl.At(1), records...)
		stream := b.Simulate(tl)
		stream.Inject(simulator.Fault{Kind: simulator.Cut, Partition: "P", After: 20, MidRecord: true})
		b.EndAt(tl.Last())

		b.Run()

		b.RequireDeliveredOnce(tl)
		require.Greater(t, len(stream.Queries("P")), 1, "the transaction was resumed in its middle")
		requireSmallHistories(b)
	})
}

func TestManyKeysAndOneVeryHotKeyLeaveNoWorkflowOpen(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *testbed.Bed) {
		tl := simulator.New(simulator.Config{Capture: simulator.NewValues}, "P")
		for id := range 100 {
			tl.Commit(tl.At(1), items.Insert("P", simulator.Row{"id": id}))
		}
		for n := range size(b, 100_000, 10_000) {
			tl.Commit(tl.At(2+float64(n)/1000), items.Update("P", simulator.Row{"id": 0, "note": strconv.Itoa(n)}))
		}
		b.Simulate(tl)
		b.StartWorker()
		b.Start()

		b.UntilWatermarkPasses(tl.Last())

		b.RequireDeliveredOnce(tl)
		b.Until("the key workflows close", func() bool {
			return len(b.Workflows("WorkflowType = 'SequenceKey' AND ExecutionStatus = 'Running'")) == 0
		})
		requireSmallHistories(b)
	})
}

func TestMorePartitionsThanSlotsTakeTurnsAndKeepTheirProgress(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, tideline.SequencingAuto)
	names := tokens(3)
	tl := simulator.New(simulator.Config{}, names...)
	for n := range 60 {
		tl.Commit(tl.At(1), items.Insert(names[0], simulator.Row{"id": n})) // all tied, and longer than a turn
	}
	for i, name := range names {
		tl.Commit(tl.At(2), items.Insert(name, simulator.Row{"id": 100 + i}))
	}
	stream := b.Simulate(tl)
	stream.Slow(names[0], 100*time.Millisecond)
	b.StartWorker("TIDELINE_READ_SLOTS=1") // so that the slots are full whenever a turn could end
	b.Start()

	b.UntilWatermarkPasses(tl.Last())

	b.RequireDeliveredOnce(tl)
	queries := stream.Queries(names[0])
	require.Greater(t, len(queries), 1, "the slow partition needed more than one turn")
	require.Equal(t, tl.At(1).UTC(), queries[1].Start.UTC(), "its second turn began in the middle of the tie")
}

// size returns how much of something a test uses. The full size takes minutes under `workflow`.
func size(b *testbed.Bed, full, short int) int {
	if testbed.Long || b.Settings.Sequencing != tideline.SequencingWorkflow {
		return full
	}
	return short
}

func TestThousandLivePartitionsRunOnOneWorker(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	names := tokens(1000)
	tl := simulator.New(simulator.Config{Tables: []*simulator.Table{items}, GroupChildren: true}, names...)
	b.Simulate(tl)
	b.Settings.Source.HeartbeatInterval = 0 // the default
	b.StartWorker()
	b.Start()
	b.UntilStatus("all are being read", func(s protocol.Status) bool { return s.Partitions.Running == len(names) })

	for id, name := range names {
		tl.Commit(simulator.Now, items.Insert(name, simulator.Row{"id": id}))
	}
	b.UntilWatermarkPasses(tl.Last())

	b.RequireDeliveredOnce(tl)
	require.LessOrEqual(t, len(b.Workflows("ExecutionStatus = 'Running'")), 10,
		"the detector, its shards and at most a drainer")
	requireSmallHistories(b)
}

func TestThousandsOfPartitionsAtOnceAreStartedInPages(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingWorkflow)
	partitions := size(b, 20_000, 1200) // more than one commit inserts
	tl := simulator.New(simulator.Config{Tables: []*simulator.Table{items}, GroupChildren: true}, tokens(partitions)...)
	b.Simulate(tl)
	b.EndAt(tl.At(1))
	b.StartWorker()
	b.Start()

	b.Until("the root has announced them all", func() bool {
		root, err := b.Store().Partition(t.Context(), b.Name, metadata.RootID)
		return err == nil && root.State == metadata.Finished
	})
	announced := time.Now()
	status := b.UntilStatus("some hundreds have finished", func(s protocol.Status) bool {
		return s.Partitions.Finished > 300 && (s.At.After(announced) || s.State == protocol.Completed)
	})

	require.EqualValues(t, partitions+1,
		int64(status.Partitions.Waiting+status.Partitions.Running)+status.Partitions.Finished)
	require.Empty(t, status.Problems)
	requireSmallHistories(b)
}
