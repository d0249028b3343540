package launcher

import (
	"context"
	"time"

	enumspb "go.temporal.io/api/enums/v1"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// EndSilentAttempt implements [supervisor.Launcher].
//
// Temporal's heartbeats would do the same, but each is a billed action. A shard
// writes its row anyway, so that is its quick sign of life, and its heartbeat only
// the slow one for when no other worker is watching.
func (w Temporal) EndSilentAttempt(ctx context.Context, self string, p *metadata.Pipeline, shard int64) (bool, error) {
	id := protocol.ShardWorkflowID(p.Pipeline, shard)
	description, err := w.Client.DescribeWorkflow(ctx, id, "")
	if err != nil {
		return false, err
	}
	for _, activity := range description.RawResponse.GetPendingActivities() {
		if activity.GetState() == enumspb.PENDING_ACTIVITY_STATE_STARTED && activity.GetLastWorkerIdentity() != self &&
			time.Since(activity.GetLastStartedTime().AsTime()) > time.Duration(p.Settings.FailoverTimeout) {
			run := description.RawResponse.GetWorkflowExecutionInfo().GetExecution().GetRunId()
			err := w.Client.CompleteActivityByID(ctx, w.Namespace(), id, run, activity.GetActivityId(),
				protocol.PartitionResult{Outcome: protocol.Again, Detail: "its worker fell silent"}, nil)
			return err == nil, err
		}
	}
	return false, nil
}
