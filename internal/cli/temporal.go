package cli

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	enumspb "go.temporal.io/api/enums/v1"
	taskqueuepb "go.temporal.io/api/taskqueue/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"

	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/wait"
	"github.com/tideline-cdc/tideline/internal/worker"
)

const (
	// callTimeout bounds one call. Both Temporal's client and Google's retry an
	// unreachable server until their deadline.
	callTimeout  = 15 * time.Second
	pollInterval = 150 * time.Millisecond
	// workerGrace lets a worker that starts at the same moment begin to poll.
	workerGrace = 3 * time.Second
)

// bounded gives one call to a server its deadline.
func (a *app) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, min(callTimeout, a.timeout))
}

// temporal returns the client, which the app closes.
func (a *app) temporal(ctx context.Context) (client.Client, error) {
	if a.client != nil {
		return a.client, nil
	}
	options, err := worker.ClientOptions()
	if err != nil {
		return nil, failf(exitBadInput, "%w", err)
	}
	options.Logger = log.NewStructuredLogger(slog.New(slog.DiscardHandler))
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	c, err := client.DialContext(ctx, options)
	if err != nil {
		return nil, fmt.Errorf(
			"cannot reach Temporal at %s; check TEMPORAL_ADDRESS, or run `temporal server start-dev`\n%w",
			cmp.Or(options.HostPort, client.DefaultHostPort), err)
	}
	a.client, a.namespace = c, cmp.Or(options.Namespace, client.DefaultNamespace)
	return c, nil
}

// hasPollers reports whether a worker has asked the task queue for work lately.
func (a *app) hasPollers(ctx context.Context, queue string, kind enumspb.TaskQueueType) (bool, error) {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	description, err := a.client.DescribeTaskQueue(ctx, queue, kind)
	if err != nil {
		return false, fmt.Errorf("ask Temporal about task queue %q: %w", queue, err)
	}
	return slices.ContainsFunc(description.GetPollers(), func(p *taskqueuepb.PollerInfo) bool {
		return time.Since(p.GetLastAccessTime().AsTime()) < supervisor.PollerSilence
	}), nil
}

// abandoned reports whether no worker runs the queue's workflows. Credentials
// that may not describe a task queue get the benefit of the doubt.
func (a *app) abandoned(ctx context.Context, queue string) bool {
	hasPollers, err := a.hasPollers(ctx, queue, enumspb.TASK_QUEUE_TYPE_WORKFLOW)
	return err == nil && !hasPollers
}

func noWorker(queue string) string {
	return fmt.Sprintf("no worker polls task queue %q; start tideline-worker with that task queue", queue)
}

// await polls until a worker of the queue has carried out an order. If none
// does, the error ends with pending, which says what becomes of the order.
func (a *app) await(ctx context.Context, queue, pending string, done func() (bool, error)) error {
	began := time.Now()
	nextLook := began.Add(min(workerGrace, a.timeout))
	for {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if time.Now().After(nextLook) {
			nextLook = time.Now().Add(workerGrace)
			if a.abandoned(ctx, queue) {
				return failf(exitUnhealthy, "%s\n%s", noWorker(queue), pending)
			}
		}
		if time.Since(began) > a.timeout {
			return failf(exitUnhealthy, "no effect after %s (--timeout)\n%s", a.timeout, pending)
		}
		// A slow order does not deserve a storm of calls.
		if err := wait.Sleep(ctx, min(pollInterval+time.Since(began)/10, time.Second)); err != nil {
			return err
		}
	}
}
