package chaos_test

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"
)

func clock(t time.Time) string { return t.UTC().Format("Mon 15:04:05.000") }

// describe returns what it takes to find out why a run went wrong.
func (r *run) describe() string {
	var b strings.Builder
	r.mu.Lock()
	fmt.Fprintf(&b, "%s, limits %+v\nto repeat: "+
		"go test ./e2e/chaos -run %s -chaos.seeds=1 -chaos.first=%d\nschedule:\n%sjournal:\n  %s\n",
		r.plan, r.plan.limits, r.T.Name(), r.plan.seed, r.plan.schedule(), strings.Join(r.journal, "\n  "))
	r.mu.Unlock()
	for _, part := range []func(context.Context, io.Writer) error{r.describeStore, r.describeWorkflows} {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		if err := part(ctx, &b); err != nil {
			fmt.Fprintf(&b, "  cannot tell: %v\n", err)
		}
		cancel()
	}
	return b.String()
}

// describeStore asks as an operator would.
func (r *run) describeStore(_ context.Context, w io.Writer) error {
	for _, args := range [][]string{{"status", r.Name}, {"partitions", r.Name}, {"keys", r.Name, "--all"}} {
		output, err := r.TidelineWith(r.env, args...)
		if err != nil {
			output = []byte(err.Error())
		}
		fmt.Fprintf(w, "%s at %s:\n%s\n", args[0], clock(time.Now()), output)
	}
	return nil
}

func (r *run) describeWorkflows(ctx context.Context, w io.Writer) error {
	fmt.Fprintln(w, "open workflows:")
	ids, err := r.running(ctx, "")
	if err != nil {
		return err
	}
	for _, id := range ids {
		d, err := r.Client.DescribeWorkflow(ctx, id, "")
		if err != nil {
			return err
		}
		info := d.RawResponse.GetWorkflowExecutionInfo()
		fmt.Fprintf(w, "  %s: %s since %s, %d events\n",
			id, info.GetStatus(), clock(info.GetStartTime().AsTime()), info.GetHistoryLength())
		if task := d.RawResponse.GetPendingWorkflowTask(); task != nil {
			fmt.Fprintf(w, "    workflow task: %s, scheduled %s, attempt %d\n",
				task.GetState(), clock(task.GetScheduledTime().AsTime()), task.GetAttempt())
		}
		for _, a := range d.RawResponse.GetPendingActivities() {
			fmt.Fprintf(w, "    %s: %s, scheduled %s, attempt %d on %q, heartbeat %s %s\n",
				a.GetActivityType().GetName(), a.GetState(),
				clock(a.GetScheduledTime().AsTime()), a.GetAttempt(), a.GetLastWorkerIdentity(),
				clock(a.GetLastHeartbeatTime().AsTime()), a.GetLastFailure().GetMessage())
		}
	}
	return nil
}
