package workflows

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/converter"
	"go.temporal.io/sdk/interceptor"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/testsuite"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

var (
	origin = time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC)
	ref    = protocol.Ref{Pipeline: "orders", Metadata: "metadata", Failover: tideline.Duration(time.Minute)}
	quiet  = log.NewStructuredLogger(slog.New(slog.DiscardHandler))
)

// A stage runs one workflow in the time-skipping environment, and records its
// commands. It plays the server's part for other workflows, since the
// environment cannot have one close between a start and a signal.
type stage struct {
	interceptor.WorkerInterceptorBase
	*testsuite.TestWorkflowEnvironment
	t *testing.T

	// running workflows refuse a start and take signals. A closing one refuses
	// both, that many times.
	running map[string]bool
	closing map[string]int
	// startTakes is how long the server takes to confirm a start.
	startTakes time.Duration
	// commandTakes makes activities last, by their place among the commands, from 1.
	commandTakes map[int]time.Duration

	commands []string
	times    []time.Duration
	// local counts the commands that are local activities.
	local int
}

func newStage(t *testing.T, id string) *stage {
	var suite testsuite.WorkflowTestSuite
	suite.SetLogger(quiet)
	s := &stage{
		TestWorkflowEnvironment: suite.NewTestWorkflowEnvironment(),
		t:                       t,
		running:                 map[string]bool{},
		closing:                 map[string]int{},
	}
	s.SetWorkerOptions(worker.Options{
		Interceptors:             []interceptor.WorkerInterceptor{s},
		DeadlockDetectionTimeout: time.Minute,
	})
	s.SetStartWorkflowOptions(client.StartWorkflowOptions{ID: id, TaskQueue: "queue"})
	s.SetStartTime(origin)
	s.SetTestTimeout(time.Minute)
	Register(s)
	return s
}

func (s *stage) record(ctx workflow.Context, command string) {
	s.commands = append(s.commands, command)
	s.times = append(s.times, workflow.Now(ctx).Sub(origin))
}

// timesOf returns when the commands with the prefix were issued.
func (s *stage) timesOf(prefix string) (times []time.Duration) {
	for i, command := range s.commands {
		if strings.HasPrefix(command, prefix) {
			times = append(times, s.times[i])
		}
	}
	return times
}

func (s *stage) elapsed() time.Duration { return s.Now().Sub(origin) }

func (s *stage) signalAt(at time.Duration, name string) {
	s.RegisterDelayedCallback(func() { s.SignalWorkflow(name, nil) }, at)
}

// growHistory may be called from an activity.
func (s *stage) growHistory() {
	s.RegisterDelayedCallback(func() { s.SetContinueAsNewSuggested(true) }, 0)
}

// continued requires a continue-as-new, and decodes the next run's arguments.
func (s *stage) continued(workflowType string, arguments ...any) {
	s.t.Helper()
	var next *workflow.ContinueAsNewError
	require.ErrorAs(s.t, s.GetWorkflowError(), &next)
	require.Equal(s.t, workflowType, next.WorkflowType.Name)
	require.NoError(s.t, converter.GetDefaultDataConverter().FromPayloads(next.Input, arguments...))
}

func statusOf[T any](s *stage) (status T) {
	s.t.Helper()
	value, err := s.QueryWorkflow(protocol.QueryStatus)
	require.NoError(s.t, err)
	require.NoError(s.t, value.Get(&status))
	return status
}

// fake registers an activity, and returns the inputs that it gets.
func fake[In, Out any](s *stage, name string, fn func(In) (Out, error)) *[]In {
	inputs := new([]In)
	s.RegisterActivityWithOptions(func(_ context.Context, in In) (Out, error) {
		*inputs = append(*inputs, in)
		return fn(in)
	}, activity.RegisterOptions{Name: name, DisableAlreadyRegisteredCheck: true})
	return inputs
}

// A turn is one run of an activity.
type turn[Out any] func() (Out, error)

