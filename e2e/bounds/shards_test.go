package bounds_test

import (
	"maps"
	"slices"
	"testing"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

func TestShardsSpreadToAWorkerThatJoinsAndLeaveOneThatDies(t *testing.T) {
	t.Parallel()
	b, names := testbed.New(t, tideline.SequencingExpress), tokens(40)
	b.Settings.Shards = 4
	tl := simulator.New(simulator.Config{Tables: []*simulator.Table{items}}, names...)
	b.Simulate(tl)
	round := 0
	untilSpread := func(want ...int) {
		for id, name := range names {
			tl.Commit(simulator.Now, items.Insert(name, simulator.Row{"id": 100*round + id}))
		}
		round++
		b.Until("the shards are spread", func() bool {
			shards, _, _ := b.Store().Shards(t.Context(), b.Name) // none before the start
			byWorker := make(map[string]int)
			for _, shard := range shards {
				if shard.Lease != 0 && shard.Partitions > 0 {
					byWorker[shard.Worker]++
				}
			}
			return slices.Equal(want, slices.Collect(maps.Values(byWorker)))
		})
	}
	first := b.StartWorker()
	b.Start()
	untilSpread(4)
	b.StartWorker()
	untilSpread(2, 2)
	b.UntilWatermarkPasses(tl.Last())
	b.RequireDeliveredOnce(tl)

	first.Kill()
	untilSpread(4)
	b.UntilWatermarkPasses(tl.Last())
	b.RequireDelivered(tl)
}
