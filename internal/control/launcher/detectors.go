package launcher

import (
	"context"
	"fmt"

	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/converter"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// Pipelines returns those that run on a task queue.
func (w Temporal) Pipelines(ctx context.Context, taskQueue string) (refs []protocol.Ref, err error) {
	request := &workflowservice.ListWorkflowExecutionsRequest{
		Query: fmt.Sprintf("WorkflowType = %q AND ExecutionStatus = 'Running'", protocol.DetectPartitions),
	}
	for {
		page, err := w.Client.ListWorkflow(ctx, request)
		if err != nil {
			return refs, err
		}
		for _, run := range page.GetExecutions() {
			memo := run.GetMemo().GetFields()[protocol.MemoMetadata]
			if memo == nil || run.GetTaskQueue() != taskQueue {
				continue
			}
			ref := protocol.Ref{Pipeline: run.GetExecution().GetWorkflowId()}
			err := converter.GetDefaultDataConverter().FromPayload(memo, &ref.Metadata)
			if err == nil {
				refs = append(refs, ref)
			}
		}
		request.NextPageToken = page.GetNextPageToken()
		if len(request.NextPageToken) == 0 {
			return refs, nil
		}
	}
}
