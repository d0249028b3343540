package conformance

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.temporal.io/api/common/v1"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/temporal"
)

var temporalServer = &server{start: func(ctx context.Context) (*devstack.Server, error) {
	started, err := devstack.StartTemporal(ctx, devstack.TemporalOptions{})
	if err != nil {
		return nil, err
	}
	return started.Server, nil
}}

func init() { servers = append(servers, temporalServer) }

// The shared promises run on signals, since only those have an order.
func TestTemporal(t *testing.T) {
	for _, p := range slices.Concat(promises, temporalPromises) {
		// Temporal takes one change a call, so there is nothing to split.
		if slices.Contains(p.backends, "temporal") && !strings.HasSuffix(p.name, "is split to fit") {
			t.Run(p.name, func(t *testing.T) { p.run(newFixture(t, backend{"temporal", prepareTemporal})) })
		}
	}
}

// A call is a request of the sink, which a case may refuse in the server's place.
type call func(request any) error

func (f *fixture) dialTemporal(addr string, intercept call) client.Client {
	options := client.Options{HostPort: addr, Logger: log.NewStructuredLogger(slog.New(slog.DiscardHandler))}
	dial := &options.ConnectionOptions.DialOptions
	*dial = []grpc.DialOption{temporal.DialOption()}
	if intercept != nil {
		*dial = append(*dial, grpc.WithChainUnaryInterceptor(
			func(
				ctx context.Context,
				method string,
				request, reply any,
				conn *grpc.ClientConn,
				invoke grpc.UnaryInvoker,
				opts ...grpc.CallOption,
			) error {
				if err := intercept(request); err != nil {
					return serviceerror.ToStatus(err).Err()
				}
				return invoke(ctx, method, request, reply, conn, opts...)
			}))
	}
	c, err := client.DialContext(f.ctx, options)
	require.NoError(f, err)
	f.Cleanup(c.Close)
	return c
}

func prepareTemporal(f *fixture) {
	direct := f.dialTemporal(temporalServer.await(f.T).Addr, nil)
	f.env.Pipeline = f.id
	f.temporal = temporal.Connection{
		Client:    f.dialTemporal(temporalServer.link.addr(), nil),
		Namespace: client.DefaultNamespace,
		TaskQueue: "capture",
	}
	f.config = tideline.SinkConfig{
		Type:      "temporal",
		Workflow:  "Row",
		TaskQueue: f.id,
		Signal:    "changed",
		Payload:   "change",
	}
	f.cut = temporalServer.link.cut
	w := worker.New(direct, f.id, worker.Options{LocalActivityWorkerOnly: true, DeadlockDetectionTimeout: patience})
	w.RegisterWorkflowWithOptions(func(ctx workflow.Context) error {
		return workflow.Await(ctx, func() bool { return false })
	}, workflow.RegisterOptions{Name: "Row"})
	w.RegisterWorkflowWithOptions(func(_ workflow.Context, input json.RawMessage) (json.RawMessage, error) {
		return input, nil
	}, workflow.RegisterOptions{Name: "Echo"})
	require.NoError(f, w.Start())
	f.Cleanup(w.Stop)
	f.eventually(func() bool {
		queue, err := direct.DescribeTaskQueue(f.ctx, f.id, enums.TASK_QUEUE_TYPE_WORKFLOW)
		return err == nil && len(queue.GetPollers()) > 0
	})
	f.received = func(n int) (changes []tideline.Change) {
		f.eventually(func() bool {
			changes = nil
			for _, id := range f.workflows(direct) {
				for events := direct.GetWorkflowHistory(f.ctx, id,
					"", false, enums.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT); events.HasNext(); {
					event, err := events.Next()
					require.NoError(f, err)
					for _, payload := range event.GetWorkflowExecutionSignaledEventAttributes().GetInput().
						GetPayloads() {
						changes = append(changes, f.parse(payload.GetData()))
					}
				}
			}
			return len(changes) >= n
		})
		return changes
	}
}

