package sick_test

import (
	"context"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// hangOn keeps each request with a matching change waiting until release is
// called, and counts those requests. It needs a sink.timeout that is as long.
func (w *ward) hangOn(matches func(tideline.Change) bool) (hung *atomic.Int64, release func()) {
	hung = new(atomic.Int64)
	hanging, release := context.WithCancel(w.T.Context())
	w.Sink.SetRule(func(_ context.Context, changes []tideline.Change) int {
		if slices.ContainsFunc(changes, matches) {
			hung.Add(1)
			<-hanging.Done()
		}
		return http.StatusOK
	})
	return hung, release
}

func TestHungRequestsDelayOnlyTheirOwnKeys(t *testing.T) {
	const sick = 10
	w := inExpress(t, 1)
	w.Settings.Sink.Timeout = tideline.Duration(forever)
	hung, release := w.hangOn(idBelow(sick))
	w.open()

	for id := range sick {
		w.commit(items, id, id, 1)
		w.Until("one more request hangs", func() bool { return hung.Load() > int64(id) })
	}
	w.commit(items, 0, 0, 2)
	w.commit(items, sick, sick+4, 1)
	w.untilDelivered(5)

	release()
	w.requireAllDelivered()
}

func TestHeldKeysOnWhichTheSinkHangsDelayNoOthers(t *testing.T) {
	testbed.LongIf(t, true)
	const sick = 36
	w := inExpress(t, 1)
	w.Settings.Sink.Timeout = tideline.Duration(forever)
	w.Sink.Refuse(http.StatusUnprocessableEntity, idBelow(sick))
	w.commit(items, 0, sick, 1)
	w.open()
	w.UntilStatus("the keys are held", func(s protocol.Status) bool { return s.HeldKeys == sick })

	hung, release := w.hangOn(idBelow(sick))
	for _, id := range w.keyWorkflows() {
		_ = w.Client.SignalWorkflow(t.Context(), id, "", protocol.SignalRetry, nil) // it may have closed
	}
	w.Until("a retry hangs", func() bool { return hung.Load() > 0 })
	w.afterRounds()
	for i := 1; i <= 3; i++ {
		w.commit(items, sick+i, sick+i, 1)
		w.untilDelivered(1 + i)
	}

	release()
	w.requireAllDelivered()
}

func TestChangesOfManyPartitionsShareRequestsWhileTheSinkIsSlow(t *testing.T) {
	testbed.LongIf(t, true)
	const partitions, waves = 40, 6
	w := inExpress(t, partitions)
	w.Settings.Sink.Timeout = tideline.Duration(forever)
	_, release := w.hangOn(anyChange)
	w.open()

	for wave := range waves {
		w.commit(items, wave*partitions, (wave+1)*partitions-1, 1)
		time.Sleep(100 * time.Millisecond)
	}
	w.afterRounds()
	began := w.Sink.Requests()
	release()

	w.requireAllDelivered()
	require.Less(t, w.Sink.Requests()-began, partitions/2, "requests for what had waited")
}

func TestBatchesShrinkToWhatTheSinkTakesWithinItsTimeout(t *testing.T) {
	testbed.LongIf(t, true)
	const perChange, first, second = 5 * time.Millisecond, 1000, 3000
	w := inExpress(t, 1)
	w.Settings.Sink.Timeout = tideline.Duration(2 * time.Second)
	var timedOut atomic.Int64
	w.Sink.SetRule(func(ctx context.Context, changes []tideline.Change) int {
		if wait.Sleep(ctx, time.Duration(len(changes))*perChange) != nil {
			timedOut.Add(int64(len(changes)))
			return http.StatusGatewayTimeout
		}
		return http.StatusOK
	})
	w.commit(items, 1, first, 1)
	w.open()
	w.untilDelivered(first)

	learning := timedOut.Load()
	w.commit(items, first+1, first+second, 1)
	w.Until("all is delivered", func() bool { return len(w.Sink.Changes()) >= first+second })

	require.Less(t, timedOut.Load()-learning, int64(second/3), "changes that timed out once the limit was known")
	require.Empty(t, w.keyWorkflows())
	w.RequireDelivered(w.timeline)
}
