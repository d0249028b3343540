// Package embedded adds Tideline to a Temporal worker that you already run, and starts pipelines from Go.
//
// The program gets only the built-in sinks that it imports, and so only their clients:
//
//	import _ "github.com/tideline-cdc/tideline/sinks/postgres"
//
// Every worker on the task queue must have Tideline, with the same sinks. The tideline
// command operates such a pipeline as it does any other.
package embedded

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"go.opentelemetry.io/otel/metric"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/activity"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/workflows"
)

// Options say how Tideline joins a worker.
type Options struct {
	// TaskQueue is the one that the worker polls. It is required.
	TaskQueue string
	// Sinks adds sinks of your own, by the name that sink.type selects.
	Sinks map[string]tideline.OpenSink
	// MeterProvider receives the metrics; the default is OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}

// Register adds Tideline's workflows and activities to w, before that starts. Reading
// takes none of w's activity slots: it gets workers of its own, on task queues that are named after w's.
//
// Call stop once w has stopped. It lets readers record their positions, and closes the sinks.
func Register(c client.Client, w worker.Registry, options Options) (stop func(), err error) {
	if options.TaskQueue == "" {
		return nil, errors.New("embedded.Options needs the worker's TaskQueue")
	}
	workflows.Register(w)
	return activity.Register(c, w, activity.Options{
		TaskQueue:     options.TaskQueue,
		Sinks:         options.Sinks,
		MeterProvider: options.MeterProvider,
	})
}

// Start starts a pipeline under its Name, or returns the one that runs under it. So every
// copy of a program can call it. It leaves a running pipeline's settings as they are;
// `tideline apply` changes them.
//
// A mistake in the settings is returned at once. One that only the source or the sink
// can show, such as a missing stream, is the error of the run's Get.
func Start(ctx context.Context, c client.Client, taskQueue string, p tideline.Pipeline) (client.WorkflowRun, error) {
	if p.Name == "" {
		return nil, errors.New("the pipeline needs a Name")
	}
	file, err := json.Marshal(p)
	if err == nil {
		_, err = pipelinefile.Parse(file)
	}
	if mistake, ok := errors.AsType[*pipelinefile.Error](err); ok {
		mistake.Line = 0 // there is no file
		err = mistake
	}
	if err != nil {
		return nil, fmt.Errorf("pipeline %s: %w", p.Name, err)
	}
	options := client.StartWorkflowOptions{ID: p.Name, TaskQueue: taskQueue}
	return c.ExecuteWorkflow(ctx, options, protocol.DetectPartitions, p)
}
