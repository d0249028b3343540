package conformance

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/common/v1"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/taskqueue/v1"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/sink"
	temporalsink "github.com/tideline-cdc/tideline/internal/sink/temporal"
)

// onLimitedTemporal returns a fixture on a server of its own, with no worker.
func onLimitedTemporal(t *testing.T, limit string, observe call) *fixture {
	return newFixture(t, backend{"temporal", func(f *fixture) {
		const quickDeletes = `history.transferProcessorUpdateAckInterval="200ms"` // in the place of 30 s
		server, err := devstack.StartTemporal(f.ctx, devstack.TemporalOptions{Settings: []string{limit, quickDeletes}})
		require.NoError(f, err)
		f.Cleanup(server.Stop)
		f.env.Pipeline = f.id
		f.temporal = temporalsink.Connection{
			Client:    f.dialTemporal(server.Addr, observe),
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
	}})
}

// largeUpdates returns 10 MB of changes to one row.
func largeUpdates() (changes []tideline.Change) {
	for tick := range 200 {
		changes = append(changes, update(1, tick, user(planted+strings.Repeat("x", 50_000), "")))
	}
	return changes
}

// fromRefused drops the changes before the one that err names.
func (f *fixture) fromRefused(changes []tideline.Change, err error) []tideline.Change {
	for changes[0].ID != sink.Classify(err).ChangeID {
		changes = changes[1:]
		require.NotEmpty(f, changes, "%v", err)
	}
	return changes
}

func TestARowIsHeldBeforeTemporalTerminatesItsWorkflow(t *testing.T) {
	t.Parallel()
	f := onLimitedTemporal(t, fmt.Sprint("limit.historySize.error=", 8<<20), nil)
	all := largeUpdates()
	err := f.try(all...)
	f.fails(err, tideline.BadChange, "not handling its signals", f.id)
	rest := f.fromRefused(all, err)
	f.fails(f.open().Write(f.ctx, rest[:1]), tideline.BadChange, "not handling its signals") // on any worker
	f.write(insert(2, 1, user("Bo", "Bern")))

	var handled sync.Map
	w := worker.New(f.temporal.Client, f.id,
		worker.Options{LocalActivityWorkerOnly: true, DeadlockDetectionTimeout: patience})
	w.RegisterWorkflowWithOptions(func(ctx workflow.Context) error {
		signals := workflow.GetSignalChannel(ctx, "changed")
		for signals.Len() > 0 || !workflow.GetInfo(ctx).GetContinueAsNewSuggested() {
			var payload json.RawMessage
			signals.Receive(ctx, &payload)
			var change struct{ ID string }
			assert.NoError(t, json.Unmarshal(payload, &change))
			handled.Store(change.ID, true)
		}
		return workflow.NewContinueAsNewError(ctx, "Row")
	}, workflow.RegisterOptions{Name: "Row"})
	require.NoError(t, w.Start())
	defer w.Stop()
	f.eventually(func() bool { return f.try(rest...) == nil })
	for _, change := range all {
		f.eventually(func() bool {
			_, ok := handled.Load(change.ID)
			return ok
		})
	}
}

func TestNoNewRunHidesOneThatTemporalTerminatedForItsSize(t *testing.T) {
	t.Parallel()
	f := onLimitedTemporal(t, fmt.Sprint("limit.historySize.error=", 500_000), nil)
	all := largeUpdates()[:15]
	err := f.try(all...)
	f.fails(err, tideline.BadChange)
	next := f.fromRefused(all, err)[0]
	err = f.try(next)
	f.fails(err, tideline.BadChange, "terminated", "reset")

	named := strings.TrimPrefix(sink.Classify(err).Err.Error(), "workflow ")
	_, err = f.temporal.Client.WorkflowService().DeleteWorkflowExecution(f.ctx,
		&workflowservice.DeleteWorkflowExecutionRequest{
			Namespace: client.DefaultNamespace, WorkflowExecution: &common.WorkflowExecution{WorkflowId: named},
		})
	require.NoError(t, err)
	f.eventually(func() bool { return f.try(next) == nil })
}

func TestAThrottledSinkLeavesRoomForWorkersPolls(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	const limit = 20
	var (
		tried           sync.Map
		starts, retries atomic.Int64
	)
	f := onLimitedTemporal(t, fmt.Sprint("frontend.namespaceRPS=", limit), func(request any) error {
		if start, ok := request.(*workflowservice.StartWorkflowExecutionRequest); ok {
			if _, again := tried.LoadOrStore(start.GetWorkflowId(), true); again {
				retries.Add(1)
			} else {
				starts.Add(1)
			}
		}
		return nil
	})
	f.config.Signal = ""
	next := 0
	backlog := func(n int) (changes []tideline.Change) {
		for range n {
			next++
			changes = append(changes, insert(next, 1, user("Ann", "Oslo")))
		}
		return changes
	}
	for retries.Load() == 0 { // until the server's burst is used up
		require.NoError(t, f.persist(f.sink(), backlog(3*limit)...))
	}
	starts.Store(0)
	retries.Store(0)

	busy, stop := context.WithCancel(f.ctx)
	var writing sync.WaitGroup
	defer writing.Wait()
	defer stop()
	writing.Go(func() {
		for busy.Err() == nil {
			_ = f.sink().Write(busy, backlog(1000)) // what matters is that it never rests
		}
	})

	// A poll gets only what the sink leaves of the limit.
	poll := &workflowservice.PollWorkflowTaskQueueRequest{
		Namespace: client.DefaultNamespace,
		TaskQueue: &taskqueue.TaskQueue{Name: f.id, Kind: enums.TASK_QUEUE_KIND_NORMAL},
	}
	for tasks := 0; tasks < 2*limit || starts.Load() < 4*limit; {
		require.NoError(t, f.ctx.Err(), "%d polls got a task", tasks)
		ctx, cancel := context.WithTimeout(f.ctx, time.Minute)
		task, err := f.temporal.Client.WorkflowService().PollWorkflowTaskQueue(ctx, poll)
		cancel()
		if err != nil {
			time.Sleep(50 * time.Millisecond)
		} else if len(task.GetTaskToken()) > 0 {
			tasks++
		}
	}
	require.Less(t, retries.Load(), starts.Load()/2, "the sink keeps running into the limit")
}
