package testbed

import (
	"context"
	"fmt"
	"time"

	"github.com/stretchr/testify/require"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline/internal/control/launcher"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// Start starts the pipeline with the present Settings.
func (b *Bed) Start() {
	b.T.Helper()
	_, err := b.Client.ExecuteWorkflow(b.T.Context(),
		client.StartWorkflowOptions{ID: b.Name, TaskQueue: b.Name, WorkflowExecutionErrorWhenAlreadyStarted: true},
		protocol.DetectPartitions, b.Settings)
	require.NoError(b.T, err)
}

// Result waits for the pipeline to close.
func (b *Bed) Result() (summary protocol.Summary, err error) {
	ctx, cancel := context.WithTimeout(b.T.Context(), Patience)
	defer cancel()
	err = b.Client.GetWorkflow(ctx, b.Name, "").Get(ctx, &summary)
	return summary, err
}

// Complete waits for the pipeline to complete.
func (b *Bed) Complete() protocol.Summary {
	b.T.Helper()
	summary, err := b.Result()
	require.NoError(b.T, err)
	return summary
}

// Run starts a worker and the pipeline, and waits for it to complete.
func (b *Bed) Run() protocol.Summary {
	b.T.Helper()
	b.StartWorker()
	b.Start()
	return b.Complete()
}

// Stop cancels the pipeline and waits for it to close.
func (b *Bed) Stop() {
	b.T.Helper()
	require.NoError(b.T, b.Client.CancelWorkflow(b.T.Context(), b.Name, ""))
	_, err := b.Result()
	require.True(b.T, temporal.IsCanceledError(err), "the pipeline ended with: %v", err)
}

// Signal sends a signal without a payload. It waits for the workflow, since status
// names that of a held key a moment before it has been started.
func (b *Bed) Signal(workflowID, signal string) {
	b.T.Helper()
	b.Until(workflowID+" runs", func() bool { return b.IsRunning(workflowID) })
	require.NoError(b.T, b.Client.SignalWorkflow(b.T.Context(), workflowID, "", signal, nil))
}

func (b *Bed) query(ctx context.Context) (status protocol.Status, err error) {
	value, err := b.Client.QueryWorkflow(ctx, b.Name, "", protocol.QueryStatus)
	if err == nil {
		err = value.Get(&status)
	}
	return status, err
}

// UntilStatus waits until the detector's status query meets a condition.
func (b *Bed) UntilStatus(what string, condition func(protocol.Status) bool) (status protocol.Status) {
	b.T.Helper()
	b.Until(what, func() bool {
		ctx, cancel := context.WithTimeout(b.T.Context(), 10*time.Second)
		defer cancel()
		var err error
		status, err = b.query(ctx)
		if err == nil && condition(status) {
			return true
		}
		time.Sleep(200 * time.Millisecond) // a query is a workflow task, and not cheap
		return false
	})
	return status
}

// UntilWatermarkPasses waits until the published watermark is after t.
func (b *Bed) UntilWatermarkPasses(t time.Time) {
	b.T.Helper()
	b.Until("the watermark passes "+t.String(), func() bool {
		p, err := b.Store().Pipeline(b.T.Context(), b.Name)
		return err == nil && p.Watermark.After(t)
	})
}

// Workflows returns the IDs of the runs of the test's task queue that meet a
// visibility condition, such as "ExecutionStatus = 'Running'".
func (b *Bed) Workflows(condition string) (ids []string) {
	b.T.Helper()
	request := &workflowservice.ListWorkflowExecutionsRequest{
		Query: fmt.Sprintf("TaskQueue = '%s' AND %s", b.Name, condition),
	}
	for {
		page, err := b.Client.ListWorkflow(b.T.Context(), request)
		require.NoError(b.T, err)
		for _, run := range page.GetExecutions() {
			ids = append(ids, run.GetExecution().GetWorkflowId())
		}
		request.NextPageToken = page.GetNextPageToken()
		if len(request.NextPageToken) == 0 {
			return ids
		}
	}
}

// IsRunning reports whether a workflow with the ID is running.
func (b *Bed) IsRunning(workflowID string) bool {
	b.T.Helper()
	running, err := launcher.Temporal{Client: b.Client}.Running(b.T.Context(), []string{workflowID})
	require.NoError(b.T, err)
	return running[workflowID]
}

// UntilAllWorkflowsClose waits until nothing of the pipeline is running.
func (b *Bed) UntilAllWorkflowsClose() {
	b.T.Helper()
	b.Until("all workflows have closed", func() bool { return len(b.Workflows("ExecutionStatus = 'Running'")) == 0 })
}
