package chaos_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"go.temporal.io/api/workflowservice/v1"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

func clock(t time.Time) string { return t.UTC().Format("15:04:05.000") }

// describe returns what it takes to find out why a run went wrong.
func (r *run) describe() string {
	var b strings.Builder
	r.mu.Lock()
	fmt.Fprintf(&b, "%s, limits %+v\nto repeat: go test ./e2e/chaos -run %s -chaos.seeds=1 -chaos.first=%d\nschedule:\n%sjournal:\n  %s\n",
		r.plan, r.plan.limits, r.T.Name(), r.plan.seed, r.plan.schedule(), strings.Join(r.journal, "\n  "))
	r.mu.Unlock()
	for _, part := range []func(context.Context, io.Writer) error{r.describeStore, r.describeWorkflows, r.describeStatus} {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		if err := part(ctx, &b); err != nil {
			fmt.Fprintf(&b, "  cannot tell: %v\n", err)
		}
		cancel()
	}
	return b.String()
}

func (r *run) describeStatus(ctx context.Context, w io.Writer) error {
	fmt.Fprintln(w, "status:")
	value, err := r.Client.QueryWorkflow(ctx, r.Name, "", protocol.QueryStatus)
	if err != nil {
		return err
	}
	var status json.RawMessage
	err = value.Get(&status)
	fmt.Fprintf(w, "  %s\n", status)
	return err
}

func (r *run) describeStore(ctx context.Context, w io.Writer) error {
	fmt.Fprintf(w, "stored at %s:\n", clock(time.Now()))
	survey, err := r.Store().Survey(ctx, r.Name)
	if err != nil {
		return err
	}
	fmt.Fprintf(w, "  pipeline: %s, epoch %d, watermark %s\n", survey.Pipeline.State, survey.Pipeline.Epoch, clock(survey.Pipeline.Watermark))
	for _, p := range survey.Partitions {
		fmt.Fprintf(w, "  partition %s: %s, from %s, at %s, lease %d, checkpoint %s %s %s\n",
			p.ID, p.State, clock(p.StartTimestamp), clock(p.Watermark), p.Lease, clock(p.CheckpointAt.Time), p.Hint, p.Error)
	}
	for _, k := range survey.Keys {
		fmt.Fprintf(w, "  key %s: %d queued since %s, visited %s, held %t, %d failures %s\n",
			k.Hash, k.Depth(), clock(k.Oldest), clock(k.VisitedAt), k.Held, k.Failures, k.Hint)
	}
	return nil
}

func (r *run) describeWorkflows(ctx context.Context, w io.Writer) error {
	fmt.Fprintln(w, "open workflows:")
	open, err := r.Client.ListWorkflow(ctx, &workflowservice.ListWorkflowExecutionsRequest{
		Query: fmt.Sprintf("TaskQueue = '%s' AND ExecutionStatus = 'Running'", r.Name),
	})
	if err != nil {
		return err
	}
	for _, listed := range open.GetExecutions() {
		id := listed.GetExecution().GetWorkflowId()
		d, err := r.Client.DescribeWorkflow(ctx, id, "")
		if err != nil {
			return err
		}
		info := d.RawResponse.GetWorkflowExecutionInfo()
		fmt.Fprintf(w, "  %s: %s since %s, %d events\n", id, info.GetStatus(), clock(info.GetStartTime().AsTime()), info.GetHistoryLength())
		if task := d.RawResponse.GetPendingWorkflowTask(); task != nil {
			fmt.Fprintf(w, "    workflow task: %s, scheduled %s, attempt %d\n", task.GetState(), clock(task.GetScheduledTime().AsTime()), task.GetAttempt())
		}
		for _, a := range d.RawResponse.GetPendingActivities() {
			fmt.Fprintf(w, "    %s: %s, scheduled %s, attempt %d on %q, heartbeat %s %s\n", a.GetActivityType().GetName(), a.GetState(),
				clock(a.GetScheduledTime().AsTime()), a.GetAttempt(), a.GetLastWorkerIdentity(), clock(a.GetLastHeartbeatTime().AsTime()), a.GetLastFailure().GetMessage())
		}
	}
	return nil
}
