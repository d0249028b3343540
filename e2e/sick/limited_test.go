package sick_test

import (
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func TestRateLimitHoldsNoKey(t *testing.T) {
	w := inExpress(t, 8)
	w.askToWait(time.Second)
	limit := rate.NewLimiter(2, 1)
	w.Sink.SetRule(func(context.Context, []tideline.Change) int {
		if limit.Allow() {
			return http.StatusOK
		}
		return http.StatusTooManyRequests
	})
	w.open()

	for id := range 200 {
		w.commit(items, id, id, 1)
		time.Sleep(20 * time.Millisecond)
	}
	w.Until("all is delivered, or a key is held", func() bool {
		return len(w.Sink.Changes()) == 200 || len(w.keyWorkflows()) > 0
	})

	require.Empty(t, w.keyWorkflows())
	w.requireAllDelivered()
	require.Less(t, w.Sink.Requests(), 100, "requests for 200 changes, refused ones too")
}

func TestRetryAfterOfARateLimitPausesEveryPartitionAndIsShown(t *testing.T) {
	testbed.LongIf(t, true)
	w := inExpress(t, 4)
	w.askToWait(forever)
	w.Sink.Refuse(http.StatusTooManyRequests, anyChange)
	w.open()
	w.commit(items, 0, 0, 1)
	w.untilProblem("429")

	w.commit(items, 1, 8, 1)
	status := w.afterRounds()

	require.Equal(t, 1, w.Sink.Requests())
	require.Zero(t, status.HeldKeys)
	w.untilProblem("Retry-After")
	w.restartMended()
}

func TestLongRetryAfterOfOneRequestDelaysOnlyItsChanges(t *testing.T) {
	testbed.LongIf(t, true)
	w := inExpress(t, 1)
	w.askToWait(forever)
	var refusals atomic.Int64
	w.Sink.SetRule(func(_ context.Context, changes []tideline.Change) int {
		if slices.ContainsFunc(changes, idBelow(1)) {
			refusals.Add(1)
			return http.StatusServiceUnavailable
		}
		return http.StatusOK
	})
	w.open()
	w.commit(items, 0, 0, 1)
	w.Until("the request is refused", func() bool { return refusals.Load() > 0 })

	for id := 1; id <= 3; id++ {
		w.commit(items, id, id, 1)
		w.untilDelivered(id)
	}

	w.untilReport("status shows that a change waits", func(r report) bool { return !r.Healthy })
	require.EqualValues(t, 1, refusals.Load(), "the change was sent again before its time")
	w.retryMended()
}

func TestKeyThatAlwaysDrawsRetryAfterDoesNotDelayThoseSentWithIt(t *testing.T) {
	testbed.LongIf(t, true)
	w := inExpress(t, 1)
	w.askToWait(forever)
	w.Sink.Refuse(http.StatusServiceUnavailable, idBelow(1))
	w.open()
	w.commit(items, 0, 40, 1)
	w.Until("the request is refused", func() bool { return w.Sink.Requests() > 0 })

	// Only the success of other requests tells a sick key from a sink that is down.
	others := 40
	w.Until("the key's companions are delivered", func() bool {
		others++
		w.commit(items, others, others, 1)
		return w.delivered(idBelow(41)) == 40
	})
	w.commit(items, 0, 40, 2)
	w.untilDelivered(others + 40)

	w.retryMended()
}

func TestOrderToRetryOverridesRetryAfterRightAfterARestart(t *testing.T) {
	testbed.LongIf(t, true)
	w := inExpress(t, 1)
	w.askToWait(forever)
	w.Sink.Refuse(http.StatusServiceUnavailable, idBelow(1))
	w.open()
	w.commit(items, 0, 0, 1)
	w.Until("the request is refused", func() bool { return w.Sink.Requests() > 0 })
	w.commit(items, 1, 1, 1)
	w.UntilStatus("the key is held", func(s protocol.Status) bool { return s.HeldKeys == 1 })

	w.Stop()
	w.UntilAllWorkflowsClose()
	w.Start()

	w.retryMended()
}

func TestSinkThatIsDownStopsTheReadingAndFillsNoQueue(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	const rows, rowBytes = 2000, 128 << 10
	timeline, err := simulator.Generate(simulator.Workload{
		Config: simulator.Config{DiscardTruth: true}, Partitions: 4, Backlog: rows, ValueBytes: rowBytes,
	})
	require.NoError(t, err)
	w := &ward{Bed: b, timeline: timeline, stream: b.Simulate(timeline)}
	w.Sink.Refuse(http.StatusServiceUnavailable, anyChange)
	w.open()
	w.untilProblem("503")

	status := w.afterRounds()

	read := 0
	for _, query := range w.stream.Queries(simulator.AnyPartition) {
		read += query.Records
	}
	require.Less(t, read, rows/2, "rows of 128 KiB that were read")
	require.Zero(t, status.HeldKeys)
	require.Zero(t, status.QueuedChanges)
	require.False(t, status.Watermark.After(timeline.At(1)), "the watermark passed a change that nobody has")
}
