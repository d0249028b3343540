package temporal

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/workflow/v1"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/tideline-cdc/tideline/internal/sink"
)

// described stands in for histories that would take a real server minutes to make.
type described struct {
	client.Client
	run *workflowservice.DescribeWorkflowExecutionResponse
}

func (d described) DescribeWorkflow(context.Context, string, string) (*client.WorkflowExecutionDescription, error) {
	return &client.WorkflowExecutionDescription{RawResponse: d.run}, nil
}

func TestARowIsHeldByEitherLimitOfItsHistory(t *testing.T) {
	type info = workflow.WorkflowExecutionInfo
	waiting := &workflow.PendingWorkflowTaskInfo{State: enums.PENDING_WORKFLOW_TASK_STATE_SCHEDULED, Attempt: 1}
	working := &workflow.PendingWorkflowTaskInfo{State: enums.PENDING_WORKFLOW_TASK_STATE_STARTED, Attempt: 1}
	failing := &workflow.PendingWorkflowTaskInfo{State: enums.PENDING_WORKFLOW_TASK_STATE_STARTED, Attempt: 5}
	for name, c := range map[string]struct {
		info *info
		task *workflow.PendingWorkflowTaskInfo
		hint string
	}{
		"short, with no worker":   {&info{HistoryLength: 4000}, waiting, ""},
		"long, with no worker":    {&info{HistoryLength: 5000}, waiting, "not handling"},
		"long, and failing":       {&info{HistorySizeBytes: 5 << 20}, failing, "not handling"},
		"long, and keeping up":    {&info{HistoryLength: 40_000, HistorySizeBytes: 39 << 20}, working, ""},
		"nearly too many events":  {&info{HistoryLength: 41_000}, nil, "continue as new"},
		"nearly too many bytes":   {&info{HistorySizeBytes: 40 << 20}, working, "continue as new"},
		"complete, whatever size": {&info{HistoryLength: 50_000, CloseTime: timestamppb.Now()}, nil, ""},
	} {
		synctest.Test(t, func(t *testing.T) {
			run := &workflowservice.DescribeWorkflowExecutionResponse{
				WorkflowExecutionInfo: c.info,
				PendingWorkflowTask:   c.task,
			}
			s := &Sink{client: described{run: run}, pace: newPace(0)}
			err := s.requireRoom(t.Context(), "row")
			if c.hint == "" {
				require.NoError(t, err, name)
				return
			}
			require.True(t, sink.IsBadChange(err), name)
			require.ErrorContains(t, err, c.hint, name)
		})
	}
}

func TestAHistoryIsLookedAtSeldomButLongBeforeItCanOverflow(t *testing.T) {
	const signals = 50_000
	for _, size := range []int{200, 5000, 50_000, 1 << 20} {
		looks, unseen := 0, 0
		for i := range signals {
			unseen++
			if isSampled(fmt.Sprint(i), size) {
				looks, unseen = looks+1, 0
			}
			require.Less(t, unseen*size, 2<<20)
			require.Less(t, unseen, 500)
		}
		if size <= 5000 {
			require.Less(t, looks, signals/14)
		}
	}
}
