package backlog_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

func TestAMergeGoesOnThoughOneParentFellSilentAnHourBefore(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *testbed.Bed) {
		tl := simulator.New(simulator.Config{Start: ago(2 * time.Hour)}, "A", "B")
		tl.Commit(tl.At(1*minute), items.Insert("A", row{"id": 1, "n": 1}))
		writes := []time.Time{tl.At(20 * minute), tl.At(30 * minute), tl.At(40 * minute), tl.At(59 * minute)}
		for i, at := range writes {
			tl.Commit(at, items.Insert("B", row{"id": 2 + i, "n": 1}))
		}
		tl.Merge(tl.At(60*minute), "C", "A", "B")
		tl.Commit(tl.At(61*minute), items.Update("C", row{"id": 1, "n": 2}, row{"id": 2, "n": 2}))
		stream := b.Simulate(tl)
		var releases []func()
		for _, at := range writes[1:] {
			releases = append(releases, stream.Hold("B", at))
		}
		b.StartWorker()
		b.Start()

		// B creeps on, and each watermark on its way is a chance to forget A.
		for i, release := range releases {
			b.UntilWatermarkPasses(writes[i].Add(-time.Second))
			release()
		}
		catchUp(b)
		b.RequireDeliveredOnce(tl)
	})
}

func TestFourQuietHoursOfSplitsAreReadToThePresent(t *testing.T) {
	testbed.LongIf(t, true)
	testbed.InKeyedSettings(t, func(t *testing.T, b *testbed.Bed) {
		const splits = 12
		trunk := func(i int) string { return fmt.Sprint("trunk", i) }
		tl := simulator.New(simulator.Config{Start: ago(4*time.Hour + 5*time.Minute)}, trunk(0))
		tl.Commit(tl.At(1), items.Insert(trunk(0), row{"id": 1, "n": 1}))
		for i := 1; i <= splits; i++ {
			tl.Split(tl.At(float64(i*20*minute)), trunk(i-1), fmt.Sprint("leaf", i), trunk(i))
		}
		tl.Commit(tl.At(4*hour+1), items.Update(trunk(splits), row{"id": 1, "n": 2}))
		b.Simulate(tl)
		b.StartWorker()
		b.Start()

		catchUp(b)
		b.RequireDeliveredOnce(tl)
	})
}

func TestFinishedRowsGoWhileAKeyIsHeldThroughThirtyGenerations(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *testbed.Bed) {
		testbed.LongIf(t, b.Settings.Sequencing == tideline.SequencingWorkflow)
		const generations, live = 30, 3
		token := func(lineage, generation int) string { return fmt.Sprintf("%c%d", 'A'+lineage, generation) }
		tl := simulator.New(simulator.Config{Start: ago(11 * time.Hour)}, "A0", "B0", "C0")
		tl.Commit(tl.At(1), items.Insert("A0", row{"id": 1, "n": 0}))
		for g := 1; g <= generations; g++ {
			for lineage := range live {
				tl.Split(tl.At(float64(g*20*minute)), token(lineage, g-1), token(lineage, g))
			}
		}
		tl.Commit(tl.At(10*hour+1), items.Update(token(0, generations), row{"id": 1, "n": 1}),
			items.Insert(token(1, generations), row{"id": 2}))
		b.Simulate(tl)
		b.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool {
			return c.Key.String() == `{"id":"1"}`
		})
		b.StartWorker()
		b.Start()

		b.Until("the healthy key of the last generation arrives", func() bool { return len(b.Sink.Changes()) == 1 })
		db, err := b.Spanner.Client(t.Context(), b.Metadata)
		require.NoError(t, err)
		defer db.Close()
		b.Until("only the live partitions and their parents have rows", func() bool {
			var rows int64
			count := db.Single().Query(t.Context(), spanner.NewStatement("SELECT COUNT(*) FROM TidelinePartitions"))
			require.NoError(t, count.Do(func(r *spanner.Row) error { return r.Columns(&rows) }))
			return rows <= 2*live
		})

		b.Sink.SetRule(nil)
		_, err = b.Tideline("keys", "retry", b.Name, "--all")
		require.NoError(t, err)
		catchUp(b)
		b.RequireDelivered(tl)
	})
}
