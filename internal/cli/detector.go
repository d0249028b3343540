package cli

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	workflowpb "go.temporal.io/api/workflow/v1"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/converter"
	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// A detector is a run of DetectPartitions, as Temporal describes it. The zero
// detector is one that Temporal does not know.
type detector struct {
	info *workflowpb.WorkflowExecutionInfo
	// retrying is the last failure of an activity that is being tried again.
	retrying string
	// stopping is true once its cancellation has been asked for.
	stopping bool
}

func (d detector) known() bool   { return d.info != nil }
func (d detector) name() string  { return d.info.GetExecution().GetWorkflowId() }
func (d detector) runID() string { return d.info.GetExecution().GetRunId() }
func (d detector) queue() string { return d.info.GetTaskQueue() }

func (d detector) open() bool {
	status := d.info.GetStatus()
	return status == enumspb.WORKFLOW_EXECUTION_STATUS_RUNNING ||
		status == enumspb.WORKFLOW_EXECUTION_STATUS_CONTINUED_AS_NEW
}

func (d detector) neverBegan() bool { return d.known() && !d.open() && d.database() == "" }

// database is the metadata database, or empty if the execution has not begun.
func (d detector) database() string {
	return memoOf[string](d, protocol.MemoMetadata)
}

func memoOf[T any](d detector, field string) (value T) {
	if memo := d.info.GetMemo().GetFields()[field]; memo != nil {
		_ = converter.GetDefaultDataConverter().FromPayload(memo, &value) // an unreadable memo is as good as none
	}
	return value
}

// describe returns the latest run of a pipeline's detector.
func (a *app) describe(ctx context.Context, name string) (detector, error) {
	if err := pipelinefile.ValidateName(name); err != nil {
		return detector{}, failf(exitBadInput, "%q: %w", name, err)
	}
	c, err := a.temporal(ctx)
	if err != nil {
		return detector{}, err
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	response, err := c.DescribeWorkflow(ctx, name, "")
	if isMissing(err) {
		return detector{}, nil
	} else if err != nil {
		return detector{}, fmt.Errorf("ask Temporal about %s: %w", name, err)
	}
	description := response.RawResponse
	d := detector{
		info:     description.GetWorkflowExecutionInfo(),
		stopping: description.GetWorkflowExtendedInfo().GetCancelRequested(),
	}
	if kind := d.info.GetType().GetName(); kind != protocol.DetectPartitions {
		return detector{}, failf(exitBadInput,
			"%s is not a pipeline: that workflow ID belongs to a workflow of type %q", name, kind)
	}
	for _, activity := range description.GetPendingActivities() {
		d.retrying = activity.GetLastFailure().GetMessage()
	}
	return d, nil
}

func isMissing(err error) bool {
	_, missing := errors.AsType[*serviceerror.NotFound](err)
	return missing
}

// eachDetector visits the last run of each execution, open ones first and then
// the latest, until visit returns false. An empty name means every pipeline.
func (a *app) eachDetector(ctx context.Context, name string, visit func(detector) bool) error {
	c, err := a.temporal(ctx)
	if err != nil {
		return err
	}
	request := &workflowservice.ListWorkflowExecutionsRequest{
		Query: fmt.Sprintf("WorkflowType = %q AND ExecutionStatus != 'ContinuedAsNew'", protocol.DetectPartitions),
	}
	if name != "" { // a valid name has nothing to escape
		request.Query += fmt.Sprintf(" AND WorkflowId = %q", name)
	}
	for {
		call, cancel := a.bounded(ctx)
		page, err := c.ListWorkflow(call, request)
		cancel()
		if err != nil {
			return fmt.Errorf("list Temporal's workflows: %w", err)
		}
		for _, info := range page.GetExecutions() {
			if !visit(detector{info: info}) {
				return nil
			}
		}
		request.NextPageToken = page.GetNextPageToken()
		if len(request.NextPageToken) == 0 {
			return nil
		}
	}
}

// inputDatabase returns the metadata database that a run's input names, if that
// is a valid pipeline.
func (a *app) inputDatabase(ctx context.Context, d detector) string {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	history := a.client.GetWorkflowHistory(ctx, d.name(), d.runID(), false, enumspb.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT)
	if !history.HasNext() {
		return ""
	}
	first, err := history.Next()
	var file json.RawMessage
	if err != nil || converter.GetDefaultDataConverter().
		FromPayloads(first.GetWorkflowExecutionStartedEventAttributes().GetInput(), &file) != nil {
		return ""
	}
	settings, _ := pipelinefile.Parse(file)
	return settings.Metadata.Database
}

var errStopped = errors.New("it was stopped")

// outcome returns the result of a closed run, or why it has none.
func (a *app) outcome(ctx context.Context, d detector) (summary protocol.Summary, err error) {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	err = a.client.GetWorkflow(ctx, d.name(), d.runID()).Get(ctx, &summary)
	if failure, ok := errors.AsType[*temporal.ApplicationError](err); ok {
		if failure.Type() == protocol.ErrorInvalidPipeline {
			return summary, failf(exitBadInput, "%s", failure.Message())
		}
		return summary, errors.New(failure.Message())
	}
	switch {
	case temporal.IsCanceledError(err):
		return summary, errStopped
	case temporal.IsTerminatedError(err):
		return summary, errors.New("its workflow was terminated")
	default:
		return summary, err
	}
}
