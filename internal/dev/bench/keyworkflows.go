package main

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

const (
	// keysInFlight is the default of limits.keysInFlight.
	keysInFlight = 20
	// workflowRuns is even, so that each goes first equally often.
	workflowRuns = 4
)

func (r *rig) keyWorkflows(ctx context.Context) error {
	workload := r.standard()
	workload.Backlog = r.scaled(500, 2*keysInFlight)
	workload.Keys = 0 // each change has a key of its own
	stream, err := r.generate(ctx, workload)
	if err != nil {
		return err
	}
	var emptySeconds, seconds, actions float64
	turns := []func() error{
		func() error {
			m, err := r.runEmptyChildren(ctx, workload.Backlog)
			emptySeconds += m.Seconds
			return err
		},
		func() error {
			m, added, err := r.runKeyWorkflows(ctx, stream)
			seconds, actions = seconds+m.Seconds, actions+added.total()
			return err
		},
	}
	for range workflowRuns {
		for _, turn := range turns {
			if err := turn(); err != nil {
				return err
			}
		}
		// The server slows down as it fills, which favours whichever goes first.
		slices.Reverse(turns)
	}
	r.note("`workflow`: changed rows a second", float64(workflowRuns*workload.Backlog)/seconds, "")
	r.atLeast("`workflow`: that rate against empty child workflows", emptySeconds/seconds, 0.8, "x")
	r.note("`workflow`: Temporal actions for a changed row", actions/float64(workflowRuns*workload.Backlog), "")
	return nil
}

func (r *rig) runKeyWorkflows(ctx context.Context, stream *simulator.Stream) (measurement, actions, error) {
	before, err := r.actionsSoFar(ctx)
	if err != nil {
		return measurement{}, nil, err
	}
	m, err := r.runTideline(ctx, "Tideline workflow", stream, tideline.SequencingWorkflow)
	if err != nil {
		return m, nil, err
	}
	after, err := r.actionsSoFar(ctx)
	return m, after.since(before), err
}

func (r *rig) runEmptyChildren(ctx context.Context, children int) (measurement, error) {
	name := r.newName()
	p, err := r.startWorker(ctx, r.inRole(roleEmpty), name)
	if err != nil {
		return measurement{}, err
	}
	began := time.Now()
	run, err := r.client.ExecuteWorkflow(ctx,
		client.StartWorkflowOptions{ID: name, TaskQueue: name}, emptyParent, children)
	if err != nil {
		return measurement{}, err
	}
	var completed int
	if err := run.Get(ctx, &completed); err != nil {
		return measurement{}, p.explain(err)
	}
	m := timed("empty child workflows", completed, time.Since(began))
	_ = p.Stop() // account reports the status
	if err := p.account(&m); err != nil {
		return m, err
	}
	r.record(m)
	return m, tally{distinct: completed}.complete(children)
}

func runEmptyWorker(ctx context.Context) error {
	c, err := client.DialContext(ctx, client.Options{
		HostPort: os.Getenv("TEMPORAL_ADDRESS"), Logger: log.NewStructuredLogger(slog.Default()),
		ConnectionOptions: client.ConnectionOptions{GrpcCompression: &client.GrpcCompressionNone{}},
	})
	if err != nil {
		return err
	}
	defer c.Close()
	// Pollers and compression are as in tideline-worker, or the baseline would be unfair.
	w := worker.New(c, os.Getenv("TIDELINE_TASK_QUEUE"), worker.Options{
		MaxConcurrentWorkflowTaskPollers: 4,
		MaxConcurrentActivityTaskPollers: 2,
		DeadlockDetectionTimeout:         5 * time.Second,
	})
	w.RegisterWorkflow(emptyParent)
	w.RegisterWorkflow(emptyChild)
	w.RegisterActivity(emptyActivity)
	if err := w.Start(); err != nil {
		return err
	}
	defer w.Stop()
	slog.Info(workerStarted)
	<-ctx.Done()
	return nil
}

// emptyParent is the most that a workflow for each key could do on this server.
func emptyParent(ctx workflow.Context, children int) (completed int, err error) {
	running := workflow.NewSelector(ctx)
	for started := 0; completed < children && err == nil; running.Select(ctx) {
		for ; started < children && started-completed < keysInFlight; started++ {
			running.AddFuture(workflow.ExecuteChildWorkflow(ctx, emptyChild), func(child workflow.Future) {
				err = child.Get(ctx, nil)
				if err == nil {
					completed++
				}
			})
		}
	}
	return completed, err
}

func emptyChild(ctx workflow.Context) error {
	ctx = workflow.WithStartToCloseTimeout(ctx, time.Minute)
	return workflow.ExecuteActivity(ctx, emptyActivity).Get(ctx, nil)
}

func emptyActivity(context.Context) error { return nil }
