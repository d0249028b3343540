package sick_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

const burstRows = 400

// inBurst returns once a pipeline under workflow has begun on a bulk update.
// With one key in flight, the update lasts without keeping the host busy.
func inBurst(t *testing.T) *ward {
	t.Parallel()
	w := newWard(testbed.New(t, tideline.SequencingWorkflow), 1)
	w.Settings.Limits.KeysInFlight = 1
	w.commit(items, 1, burstRows, 1)
	w.commit(items, 1, burstRows, 2)
	w.open()
	w.untilDelivered(1)
	return w
}

func TestTablesTakeTurnsInABurstAndStatusNamesTheWayOut(t *testing.T) {
	w := inBurst(t)

	w.commit(orders, 1, 1, 1)
	w.Until("the other table's row arrives", func() bool { return w.delivered(isOf(orders)) == 1 })

	require.Less(t, slices.IndexFunc(w.Sink.Changes(), isOf(orders)), burstRows, "changes of the burst that went first")
	w.untilProblem("sequencing: auto")
}

func TestBurstDrainsInBulkAndInOrderAfterTheSwitchToExpress(t *testing.T) {
	testbed.LongIf(t, true)
	w := inBurst(t)
	w.Stop()
	w.UntilAllWorkflowsClose()
	require.Less(t, len(w.Sink.Changes()), burstRows, "most of the burst is left")
	workflows, requests := len(w.keyWorkflows()), w.Sink.Requests()

	w.commit(items, 1, burstRows, 3)
	w.Settings.Sequencing = tideline.SequencingExpress
	w.EndAt(w.timeline.Last())
	w.Start()
	const few = burstRows / 10
	w.Until("all is delivered, or too many workflows have started", func() bool {
		return len(w.Sink.Changes()) >= 3*burstRows || len(w.keyWorkflows())-workflows >= few
	})

	require.Less(t, len(w.keyWorkflows())-workflows, few, "workflows for rows since the switch")
	w.Complete()
	w.RequireDelivered(w.timeline)
	require.Less(t, w.Sink.Requests()-requests, burstRows/4, "requests since the switch")
}

// Temporal Cloud starts one workflow a second for an ID, with a burst, and keeps
// the starter waiting. That would delay all the rows of the partition.
func TestRowThatChangesOftenStartsOneWorkflowASecond(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	const changes, burst = 20, 3
	w := newWard(testbed.New(t, tideline.SequencingWorkflow), 1)
	w.open()

	began := time.Now()
	for n := 1; n <= changes; n++ {
		w.commit(items, 0, 0, n)
		time.Sleep(250 * time.Millisecond)
	}
	w.commit(items, 1, 1, 1)
	w.requireAllDelivered()

	starts := len(w.keyWorkflows()) - 1 // one is the other row's
	require.LessOrEqual(t, starts, int(time.Since(began).Seconds())+burst)
}
