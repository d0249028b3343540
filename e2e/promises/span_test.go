package promises_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// Every worker reads up to the first end under the second start, and only one of
// them then begins the next span.
func TestALaterEndLosesNothingOnThreeWorkers(t *testing.T) {
	t.Parallel()
	for _, sequencing := range []tideline.Sequencing{
		tideline.SequencingAuto, tideline.SequencingWorkflow,
		tideline.SequencingExpress, tideline.SequencingTransaction,
	} {
		t.Run(string(sequencing), func(t *testing.T) {
			testbed.LongIf(t, sequencing != tideline.SequencingAuto)
			t.Parallel()
			goOnToALaterEnd(testbed.New(t, sequencing))
		})
	}
}

func goOnToALaterEnd(b *bed) {
	var partitions []string
	for i := range 12 {
		partitions = append(partitions, fmt.Sprint("P", i))
	}
	tl := timeline(partitions...)
	for n, second := range []float64{10, 90, 150} {
		for id, partition := range partitions {
			tl.Commit(tl.At(second), set(partition, id, n+1))
		}
	}
	stream := b.Simulate(tl)
	goOn := stream.Hold(simulator.AnyPartition, tl.At(50))
	untilQueried := func(times int) {
		b.Until("every partition is being read", func() bool {
			return !slices.ContainsFunc(partitions, func(token string) bool {
				return len(stream.Queries(token)) < times
			})
		})
	}
	for range 3 {
		b.StartWorker()
	}
	b.EndAt(tl.At(100))
	b.Start()
	untilQueried(1)
	b.Stop()

	b.EndAt(tl.At(200))
	b.Start()
	untilQueried(2)
	goOn()

	require.Equal(b.T, tl.At(200).Add(1).UTC(), b.Complete().Watermark)
	b.RequireDeliveredOnce(tl)
}
