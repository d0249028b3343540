package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

// A trial is one run of a pipeline, with a task queue and a metadata database of its own.
type trial struct {
	rig      *rig
	name     string
	stream   *simulator.Stream
	settings tideline.Pipeline
	// command is the worker's.
	command devstack.Command
	// check looks at the output once the pipeline has completed.
	check func() error
	// leastBytes is the size of the values that must be in the file.
	leastBytes int64

	worker *process
	began  time.Time
}

// newTrial prepares a pipeline with default settings that writes all of the
// stream's timeline, as it is now, to a file.
func (r *rig) newTrial(ctx context.Context, stream *simulator.Stream, sequencing tideline.Sequencing) (*trial, error) {
	t := &trial{rig: r, name: r.newName(), stream: stream, command: devstack.Command{Path: r.workerPath}}
	t.check = t.checkFile
	if r.profile != "" {
		dir, err := filepath.Abs(filepath.Join(r.profile, t.name))
		if err != nil {
			return nil, err
		}
		t.command = r.inRole(roleWorker, dir)
	}
	t.settings = tideline.Pipeline{
		Source: tideline.Source{
			Database: stream.Database, Stream: stream.Name,
			Start: tideline.Moment{Time: stream.Timeline.Config().Start},
			End:   tideline.Moment{Time: stream.Timeline.Last()},
		},
		Metadata:   tideline.Metadata{Database: r.database(t.name)},
		Sink:       tideline.SinkConfig{Type: "jsonl", Path: filepath.Base(t.output())},
		Sequencing: sequencing,
	}
	store, err := spannerstore.OpenOrCreate(ctx, t.settings.Metadata.Database)
	if err != nil {
		return nil, err
	}
	store.Close()
	return t, nil
}

func (t *trial) output() string { return filepath.Join(t.rig.dir, t.name+".jsonl") }

// startWorker returns once the worker polls the task queue.
func (r *rig) startWorker(ctx context.Context, command devstack.Command, taskQueue string) (*process, error) {
	command.Env = append(command.Env, "TIDELINE_TASK_QUEUE="+taskQueue, "TIDELINE_LOG_LEVEL=info")
	worker, err := r.launch(command)
	if err != nil {
		return nil, err
	}
	err = until(ctx, "the worker has started", func() bool {
		log, _ := os.ReadFile(worker.log)
		return worker.State() != nil || strings.Contains(string(log), workerStarted)
	})
	if err == nil && worker.State() != nil {
		err = worker.explain(fmt.Errorf("the worker ended at once: %s", worker.State()))
	}
	return worker, err
}

// start starts a worker, and then the clock and the workflow.
func (t *trial) start(ctx context.Context) (err error) {
	t.worker, err = t.rig.startWorker(ctx, t.command, t.name)
	if err != nil {
		return err
	}
	t.began = time.Now()
	return t.startWorkflow(ctx)
}

func (t *trial) startWorkflow(ctx context.Context) error {
	_, err := t.rig.client.ExecuteWorkflow(ctx,
		client.StartWorkflowOptions{ID: t.name, TaskQueue: t.name}, protocol.DetectPartitions, t.settings)
	return err
}

// finish stops the clock when the workflow completes, and then the worker.
func (t *trial) finish(ctx context.Context, name string) (measurement, error) {
	if err := t.rig.client.GetWorkflow(ctx, t.name, "").Get(ctx, nil); err != nil {
		return measurement{}, t.worker.explain(fmt.Errorf("%s: %w", name, err))
	}
	m := timed(name, t.stream.Timeline.Count(), time.Since(t.began))
	if file, err := os.Stat(t.output()); err == nil {
		m.LastChangeSeconds = file.ModTime().Sub(t.began).Seconds()
	}
	_ = t.worker.Stop() // account reports the status
	return m, t.worker.account(&m)
}

// run runs the pipeline to its end, checks its output, and records the measurement.
func (t *trial) run(ctx context.Context, name string) (measurement, error) {
	if err := t.start(ctx); err != nil {
		return measurement{}, err
	}
	m, err := t.finish(ctx, name)
	if err != nil {
		return m, err
	}
	if err := t.check(); err != nil {
		return m, fmt.Errorf("the output of %s: %w", name, err)
	}
	t.rig.record(m)
	return m, nil
}

func (t *trial) checkFile() error {
	if file, err := os.Stat(t.output()); err == nil && file.Size() < t.leastBytes {
		return fmt.Errorf("%d bytes cannot hold %d bytes of values", file.Size(), t.leastBytes)
	}
	arrivals, err := tidelineLines.consume(t.output())
	if err != nil {
		return err
	}
	if t.settings.Sequencing == tideline.SequencingTransaction {
		if err := inCommitOrder(arrivals); err != nil {
			return err
		}
	}
	return audit(arrivals).exactly(t.stream.Timeline.Count())
}

// runTideline runs a trial that needs no adjustment.
func (r *rig) runTideline(
	ctx context.Context, name string, stream *simulator.Stream, sequencing tideline.Sequencing,
) (measurement, error) {
	t, err := r.newTrial(ctx, stream, sequencing)
	if err != nil {
		return measurement{}, err
	}
	return t.run(ctx, name)
}
