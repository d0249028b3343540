package simulation

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/monitor"
	"github.com/tideline-cdc/tideline/internal/session"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// A worker is one life of a worker process.
type worker struct {
	world  *world
	name   string
	link   *link
	engine *engine.Engine
	// slots bounds the partitions with a workflow each that it reads, as Temporal's worker does.
	slots *semaphore.Weighted
	// running ends when the process is told to stop, or is killed.
	running    context.Context
	end        context.CancelFunc
	activities sync.WaitGroup
}

func (w *world) startWorker() {
	running, end := context.WithCancel(context.Background())
	n := &worker{world: w, name: fmt.Sprint("worker", w.lives.Add(1)), link: newLink(w.dice), running: running, end: end}
	openStore := func(context.Context, string, func()) (*metadata.Store, error) {
		return metadata.New(distantStore{n}), nil
	}
	n.engine = engine.New(engine.Config{
		ReadSlots:   w.plan.slots,
		NewReviewer: func() monitor.Reviewer { return fixedSchema{} },
		Config: session.Config{
			Worker: n.name, Workflows: launcher{n}, OpenStore: openStore, Connect: n.connect,
			Metrics: w.metrics, Logger: slog.New(slog.NewTextHandler(workerLog{w.trace, n.name}, nil)),
		},
	})
	n.slots = semaphore.NewWeighted(int64(n.engine.PartitionSlots()))
	w.trace.add(n.name, "starts")
	w.temporal.join(n)
}

func (w *worker) connect(_ context.Context, call session.Call) (session.Connection, error) {
	s := shape.New(call.Pipeline.Settings.Source, nil)
	return session.Connection{
		Source: modelSource{w, s}, Stream: w.openStream(call.Pipeline, s), Guard: fixedSchema{}, Close: func() {},
		OpenSink: func(context.Context, sink.Hooks) (tideline.Sink, error) { return distantSink{w}, nil },
	}, nil
}

// stop is SIGTERM: the worker takes no more tasks, and finishes those that it has.
func (w *worker) stop() {
	if !w.world.temporal.leave(w) {
		return
	}
	w.end()
	w.world.background.Go(func() {
		w.activities.Wait()
		w.engine.Close()
	})
}

// kill leaves the goroutines to wind down, but nothing that they do gets out.
func (w *worker) kill() {
	w.link.kill()
	w.stop()
}