func (f *fixture) eventually(condition func() bool) {
	for !condition() {
		require.NoError(f, f.ctx.Err())
		time.Sleep(50 * time.Millisecond)
	}
}

func (f *fixture) workflows(c client.Client) (ids []string) {
	request := &workflowservice.ListWorkflowExecutionsRequest{
		Query: fmt.Sprintf("TaskQueue = '%s'", f.config.TaskQueue),
	}
	for more := true; more; more = len(request.NextPageToken) > 0 {
		page, err := c.ListWorkflow(f.ctx, request)
		require.NoError(f, err)
		for _, run := range page.GetExecutions() {
			ids = append(ids, run.GetExecution().GetWorkflowId())
		}
		request.NextPageToken = page.GetNextPageToken()
	}
	return ids
}

var onTemporal = []string{"temporal"}

var temporalPromises = []promise{
	{"a change starts one workflow, however often it comes", onTemporal, startsOnce},
	{"the retry of a failed write repeats no signal", onTemporal, func(f *fixture) {
		var calls atomic.Int64
		f.temporal.Client = f.dialTemporal(temporalServer.link.addr(), func(request any) error {
			if _, ok := request.(*workflowservice.SignalWithStartWorkflowExecutionRequest); ok && calls.Add(1) == 7 {
				return serviceerror.NewPermissionDenied("no", "")
			}
			return nil
		})
		var changes []tideline.Change
		for i := range 12 {
			changes = append(changes, update(i%3, i, user("Ann", fmt.Sprint(i))))
		}
		f.fails(f.try(changes...), tideline.NeedsOperator, "may not start workflows")
		f.write(changes...)
		f.delivered(users, changes...)
	}},
	{"a signal that was given up on does not land behind a newer one", onTemporal, func(f *fixture) {
		var late *workflowservice.SignalWithStartWorkflowExecutionRequest
		direct := f.temporal.Client
		f.temporal.Client = f.dialTemporal(temporalServer.link.addr(), func(request any) error {
			if signal, ok := request.(*workflowservice.SignalWithStartWorkflowExecutionRequest); ok && late == nil {
				late = signal
				return serviceerror.NewDeadlineExceeded("no answer")
			}
			return nil
		})
		older, newer := update(1, 1, user("Ann", "Oslo")), update(1, 2, user("Ann", "Bern"))
		f.fails(f.try(older), tideline.Transient)
		require.NoError(f, f.open().Write(f.ctx, []tideline.Change{older, newer}), "on another worker")
		_, err := direct.WorkflowService().SignalWithStartWorkflowExecution(f.ctx, late)
		require.NoError(f, err)
		require.Equal(f, asJSON([]tideline.Change{older, newer}), asJSON(f.received(2)))
	}},
	{"a refused change is named, and holds back only its own row", onTemporal, func(f *fixture) {
		large := insert(1, 1, user(strings.Repeat("<", 400_000), ""))
		other := insert(2, 1, user("Bo", "Bern")) // as \u003c
		err := f.try(large, update(1, 2, user("Ann", "Oslo")), other)
		f.fails(err, tideline.BadChange, "2 MB", "payload: key")
		require.Equal(f, large.ID, sink.Classify(err).ChangeID)
		f.delivered(users, other)
		f.config.Payload = ""
		require.NoError(f, f.open().Write(f.ctx, []tideline.Change{large}))
	}},
	{"a rate limit slows a write, and does not fail it", onTemporal, func(f *fixture) {
		var calls atomic.Int64
		f.temporal.Client = f.dialTemporal(temporalServer.link.addr(), func(request any) error {
			if _, ok := request.(*workflowservice.SignalWithStartWorkflowExecutionRequest); ok && calls.Add(1) <= 2 {
				return serviceerror.NewResourceExhausted(enums.RESOURCE_EXHAUSTED_CAUSE_APS_LIMIT,
					"namespace rate limit exceeded")
			}
			return nil
		})
		change := insert(1, 1, user("Ann", "Oslo"))
		f.write(change)
		f.delivered(users, change)
	}},
	{"check warns of a task queue that nobody polls", onTemporal, func(f *fixture) {
		f.config.TaskQueue += "-misspelt"
		var warning sink.Warning
		require.ErrorAs(f, f.check(), &warning)
		require.Contains(f, warning, f.config.TaskQueue)
	}},
	{"a pipeline starts only what its worker allows", onTemporal, startsOnlyWhatIsAllowed},
}

