package launcher

import (
	"context"

	commonpb "go.temporal.io/api/common/v1"
	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/workflowservice/v1"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// LastOrder returns the state that the last pause or resume of a detector's run
// asks for, or "" if there is none. Only the history has the order of signals of
// two names. With unheard, it looks only at those that no worker has taken in.
func (w Temporal) LastOrder(
	ctx context.Context, namespace string, run *commonpb.WorkflowExecution, unheard bool,
) (protocol.State, error) {
	request := &workflowservice.GetWorkflowExecutionHistoryReverseRequest{
		Namespace:       namespace,
		Execution:       run,
		MaximumPageSize: 20,
	}
	for {
		page, err := w.Client.WorkflowService().GetWorkflowExecutionHistoryReverse(ctx, request)
		if err != nil {
			return "", err
		}
		for _, event := range page.GetHistory().GetEvents() {
			switch signal := event.GetWorkflowExecutionSignaledEventAttributes().GetSignalName(); {
			case signal == protocol.SignalPause:
				return protocol.Paused, nil
			case signal == protocol.SignalResume:
				return protocol.Running, nil
			case unheard && event.GetEventType() == enumspb.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
				return "", nil
			}
		}
		request.NextPageToken = page.GetNextPageToken()
		if len(request.NextPageToken) == 0 {
			return "", nil
		}
	}
}
