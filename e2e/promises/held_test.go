package promises_test

import (
	"context"
	"net/http"
	"slices"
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

func TestHeldKeyBlocksOnlyItselfThroughSplitMergeAndRestart(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("P")
		tl.Commit(tl.At(1), set("P", 0, 1))
		tl.Commit(tl.At(2), set("P", 0, 2))
		tl.Split(tl.At(10), "P", "A", "B")
		tl.Commit(tl.At(11), set("A", 0, 3))
		for id := 1; id <= 100; id++ {
			tl.Commit(tl.At(12+float64(id)/100), set([]string{"A", "B"}[id%2], id, 1))
		}
		tl.Merge(tl.At(20), "C", "A", "B")
		tl.Commit(tl.At(21), set("C", 0, 4))
		b.Simulate(tl)
		b.Sink.Refuse(http.StatusUnprocessableEntity, is(0, 2))
		b.StartWorker()
		b.Start()

		untilDelivered(b, 101)
		status := b.UntilStatus("only the key is left", func(s protocol.Status) bool {
			return s.QueuedKeys == 1 && s.QueuedChanges == 3
		})
		require.Equal(t, tl.At(2).UTC(), status.Watermark, "the watermark waits for the held change")
		require.Contains(t, status.Held[0].Hint, "422")
		keys, err := b.Store().Keys(t.Context(), b.Name)
		require.NoError(t, err)
		require.Contains(t, keys[0].Error, "refused: ", "the sink's own text")

		b.Stop()
		b.UntilAllWorkflowsClose()
		b.EndAt(tl.Commit(simulator.Now, set("C", 0, 5), set("C", 1, 2)))
		b.Start()
		untilDelivered(b, 102)
		require.Equal(t, []int{1}, delivered(b, 0))

		b.Sink.SetRule(nil)
		b.Complete()
		b.RequireDeliveredOnce(tl)
	})
}

func TestKeyThatKeepsFailingWhileOthersSucceedIsHeldWhateverTheClass(t *testing.T) {
	testbed.LongIf(t, true)
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		const transient, operator, stalled = 1, 2, 3
		tl := timeline("P")
		for id := 1; id <= 12; id++ {
			tl.Commit(tl.At(float64(id)), set("P", id, 1))
		}
		tl.Split(tl.At(20), "P", "C")
		tl.Commit(tl.At(21), set("C", transient, 2), set("C", stalled, 2), set("C", 12, 2))
		b.Simulate(tl)
		b.Settings.Sink.Timeout = tideline.Duration(2 * time.Second)
		b.Settings.OnBadChange = tideline.DeadLetter // which is not for these
		b.Sink.SetRule(func(ctx context.Context, changes []tideline.Change) int {
			switch {
			case slices.ContainsFunc(changes, is(stalled, 1)):
				<-ctx.Done()
				return http.StatusGatewayTimeout
			case slices.ContainsFunc(changes, is(transient, 1)):
				return http.StatusInternalServerError
			case slices.ContainsFunc(changes, is(operator, 1)):
				return http.StatusForbidden
			default:
				return http.StatusOK
			}
		})
		b.EndAt(tl.Last())
		b.StartWorker()
		b.Start()

		untilDelivered(b, 10)
		status := untilHeld(b, 3)
		b.Sink.SetRule(nil)
		for _, key := range status.Held {
			// it may have closed
			_ = b.Client.SignalWorkflow(t.Context(), key.WorkflowID, "", protocol.SignalRetry, nil)
		}

		require.Zero(t, b.Complete().DeadLetters)
		b.RequireDelivered(tl)
	})
}

func TestOutagePausesReadingAndPilesUpNoWorkflows(t *testing.T) {
	testbed.LongIf(t, true)
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("P")
		for id := 1; id <= 60; id++ {
			tl.Commit(tl.At(float64(id)), set("P", id, 1))
		}
		b.Simulate(tl)
		b.Settings.Limits.KeysInFlight = 4
		b.Sink.Refuse(http.StatusServiceUnavailable, func(tideline.Change) bool { return true })
		b.EndAt(tl.Last())
		b.StartWorker()
		b.Start()

		untilProblem(b, "503")
		afterRounds(b)
		afterRounds(b)
		// The cap, the few keys that are held on suspicion, and some slack for a slow host.
		require.LessOrEqual(t, len(b.Workflows("WorkflowType = 'SequenceKey' AND ExecutionStatus = 'Running'")), 4+8+8)

		b.Sink.SetRule(nil)
		b.Complete()
		b.RequireDeliveredOnce(tl)
	})
}

