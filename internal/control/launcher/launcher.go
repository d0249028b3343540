// Package launcher is what the engine and the commands ask of Temporal.
package launcher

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

	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// concurrentCalls bounds the calls to Temporal of one check.
const concurrentCalls = 8

// Temporal is the [supervisor.Launcher] on Temporal.
type Temporal struct {
	Client client.Client
	// Namespace returns the client's. Only [Temporal.EndSilentAttempt] needs it.
	Namespace func() string
}

// running returns nil if no workflow with the ID is running.
func (w Temporal) running(ctx context.Context, id string) (*workflowpb.WorkflowExecutionInfo, error) {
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

// TaskQueueOf implements [supervisor.Launcher].
func (w Temporal) TaskQueueOf(ctx context.Context, term metadata.Term) (string, error) {
	info, err := w.running(ctx, term.Pipeline)
	// Servers before 1.24 do not report the first run.
	if info != nil && (info.GetFirstRunId() == term.Owner || info.GetFirstRunId() == "") {
		return info.GetTaskQueue(), nil
	}
	return "", err
}

// Owns reports whether the detector that began the term is running.
func (w Temporal) Owns(ctx context.Context, term metadata.Term) (bool, error) {
	taskQueue, err := w.TaskQueueOf(ctx, term)
	return taskQueue != "", err
}

// Wake implements [supervisor.Launcher].
func (w Temporal) Wake(ctx context.Context, id string) {
	_ = w.Client.SignalWorkflow(ctx, id, "", protocol.SignalWake, nil)
}

// keysPerSignal keeps a workflow task's commands far below 4 MB.
const keysPerSignal = 100

// Admit implements [supervisor.Launcher].
func (w Temporal) Admit(ctx context.Context, parent string, keys []protocol.Key) error {
	for page := range slices.Chunk(keys, keysPerSignal) {
		if err := w.Client.SignalWorkflow(ctx, parent, "", protocol.SignalAdmit, page); err != nil {
			return err
		}
	}
	return nil
}

// Pollers implements [supervisor.Launcher].
func (w Temporal) Pollers(ctx context.Context, taskQueue string) (pollers []supervisor.Poller, err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	description, err := w.Client.DescribeTaskQueue(ctx, taskQueue, enumspb.TASK_QUEUE_TYPE_ACTIVITY)
	for _, poller := range description.GetPollers() {
		if at := poller.GetLastAccessTime().AsTime(); time.Since(at) < supervisor.PollerSilence {
			pollers = append(pollers, supervisor.Poller{Identity: poller.GetIdentity(), At: at})
		}
	}
	return pollers, err
}

// Running implements [supervisor.Launcher].
func (w Temporal) Running(ctx context.Context, ids []string) (map[string]bool, error) {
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