func startsOnce(f *fixture) {
	f.config.Signal = ""
	f.config.Payload = ""
	f.config.Workflow = "Echo"
	c := f.temporal.Client
	changes := []tideline.Change{insert(1, 1, user(planted, "Oslo")), remove(1, 2)}
	runs := func() (ids []string) {
		for i, change := range changes {
			run := c.GetWorkflow(f.ctx, f.id+"/change/"+change.ID, "")
			var input json.RawMessage
			require.NoError(f, run.Get(f.ctx, &input))
			require.JSONEq(f,
				fmt.Sprintf(
					`{"id":%q,"table":"Users","op":%q,"key":{"Id":"1"},`+
						`"snapshot":false,"commitTime":"2026-12-01T00:00:00.00000000%dZ"}`,
					change.ID, change.Op, i+1), string(input))
			ids = append(ids, run.GetRunID())
		}
		return ids
	}
	f.write(changes...)
	f.write(changes...)
	first := runs()
	require.NoError(f, f.open().Write(f.ctx, changes), "after the workflows have completed")
	require.Equal(f, first, runs())
}

func startsOnlyWhatIsAllowed(f *fixture) {
	open := func(namespace, queue, workflow string) error {
		_, err := builtin.Open(f.ctx, f.env, f.temporal,
			tideline.SinkConfig{Type: "temporal", Namespace: namespace, TaskQueue: queue, Workflow: workflow})
		return err
	}
	f.fails(open("other", "q", "W"), tideline.NeedsOperator, "other/q/W", "TIDELINE_TEMPORAL_ALLOW")
	f.Setenv("TIDELINE_TEMPORAL_ALLOW", "*/*/*")
	for _, queue := range []string{"capture", "capture-reads", "tideline", "temporal-sys-per-ns-tq"} {
		f.fails(open("", queue, "W"), tideline.NeedsOperator, "sink.taskQueue")
	}
	f.fails(open("", "q", "DetectPartitions"), tideline.NeedsOperator, "sink.workflow")

	f.Setenv("TIDELINE_TEMPORAL_ALLOW", "default/mail/Send*, "+f.id+"/*/Row")
	require.NoError(f, open("", "mail", "SendReceipt"))
	f.fails(open("", "mail", "Refund"), tideline.NeedsOperator, "does not allow")
	f.fails(open("", "mail/Send", "Refund"), tideline.NeedsOperator, "does not allow")

	f.config.Namespace, f.config.Signal = f.id, ""
	f.fails(f.check(), tideline.NeedsOperator, f.id, "does not exist")
	service := f.temporal.Client.WorkflowService()
	_, err := service.RegisterNamespace(f.ctx, &workflowservice.RegisterNamespaceRequest{
		Namespace:                        f.id,
		WorkflowExecutionRetentionPeriod: durationpb.New(24 * time.Hour),
	})
	require.NoError(f, err)
	change := insert(1, 1, user("Ann", "Oslo"))
	f.eventually(func() bool { return f.try(change) == nil })
	_, err = service.DescribeWorkflowExecution(f.ctx, &workflowservice.DescribeWorkflowExecutionRequest{
		Namespace: f.id, Execution: &common.WorkflowExecution{WorkflowId: f.id + "/change/" + change.ID},
	})
	require.NoError(f, err)
}
