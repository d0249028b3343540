package promises_test

import (
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

var forms = map[string]simulator.Config{
	"GoogleSQL":          {UnknownFields: true, NullParents: true},
	"PostgreSQL":         {Dialect: simulator.PostgreSQL, UnknownFields: true, GroupChildren: true},
	"GoogleSQL mutable":  {Mutable: true, UnknownFields: true},
	"PostgreSQL mutable": {Dialect: simulator.PostgreSQL, Mutable: true},
}

func TestOrderHoldsOnEveryKindOfStreamThroughCutsAndChunks(t *testing.T) {
	t.Parallel()
	for name, config := range forms {
		t.Run(name, func(t *testing.T) {
			testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
				workload := simulator.Mixed(config, 1)
				workload.Keys, workload.TableCount = 12, 1
				tl, err := simulator.Generate(workload)
				require.NoError(t, err)
				b.Simulate(tl).SetChaos(simulator.Chaos{
					Seed:               1,
					Cut:                0.2,
					CloseOK:            0.2,
					CloseCancelled:     0.1,
					CloseOKWhenBounded: true,
					Slow:               0.3,
					Chunk:              0.3,
				})
				b.EndAt(tl.Last())

				summary := b.Run()

				b.RequireDeliveredOnce(tl)
				require.EqualValues(t, tl.Count(), summary.Changes)
				b.UntilAllWorkflowsClose()
			})
		})
	}
}

func TestOrderHoldsWhenAMergeHasASlowParentThatIsNotEvenDiscovered(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("A", "X")
		tl.Split(tl.At(5), "X", "B")
		tl.Commit(tl.At(10), set("B", 1, 1))
		tl.Merge(tl.At(20), "C", "A", "B")
		tl.Commit(tl.At(30), set("C", 1, 2))
		stream := b.Simulate(tl)
		releaseX, releaseB := stream.Hold("X", tl.At(5)), stream.Hold("B", tl.At(10))
		b.EndAt(tl.Last())
		b.StartWorker()
		b.Start()

		untilAtGate(b, "C")
		releaseX()
		b.Until("B is being read", func() bool { return len(stream.Queries("B")) > 0 })
		afterRounds(b)
		require.Empty(t, stream.Queries("C"))
		releaseB()

		b.Complete()
		require.Equal(t, []int{1, 2}, delivered(b, 1))
	})
}

func TestOrderHoldsAcrossMovesAndSwaps(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := simulator.New(simulator.Config{Mutable: true}, "A", "B", "C")
		tl.Commit(tl.At(10), set("A", 1, 1), set("B", 2, 1))
		tl.Swap(tl.At(20), "A", "B")
		tl.Commit(tl.At(20), set("B", 1, 2)) // at the very time of the move
		tl.Commit(tl.At(30), set("B", 1, 3), set("A", 2, 2))
		tl.Move(tl.At(40), "B", "C")
		tl.Commit(tl.At(50), set("C", 1, 4))
		release := b.Simulate(tl).Hold("A", tl.At(10))
		b.EndAt(tl.Last())
		b.StartWorker()
		b.Start()

		untilAtGate(b, "B")
		untilAtGate(b, "C")
		require.Empty(t, delivered(b, 1))
		release()

		b.Complete()
		b.RequireDeliveredOnce(tl)
	})
}

func TestOrderHoldsWhenAHeldKeyMovesToAnotherPartition(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := simulator.New(simulator.Config{Mutable: true}, "A", "B")
		tl.Commit(tl.At(10), set("A", 1, 1))
		tl.Move(tl.At(20), "A", "B")
		tl.Commit(tl.At(30), set("B", 1, 2), set("B", 2, 1))
		stream := b.Simulate(tl)
		release := stream.Hold("A", tl.At(10))
		b.Sink.Refuse(http.StatusUnprocessableEntity, is(1, 1))
		b.EndAt(tl.Last())
		b.StartWorker()
		b.Start()
		// B has looked at the queues before the key had one.
		b.Until("B is being read", func() bool { return len(stream.Queries("B")) > 0 })
		release()

		untilPartition(b, "B", "has finished", finished)
		untilDelivered(b, 1)
		require.Empty(t, delivered(b, 1))
		b.Sink.SetRule(nil)

		b.Complete()
		b.RequireDeliveredOnce(tl)
	})
}

func TestOrderHoldsWhenRestartedInTheOtherSettingWithAQueue(t *testing.T) {
	testbed.LongIf(t, true)
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("A")
		tl.Commit(tl.At(1), set("A", 1, 1), set("A", 2, 1))
		tl.Commit(tl.At(2), set("A", 1, 2))
		b.Simulate(tl)
		b.Sink.Refuse(http.StatusUnprocessableEntity, is(1, 1))
		b.StartWorker()
		b.Start()
		untilHeld(b, 1)
		untilDelivered(b, 1)
		b.Stop()

		b.Settings.Sequencing = map[tideline.Sequencing]tideline.Sequencing{
			tideline.SequencingAuto:     tideline.SequencingWorkflow,
			tideline.SequencingWorkflow: tideline.SequencingExpress,
			tideline.SequencingExpress:  tideline.SequencingWorkflow,
		}[b.Settings.Sequencing]
		b.EndAt(tl.Commit(simulator.Now, set("A", 1, 3), set("A", 2, 2)))
		b.Start()
		untilDelivered(b, 2)
		require.Empty(t, delivered(b, 1))
		b.Sink.SetRule(nil)

		b.Complete()
		b.RequireDeliveredOnce(tl)
	})
}

func TestOrderHoldsAfterTransactionsHaveReadPastAMove(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingTransaction)
	tl := simulator.New(simulator.Config{Mutable: true}, "A", "B", "C")
	tl.Commit(tl.At(10), set("A", 1, 1))
	tl.Move(tl.At(20), "A", "B")
	tl.Move(tl.At(25), "B", "C")
	tl.Commit(tl.At(30), set("C", 1, 2))
	release := b.Simulate(tl).Hold("A", tl.At(10))
	b.EndAt(tl.Last())
	b.StartWorker()
	b.Start()
	untilPartition(b, "B", "has passed both moves", func(p metadata.Partition) bool {
		return !p.Watermark.Before(tl.At(25))
	})
	b.Stop()

	b.Settings.Sequencing = tideline.SequencingAuto
	b.Start()
	b.Until("C waits, or has gone on", func() bool {
		survey, err := b.Store().Survey(t.Context(), b.Name)
		require.NoError(t, err)
		waits := func(s metadata.Shard) bool { return s.Gated > 0 }
		isAuto := survey.Pipeline.Settings.Sequencing == tideline.SequencingAuto
		return len(b.Sink.Changes()) > 0 || isAuto && slices.ContainsFunc(survey.Shards, waits)
	})
	require.Empty(t, delivered(b, 1))
	release()

	b.Complete()
	b.RequireDeliveredOnce(tl)
}
