package main

import (
	"context"
	"fmt"
	"time"

	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// This file looks for a cliff at ten times the usual number of workers, and of pipelines.

func (r *rig) fleet(ctx context.Context) error {
	for _, sized := range []struct {
		what  string
		usual int
		run   func(ctx context.Context, name string, count int) (measurement, error)
	}{{"workers", 2, r.runWorkers}, {"pipelines", 3, r.runPipelines}} {
		var runs []measurement
		for _, count := range []int{sized.usual, 10 * sized.usual} {
			m, err := sized.run(ctx, fmt.Sprint(count, " ", sized.what), count)
			if err != nil {
				return err
			}
			runs = append(runs, m)
		}
		usual, many := runs[0], runs[1]
		r.note(fmt.Sprintf("`auto`, %s: rate against %s", many.Name, usual.Name), many.Rate/usual.Rate, "x")
		r.note(fmt.Sprintf("`auto`, %s: peak memory of one worker", many.Name), many.PeakMiB, "MiB")
	}
	return nil
}

// runWorkers has several workers deliver the standard backlog to one file. The memory is the most that any took.
func (r *rig) runWorkers(ctx context.Context, name string, count int) (measurement, error) {
	stream, err := r.serveStandard(ctx)
	if err != nil {
		return measurement{}, err
	}
	t, err := r.newTrial(ctx, stream, "")
	if err != nil {
		return measurement{}, err
	}
	others := make([]*process, count-1) // the trial starts one
	for i := range others {
		others[i], err = r.startWorker(ctx, t.command, t.name)
		if err != nil {
			return measurement{}, err
		}
	}
	m, err := t.run(ctx, name)
	if err != nil {
		return m, err
	}
	for _, worker := range others {
		var used measurement
		_ = worker.Stop() // account reports the status
		if err := worker.account(&used); err != nil {
			return m, err
		}
		m.PeakMiB = max(m.PeakMiB, used.PeakMiB)
	}
	return m, nil
}

// runPipelines has one worker run several pipelines at once. Each delivers the same
// backlog, of a sixth of the standard size, to a file of its own.
func (r *rig) runPipelines(ctx context.Context, name string, count int) (measurement, error) {
	workload := r.standard()
	workload.Backlog /= 6
	workload.Keys /= 6
	stream, err := r.generate(ctx, workload)
	if err != nil {
		return measurement{}, err
	}
	trials := make([]*trial, count)
	for i := range trials {
		trials[i], err = r.newTrial(ctx, stream, "")
		if err != nil {
			return measurement{}, err
		}
	}
	taskQueue := r.newName()
	worker, err := r.startWorker(ctx, trials[0].command, taskQueue)
	if err != nil {
		return measurement{}, err
	}

	began := time.Now()
	for _, t := range trials {
		options := client.StartWorkflowOptions{ID: t.name, TaskQueue: taskQueue}
		if _, err := r.client.ExecuteWorkflow(ctx, options, protocol.DetectPartitions, t.settings); err != nil {
			return measurement{}, err
		}
	}
	for _, t := range trials {
		if err := r.client.GetWorkflow(ctx, t.name, "").Get(ctx, nil); err != nil {
			return measurement{}, worker.explain(fmt.Errorf("%s: %w", t.name, err))
		}
	}
	m := timed(name, count*stream.Timeline.Count(), time.Since(began))
	_ = worker.Stop() // account reports the status
	if err := worker.account(&m); err != nil {
		return m, err
	}

	for _, t := range trials {
		if err := t.check(); err != nil {
			return m, fmt.Errorf("the output of %s: %w", t.name, err)
		}
	}
	r.record(m)
	return m, nil
}
