// Package supervisor finds the work that has no workflow, and winds a pipeline's
// workflows down. The detector's activities and the CLI share it.
package supervisor

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	workflowpb "go.temporal.io/api/workflow/v1"
	"go.temporal.io/sdk/client"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// concurrentCalls bounds the calls to Temporal of one check.
const concurrentCalls = 8

// Workflows is the [Launcher] on Temporal.
type Workflows struct {
	Client client.Client
	// Namespace returns the client's. Only [Workflows.EndSilentAttempt] needs it.
	Namespace func() string
}

// running returns nil if no workflow with the ID is running.
func (w Workflows) running(ctx context.Context, id string) (*workflowpb.WorkflowExecutionInfo, error) {
	description, err := w.Client.DescribeWorkflow(ctx, id, "")
	if _, missing := errors.AsType[*serviceerror.NotFound](err); missing {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	switch info := description.RawResponse.GetWorkflowExecutionInfo(); info.GetStatus() {
	// A run can continue as new between being looked up and being described.
	case enumspb.WORKFLOW_EXECUTION_STATUS_RUNNING, enumspb.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW:
		return info, nil
	default:
		return nil, nil
	}
}

// TaskQueueOf implements [Launcher].
func (w Workflows) TaskQueueOf(ctx context.Context, term metadata.Term) (string, error) {
	info, err := w.running(ctx, term.Pipeline)
	// Servers before 1.24 do not report the first run.
	if info != nil && (info.GetFirstRunId() == term.Owner || info.GetFirstRunId() == "") {
		return info.GetTaskQueue(), nil
	}
	return "", err
}

// Owns implements [Launcher].
func (w Workflows) Owns(ctx context.Context, term metadata.Term) (bool, error) {
	taskQueue, err := w.TaskQueueOf(ctx, term)
	return taskQueue != "", err
}

// Wake implements [Launcher].
func (w Workflows) Wake(ctx context.Context, id string) {
	_ = w.Client.SignalWorkflow(ctx, id, "", protocol.SignalWake, nil)
}

// Drain implements [Launcher].
func (w Workflows) Drain(ctx context.Context, p *metadata.Pipeline, taskQueue string, keys []protocol.Key) error {
	id := protocol.ShardWorkflowID(p.Pipeline, protocol.DrainerShard)
	options := client.StartWorkflowOptions{TaskQueue: taskQueue, StaticSummary: "Drain the queues"}
	input := protocol.ShardInput{Ref: RefOf(p), Shard: protocol.DrainerShard}
	if len(keys) == 0 {
		_, err := w.Client.SignalWithStartWorkflow(ctx, id, protocol.SignalWake, nil, options, protocol.DrainQueues, input)
		return err
	}
	for page := range slices.Chunk(keys, KeysPerSignal) {
		if _, err := w.Client.SignalWithStartWorkflow(ctx, id, protocol.SignalAdmit, page, options, protocol.DrainQueues, input); err != nil {
			return err
		}
	}
	return nil
}

// KeysPerSignal keeps a workflow task's commands far below 4 MB.
const KeysPerSignal = 100

// RefOf returns what leads a child workflow to the pipeline.
func RefOf(p *metadata.Pipeline) protocol.Ref {
	return protocol.Ref{Pipeline: p.Pipeline, Metadata: p.Settings.Metadata.Database, Failover: p.Settings.FailoverTimeout}
}

// A Poller is a worker, and when it last asked a task queue for an activity.
type Poller struct {
	Identity string
	At       time.Time
}

// Pollers implements [Launcher].
func (w Workflows) Pollers(ctx context.Context, taskQueue string) (pollers []Poller, err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	description, err := w.Client.DescribeTaskQueue(ctx, taskQueue, enumspb.TASK_QUEUE_TYPE_ACTIVITY)
	for _, poller := range description.GetPollers() {
		if at := poller.GetLastAccessTime().AsTime(); time.Since(at) < PollerSilence {
			pollers = append(pollers, Poller{poller.GetIdentity(), at})
		}
	}
	return pollers, err
}

// PollerSilence is longer than a worker's long poll of 70 s. Temporal lists a dead
// worker for five minutes.
const PollerSilence = 80 * time.Second

// Running implements [Launcher].
func (w Workflows) Running(ctx context.Context, ids []string) (map[string]bool, error) {
	var mu sync.Mutex
	found := make(map[string]bool)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(concurrentCalls)
	for _, id := range ids {
		group.Go(func() error {
			info, err := w.running(ctx, id)
			if info != nil {
				mu.Lock()
				defer mu.Unlock()
				found[id] = true
			}
			return err
		})
	}
	return found, group.Wait()
}

// KeyWorkflowID names the workflow of a key that has a queue.
func KeyWorkflowID(pipeline string, key metadata.KeyStatus) string {
	return protocol.KeyWorkflowID(pipeline, protocol.Key{Table: key.Table, Hash: key.Hash})
}
