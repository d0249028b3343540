package bounds_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	enumspb "go.temporal.io/api/enums/v1"

	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// The budget is per interval, so short intervals stand in for a long idle time.
func TestIdlePartitionsStayWithinTheirBudget(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *testbed.Bed) {
		const partitions = 10
		tl := simulator.New(simulator.Config{Tables: []*simulator.Table{items}}, tokens(partitions)...)
		stream := b.Simulate(tl)
		b.StartWorker()
		b.Start()
		b.UntilStatus("all are being read", func(s protocol.Status) bool { return s.Partitions.Running == partitions })
		b.UntilWatermarkPasses(time.Now())
		before := activities(b)
		began := time.Now()
		commits := b.Simulator.Calls(b.Metadata)["Commit"]
		queries := len(stream.Queries(simulator.AnyPartition))

		b.UntilWatermarkPasses(began.Add(6 * time.Second))

		intervals := int(time.Since(began)/time.Second) + 1
		require.Len(t, stream.Queries(simulator.AnyPartition), queries, "no query is opened again")
		require.LessOrEqual(t, b.Simulator.Calls(b.Metadata)["Commit"]-commits, 5*intervals,
			"far fewer commits than one for each partition")
		require.LessOrEqual(t, activities(b)-before, 3, "quiet passes run within the workflow's own task")
		require.LessOrEqual(t, len(b.Workflows("WorkflowType = 'ReadShard' AND ExecutionStatus = 'Running'")),
			protocol.DefaultShards)
	})
}

// activities counts those that the detector's present run has scheduled.
func activities(b *testbed.Bed) (n int) {
	for events := b.Client.GetWorkflowHistory(b.T.Context(), b.Name,
		"", false, enumspb.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT); events.HasNext(); {
		event, err := events.Next()
		require.NoError(b.T, err)
		if event.GetEventType() == enumspb.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED {
			n++
		}
	}
	return n
}
