package backlog_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// mutableBacklog has hours without a record in each partition. A never ends, and
// hands a key to a successor of B.
func mutableBacklog(start time.Time, hour float64) *simulator.Timeline {
	tl := simulator.New(simulator.Config{Mutable: true, LongSequences: true, Start: start}, "A", "B")
	tl.Commit(tl.At(0.1*hour), items.Insert("A", row{"id": 1, "n": 1}), items.Insert("B", row{"id": 2, "n": 1}))
	tl.Split(tl.At(1.5*hour), "B", "C", "D")
	tl.Commit(tl.At(1.6*hour), items.Update("C", row{"id": 2, "n": 2}), items.Update("A", row{"id": 1, "n": 2}))
	tl.Move(tl.At(2.8*hour), "A", "D")
	tl.Commit(tl.At(2.9*hour), items.Update("D", row{"id": 1, "n": 3}))
	return tl
}

func TestAMutableBacklogIsReadUnderBothRulesForAQuerysEnd(t *testing.T) {
	t.Parallel()
	for rule, strict := range map[string]bool{"lenient": false, "strict": true} {
		t.Run(rule, func(t *testing.T) {
			testbed.InKeyedSettings(t, func(t *testing.T, b *testbed.Bed) {
				tl := mutableBacklog(ago(4*time.Hour), hour)
				stream := b.Simulate(tl)
				stream.SetStrictWindow(strict)
				b.StartWorker()
				b.Start()

				catchUp(b)
				b.RequireDeliveredOnce(tl)
				// An empty window is worth a second look, and a gate may cost a few more.
				const mostRepeats = 10
				type window struct {
					partition string
					start     int64
				}
				asked := map[window]int{}
				for _, q := range stream.Queries(simulator.AnyPartition) {
					w := window{q.Partition, q.Start.UnixNano()}
					asked[w]++
					require.LessOrEqual(t, asked[w], mostRepeats, "queries of %s from %s", q.Partition, q.Start)
				}
			})
		})
	}
}

func TestANewerEmulatorsPartitionsStartThoughAFirstOneNeverEnds(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	for name, c := range map[string]struct {
		age        time.Duration
		sequencing tideline.Sequencing
	}{
		"a minute behind": {time.Minute, tideline.SequencingWorkflow},
		"hours behind":    {4 * time.Hour, tideline.SequencingExpress},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.New(t, c.sequencing)
			tl := mutableBacklog(ago(c.age), c.age.Seconds()/4)
			stream := b.Simulate(tl)
			stream.PoseAsEmulator()
			stream.SetStrictWindow(true)
			b.StartWorker()
			b.Start()

			catchUp(b)
			b.RequireDeliveredOnce(tl)
			stored, err := b.Store().Pipeline(t.Context(), b.Name)
			require.NoError(t, err)
			require.True(t, stored.Emulated, "the stream was not taken for the emulator's")
		})
	}
}
