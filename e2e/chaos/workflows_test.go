package chaos_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// An ending closes a workflow from outside.
type ending func(ctx context.Context, c client.Client, id string) error

func cancelWorkflow(ctx context.Context, c client.Client, id string) error {
	return c.CancelWorkflow(ctx, id, "")
}

func terminateWorkflow(ctx context.Context, c client.Client, id string) error {
	return c.TerminateWorkflow(ctx, id, "", "chaos")
}

// insist repeats a call through a restart of Temporal.
func (r *run) insist(call func(context.Context) error) (err error) {
	within(testbed.Patience, func() bool {
		err = call(r.T.Context())
		return err == nil || isGone(err)
	})
	return err
}

func isGone(err error) bool {
	_, gone := errors.AsType[*serviceerror.NotFound](err)
	return gone
}

func (r *run) isOpen(id string) (bool, error) {
	description, err := r.Client.DescribeWorkflow(r.T.Context(), id, "")
	if err != nil {
		return false, err
	}
	return description.RawResponse.GetWorkflowExecutionInfo().
		GetStatus() == enumspb.WORKFLOW_EXECUTION_STATUS_RUNNING, nil
}

func (r *run) startPipeline() error {
	r.note("start the pipeline with sequencing %s", r.Settings.Sequencing)
	return r.insist(func(ctx context.Context) error {
		_, err := r.Client.ExecuteWorkflow(ctx, client.StartWorkflowOptions{ID: r.Name, TaskQueue: r.Name},
			protocol.DetectPartitions, r.Settings)
		return err
	})
}

// endDetector starts the pipeline again, half of the time in the other setting
// that sequences keys. A deep lineage would take too long under workflow.
func endDetector(end ending) strike {
	return func(r *run, e event) (bool, error) {
		if open, err := r.isOpen(r.Name); err == nil && !open {
			return false, nil // how it closed is judged after the storm
		}
		err := r.insist(func(ctx context.Context) error { return end(ctx, r.Client, r.Name) })
		if err != nil && !isGone(err) {
			return false, err
		}
		if !within(testbed.Patience, func() bool { open, err := r.isOpen(r.Name); return err == nil && !open }) {
			return true, errors.New("the detector did not close")
		}
		time.Sleep(e.lasts / 2)
		if e.pick%2 == 0 && r.plan.sequencesKeys() && !r.plan.isDeep() {
			r.Settings.Sequencing = sequencings[1-slices.Index(sequencings, r.plan.sequencing)]
			r.struck.add("switch the sequencing", 1)
		}
		return true, r.startPipeline()
	}
}

func pauseAndResume(r *run, e event) (bool, error) {
	const noticed = 4 * time.Second
	signal := func(name string) error {
		err := r.insist(func(ctx context.Context) error { return r.Client.SignalWorkflow(ctx, r.Name, "", name, nil) })
		if isGone(err) {
			return nil
		}
		return err
	}
	if err := signal(protocol.SignalPause); err != nil {
		return false, err
	}
	paused := within(noticed, func() bool { return r.watch.latest().Pipeline.State == metadata.Paused })
	time.Sleep(e.lasts / 2)
	return paused, signal(protocol.SignalResume)
}

// running lists the pipeline's open workflows that meet a further condition.
func (r *run) running(ctx context.Context, condition string) (ids []string, err error) {
	open, err := r.Client.ListWorkflow(ctx, &workflowservice.ListWorkflowExecutionsRequest{
		Query: fmt.Sprintf("TaskQueue = '%s' AND ExecutionStatus = 'Running' %s", r.Name, condition),
	})
	for _, listed := range open.GetExecutions() {
		ids = append(ids, listed.GetExecution().GetWorkflowId())
	}
	return ids, err
}

// endChild ends a workflow of one of the types, as soon as there is one.
func (r *run) endChild(e event, end ending, types ...string) bool {
	return within(lieInWait, func() bool {
		// Temporal may be down
		ids, _ := r.running(r.T.Context(), "AND WorkflowType IN ('"+strings.Join(types, "', '")+"')")
		for i := range ids {
			id := ids[(e.pick+i)%len(ids)]
			if open, _ := r.isOpen(id); open && end(r.T.Context(), r.Client, id) == nil {
				r.note("ended %s", id)
				return true
			}
		}
		return false
	})
}

func endReader(end ending) strike {
	return func(r *run, e event) (bool, error) { return r.endChild(e, end, "ReadShard"), nil }
}

// endQueue has a hot key refused meanwhile: a healthy key's workflow is over in a
// moment, and in express it has none.
func endQueue(end ending) strike {
	return func(r *run, e event) (bool, error) {
		_, lift, err := r.sink.begin(r.aim(mood{scope: oneKey, class: tideline.BadChange}, e))
		if err != nil {
			return false, err
		}
		return r.endChild(e, end, "SequenceKey", "DrainQueues"), lift()
	}
}

// isComplete fails if the pipeline has closed in any other way.
func (r *run) isComplete() (bool, error) {
	description, err := r.Client.DescribeWorkflow(r.T.Context(), r.Name, "")
	if err != nil {
		r.note("cannot describe the detector: %v", err)
		return false, nil
	}
	switch status := description.RawResponse.GetWorkflowExecutionInfo().GetStatus(); status {
	case enumspb.WORKFLOW_EXECUTION_STATUS_COMPLETED:
		return true, nil
	case enumspb.WORKFLOW_EXECUTION_STATUS_UNSPECIFIED, enumspb.WORKFLOW_EXECUTION_STATUS_RUNNING,
		enumspb.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW:
		return false, nil
	default:
		_, err := r.Result()
		return false, fmt.Errorf("the pipeline closed as %s: %w", status, err)
	}
}
