package launcher

import (
	"context"
	"fmt"
	"slices"

	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/converter"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// MetadataDatabases returns those of the pipelines that run on a task queue.
func (w Temporal) MetadataDatabases(ctx context.Context, taskQueue string) (databases []string, err error) {
	request := &workflowservice.ListWorkflowExecutionsRequest{
		Query: fmt.Sprintf("WorkflowType = %q AND ExecutionStatus = 'Running'", protocol.DetectPartitions),
	}
	for {
		page, err := w.Client.ListWorkflow(ctx, request)
		if err != nil {
			return databases, err
		}
		for _, run := range page.GetExecutions() {
			memo := run.GetMemo().GetFields()[protocol.MemoMetadata]
			if memo == nil || run.GetTaskQueue() != taskQueue {
				continue
			}
			var database string
			err := converter.GetDefaultDataConverter().FromPayload(memo, &database)
			if err == nil && !slices.Contains(databases, database) {
				databases = append(databases, database)
			}
		}
		request.NextPageToken = page.GetNextPageToken()
		if len(request.NextPageToken) == 0 {
			return databases, nil
		}
	}
}
