package sick_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func TestTheDefaultShowsTheWholeShapeWhileCalmAndTakesABurstInBulk(t *testing.T) {
	t.Parallel()
	const few, burst = 3, 2000
	w := &ward{Bed: testbed.New(t, ""), partitions: []string{"A", "B"}}
	w.StartWorker()
	w.StartWorker()
	w.timeline = simulator.New(simulator.Config{Start: time.Now(), Tables: []*simulator.Table{items}}, w.partitions...)
	w.stream = w.Simulate(w.timeline)
	w.Start()
	w.UntilStatus("both partitions are read", func(s protocol.Status) bool { return s.Partitions.Running == 2 })

	w.commit(items, 1, few, 1)
	w.requireAllDelivered()
	w.Until("each row has had a workflow, in the detector's tree", func() bool {
		return len(w.Workflows("WorkflowType = 'SequenceKey' AND RootWorkflowId = '"+w.Name+"'")) == few
	})
	w.Until("a round has ended for the root, and one for its children", func() bool {
		return len(w.Workflows("WorkflowType = 'DetectPartitions' AND ExecutionStatus = 'ContinuedAsNew'")) >= 2
	})
	w.UntilStatus("it says that it is calm", func(s protocol.Status) bool { return s.Way == protocol.ByWorkflows })

	w.commit(items, few+1, burst, 1)
	w.commit(items, 1, burst, 2)
	w.requireAllDelivered()
	status := w.UntilStatus(
		"it says that it goes in bulk",
		func(s protocol.Status) bool { return s.Way == protocol.InBulk },
	)
	require.Contains(t, status.WayReason, "faster than ten a second")
	require.EqualValues(t, 1, status.Epoch, "it was not started again")
	require.Less(t, len(w.keyWorkflows()), burst/10)
}