func returns[Out any](out Out, meanwhile ...func()) turn[Out] {
	return func() (Out, error) {
		for _, act := range meanwhile {
			act()
		}
		return out, nil
	}
}

func fails[Out any](err error) turn[Out] { return func() (out Out, _ error) { return out, err } }

// script is fake for an activity that takes turns, and repeats the last.
func script[In, Out any](s *stage, name string, turns ...turn[Out]) *[]In {
	return fake(s, name, func(In) (Out, error) {
		next := turns[0]
		turns = turns[min(1, len(turns)-1):]
		return next()
	})
}

func seconds(all ...float64) (durations []time.Duration) {
	for _, s := range all {
		durations = append(durations, time.Duration(s*float64(time.Second)))
	}
	return durations
}

func after(commands []string, first string) []string {
	return commands[slices.Index(commands, first)+1:]
}

func (s *stage) InterceptWorkflow(
	_ workflow.Context, next interceptor.WorkflowInboundInterceptor,
) interceptor.WorkflowInboundInterceptor {
	return &inbound{interceptor.WorkflowInboundInterceptorBase{Next: next}, s}
}

type inbound struct {
	interceptor.WorkflowInboundInterceptorBase
	stage *stage
}

func (i *inbound) Init(next interceptor.WorkflowOutboundInterceptor) error {
	return i.Next.Init(&outbound{interceptor.WorkflowOutboundInterceptorBase{Next: next}, i.stage})
}

type outbound struct {
	interceptor.WorkflowOutboundInterceptorBase
	stage *stage
}

func (o *outbound) ExecuteActivity(ctx workflow.Context, name string, args ...any) workflow.Future {
	o.stage.record(ctx, name)
	if takes := o.stage.commandTakes[len(o.stage.commands)]; takes > 0 {
		assert.NoError(o.stage.t, workflow.Sleep(ctx, takes))
	}
	return o.Next.ExecuteActivity(ctx, name, args...)
}

func (o *outbound) ExecuteLocalActivity(ctx workflow.Context, name string, args ...any) workflow.Future {
	o.stage.record(ctx, name)
	o.stage.local++
	return o.Next.ExecuteLocalActivity(ctx, name, args...)
}

type childFuture struct {
	workflow.ChildWorkflowFuture
	started workflow.Future
}

func (f childFuture) GetChildWorkflowExecution() workflow.Future { return f.started }

func (o *outbound) ExecuteChildWorkflow(ctx workflow.Context, _ string, _ ...any) workflow.ChildWorkflowFuture {
	s, options := o.stage, workflow.GetChildWorkflowOptions(ctx)
	id := options.WorkflowID
	s.record(ctx, "start "+id)
	assert.Equal(s.t, enumspb.PARENT_CLOSE_POLICY_ABANDON, options.ParentClosePolicy)
	assert.Equal(s.t, enumspb.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE, options.WorkflowIDReusePolicy)
	started, settle := workflow.NewFuture(ctx)
	if s.running[id] || s.closing[id] > 0 {
		settle.SetError(&temporal.ChildWorkflowExecutionAlreadyStartedError{})
		return childFuture{started: started}
	}
	workflow.Go(ctx, func(ctx workflow.Context) {
		// As in the SDK, a cancelled context takes the child with it.
		err := workflow.Sleep(ctx, s.startTakes)
		s.running[id] = err == nil
		settle.Set(nil, err)
	})
	return childFuture{started: started}
}

func (o *outbound) SignalExternalWorkflow(ctx workflow.Context, id, _, signal string, _ any) workflow.Future {
	o.stage.record(ctx, signal+" "+id)
	sent, settle := workflow.NewFuture(ctx)
	o.stage.closing[id]--
	if o.stage.running[id] {
		settle.Set(nil, nil)
	} else {
		settle.SetError(errors.New("workflow not found"))
	}
	return sent
}

// signal returns something for an activity to do meanwhile.
func (s *stage) signal(name string) func() { return func() { s.SignalWorkflow(name, nil) } }