func TestLimitsPauseReadingAndDropNothing(t *testing.T) {
	t.Parallel()
	for name, limits := range map[string]tideline.Limits{
		"limits.heldKeys":    {HeldKeys: 2},
		"limits.queuedBytes": {QueuedBytes: 1 << 20},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
				tl := timeline("P")
				large := strings.Repeat("x", 600<<10)
				tl.Commit(tl.At(1),
					items.Insert("P", row{"id": 1, "n": 1, "note": large}, row{"id": 2, "n": 1, "note": large}))
				b.Simulate(tl)
				b.Settings.Limits = limits
				b.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool { return idOf(c) <= 2 })
				b.StartWorker()
				b.Start()

				untilProblem(b, "reading is paused: "+name)
				held := untilHeld(b, 2).Held
				last := tl.Commit(simulator.Now, set("P", 3, 1))
				require.EqualValues(t, 2, afterRounds(b).Changes)
				require.Empty(t, b.Sink.Changes())

				b.Sink.SetRule(nil)
				for _, key := range held {
					// it may have closed
					_ = b.Client.SignalWorkflow(t.Context(), key.WorkflowID, "", protocol.SignalRetry, nil)
				}
				b.UntilWatermarkPasses(last)
				b.RequireDeliveredOnce(tl)
			})
		})
	}
}

func TestDeadLetterTakesOnlyTheChangeThatFailsAlone(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("P")
		for n := 1; n <= 6; n++ {
			tl.Commit(tl.At(float64(n)), set("P", 1, n), set("P", 2, n))
		}
		b.Simulate(tl)
		b.Settings.OnBadChange = tideline.DeadLetter
		b.Sink.Refuse(http.StatusUnprocessableEntity, is(1, 4))
		b.EndAt(tl.Last())

		require.EqualValues(t, 1, b.Run().DeadLetters)

		require.Equal(t, []int{1, 2, 3, 5, 6}, delivered(b, 1))
		require.Equal(t, []int{1, 2, 3, 4, 5, 6}, delivered(b, 2))
		letters, err := b.Store().DeadLetters(t.Context(), b.Name)
		require.NoError(t, err)
		require.Len(t, letters, 1)
		require.Equal(t, metadata.Refused, letters[0].Reason)
		require.Contains(t, letters[0].Error, "refused: ")
		_, item, err := b.Store().DeadLetter(t.Context(), b.Name, letters[0].ID)
		require.NoError(t, err)
		change, err := item.Change()
		require.NoError(t, err)
		require.True(t, is(1, 4)(change))
	})
}

func TestHotKeyComesBackFromItsWorkflowWhileStillHot(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	tl := timeline("P")
	b.Simulate(tl)
	b.Sink.Refuse(http.StatusUnprocessableEntity, is(1, 3))
	b.StartWorker()
	b.Start()
	stopLoad := load(tl, "P", 1)
	status := b.UntilStatus("the queue grows", func(s protocol.Status) bool {
		return s.HeldKeys == 1 && s.QueuedChanges > 100
	})

	b.Until("the key has a workflow", func() bool { return b.IsRunning(status.Held[0].WorkflowID) })

	b.Sink.SetRule(nil)
	b.Until("the key's workflow closes", func() bool { return !b.IsRunning(status.Held[0].WorkflowID) })
	runs := len(b.Workflows("WorkflowType = 'SequenceKey'"))
	untilDelivered(b, len(b.Sink.Changes())+300)
	stopLoad()

	b.UntilWatermarkPasses(tl.Last())
	require.Len(t, b.Workflows("WorkflowType = 'SequenceKey'"), runs, "the key is written directly again")
	b.RequireDeliveredOnce(tl)
}
