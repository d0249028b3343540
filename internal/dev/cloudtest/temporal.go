package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	commonpb "go.temporal.io/api/common/v1"
	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/wait"
	"github.com/tideline-cdc/tideline/internal/worker"
)

const (
	// queryTimeout is short, since a query that went to a killed worker gets no answer.
	queryTimeout = 5 * time.Second
	// concurrentDeletions keeps the removal from using up a namespace's rate limit.
	concurrentDeletions = 4
)

// A namespace is where the trial's workflows run, all on one task queue of their own.
type namespace struct {
	name, taskQueue string
	client          client.Client
}

// reachNamespace connects as the workers will, by the environment.
func reachNamespace(ctx context.Context, taskQueue string) (*namespace, error) {
	options, err := worker.ClientOptions()
	if err != nil {
		return nil, err
	}
	options.Logger = log.NewStructuredLogger(slog.New(slog.DiscardHandler))
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	c, err := client.DialContext(ctx, options)
	if err != nil {
		return nil, fmt.Errorf("cannot reach %s; check the address, and TEMPORAL_API_KEY or TEMPORAL_TLS_*: %w",
			options.HostPort, err)
	}
	n := &namespace{name: options.Namespace, taskQueue: taskQueue, client: c}
	// Workflows that cannot be listed could not be removed.
	if _, err := n.list(ctx); err != nil {
		c.Close()
		return nil, fmt.Errorf("cannot list the workflows of namespace %q at %s: %w", n.name, options.HostPort, err)
	}
	return n, nil
}

// polled returns nil once a worker has asked the task queue for work.
func (n *namespace) polled(ctx context.Context) error {
	description, err := n.client.DescribeTaskQueue(ctx, n.taskQueue, enumspb.TASK_QUEUE_TYPE_WORKFLOW)
	if err == nil && len(description.GetPollers()) == 0 {
		return errors.New("the task queue has no poller")
	}
	return err
}

func (n *namespace) status(ctx context.Context, pipeline string) (status protocol.Status, err error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	answer, err := n.client.QueryWorkflow(ctx, pipeline, "", protocol.QueryStatus)
	if err == nil {
		err = answer.Get(&status)
	}
	return status, err
}

// A run is one execution of a workflow. Without a runID it is the latest.
type run struct{ workflowID, runID string }

func (n *namespace) list(ctx context.Context) (runs []run, err error) {
	request := &workflowservice.ListWorkflowExecutionsRequest{Query: fmt.Sprintf("TaskQueue = '%s'", n.taskQueue)}
	for {
		page, err := n.client.ListWorkflow(ctx, request)
		if err != nil {
			return nil, err
		}
		for _, info := range page.GetExecutions() {
			runs = append(runs, run{info.GetExecution().GetWorkflowId(), info.GetExecution().GetRunId()})
		}
		request.NextPageToken = page.GetNextPageToken()
		if len(request.NextPageToken) == 0 {
			return runs, nil
		}
	}
}

// removeWorkflows deletes every run, which also terminates an open one. Temporal
// does that in the background, so its lists may show them a little longer.
// The pipelines go by name, since they would run for ever if a list missed them.
func (n *namespace) removeWorkflows(ctx context.Context, pipelines []string) error {
	runs, listErr := n.list(ctx)
	for _, name := range pipelines {
		runs = append(runs, run{workflowID: name})
	}
	deleted := make(map[run]bool)
	for {
		group, deleting := errgroup.WithContext(ctx)
		group.SetLimit(concurrentDeletions)
		for _, r := range runs {
			deleted[r] = true
			group.Go(func() error { return n.delete(deleting, r) })
		}
		if err := errors.Join(listErr, group.Wait()); err != nil {
			return err
		}
		if err := wait.Sleep(ctx, settleTime); err != nil {
			return err
		}
		listed, err := n.list(ctx)
		runs = slices.DeleteFunc(listed, func(r run) bool { return deleted[r] })
		if err != nil || len(runs) == 0 {
			return err
		}
	}
}

func (n *namespace) delete(ctx context.Context, r run) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := n.client.WorkflowService().DeleteWorkflowExecution(ctx, &workflowservice.DeleteWorkflowExecutionRequest{
		Namespace: n.name, WorkflowExecution: &commonpb.WorkflowExecution{WorkflowId: r.workflowID, RunId: r.runID},
	})
	if _, missing := errors.AsType[*serviceerror.NotFound](err); missing {
		return nil
	}
	return err
}
