package workflows

import (
	"fmt"

	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

const (
	// startPage keeps one workflow task's commands far below the 4 MB at which
	// the server terminates a workflow.
	startPage = 100
	// A workflow that is closing can be neither started nor signalled. After
	// this many tries it is left to supervision.
	maxAdmissions = 10
)

// A child is a workflow to start. The SDK takes its input untyped.
type child struct {
	id, summary, workflowType string
	input                     any
}

func shardChild(ref protocol.Ref, shard int64) child {
	id := protocol.ShardWorkflowID(ref.Pipeline, shard)
	input := protocol.ShardInput{Ref: ref, Shard: shard}
	switch shard {
	case protocol.DrainerShard:
		return child{id, "Drain the queues", protocol.DrainQueues, input}
	case protocol.AuditShard:
		return child{id, "Keep the replica right", protocol.AuditReplica, input}
	default:
		return child{id, fmt.Sprintf("Read shard %d", shard), protocol.ReadShard, input}
	}
}

func keyChildren(ref protocol.Ref, keys []protocol.Key) (children []child) {
	for _, key := range keys {
		id := protocol.KeyWorkflowID(ref.Pipeline, key)
		input := protocol.KeyInput{Ref: ref, Key: key}
		children = append(children, child{id, "Write a row of " + code(key.Table), protocol.SequenceKey, input})
	}
	return children
}

// ensureRunning returns once each child has been started, or was running and has
// been woken. A run that ended before that would lose the starts. Waking matters
// too: a workflow that has just found nothing to do must look once more.
func ensureRunning(ctx workflow.Context, children []child) error {
	// The SDK cancels a child along with its context, whatever the policy.
	ctx, _ = workflow.NewDisconnectedContext(ctx)
	for len(children) > 0 {
		page := children[:min(len(children), startPage)]
		children = children[len(page):]
		for try := 0; try < maxAdmissions && len(page) > 0; try++ {
			running, err := start(ctx, page)
			if err != nil {
				return err
			}
			page = wake(ctx, running)
		}
	}
	return nil
}

// start returns the children that were running already.
func start(ctx workflow.Context, children []child) (running []child, err error) {
	futures := make([]workflow.ChildWorkflowFuture, len(children))
	for i, c := range children {
		futures[i] = workflow.ExecuteChildWorkflow(workflow.WithChildOptions(ctx, workflow.ChildWorkflowOptions{
			WorkflowID: c.id, StaticSummary: c.summary,
			ParentClosePolicy:     enumspb.PARENT_CLOSE_POLICY_ABANDON,
			WorkflowIDReusePolicy: enumspb.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE,
		}), c.workflowType, c.input)
	}
	for i, future := range futures {
		switch failed := future.GetChildWorkflowExecution().Get(ctx, nil); {
		case temporal.IsWorkflowExecutionAlreadyStartedError(failed):
			running = append(running, children[i])
		case failed != nil:
			err = fmt.Errorf("start %s: %w", children[i].id, failed)
		}
	}
	return running, err
}

// wake returns the children that turned out to have closed.
func wake(ctx workflow.Context, children []child) (closed []child) {
	futures := make([]workflow.Future, len(children))
	for i, c := range children {
		futures[i] = workflow.SignalExternalWorkflow(ctx, c.id, "", protocol.SignalWake, nil)
	}
	for i, future := range futures {
		if future.Get(ctx, nil) != nil {
			closed = append(closed, children[i])
		}
	}
	return closed
}
