package simulation

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/monitor"
	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// A worker is one life of a worker process.
type worker struct {
	world  *world
	name   string
	link   *link
	engine *engine.Engine
	// running ends when the process is told to stop, or is killed.
	running    context.Context
	end        context.CancelFunc
	activities sync.WaitGroup
}

func (w *world) startWorker() *worker {
	running, end := context.WithCancel(context.Background())
	name := fmt.Sprint("worker", w.lives.Add(1))
	n := &worker{world: w, name: name, link: newLink(w.dice), running: running, end: end}
	openStore := func(context.Context, string, func()) (*metadata.Store, error) {
		return metadata.New(distantStore{n}), nil
	}
	connect := func(_ context.Context, call engine.Call) (engine.Connection, error) { return w.connect(n, call), nil }
	n.engine = engine.New(engine.Config{
		Worker: n.name, Launcher: launcher{n}, OpenStore: openStore, Connect: connect, ReadSlots: w.plan.slots,
		NewReviewer: func() monitor.Reviewer { return w.newReviewer(n) },
		Metrics:     w.metrics, Logger: slog.New(slog.NewTextHandler(workerLog{w.trace, n.name}, nil)),
	})
	w.trace.add(n.name, "starts")
	w.temporal.join(n)
	return n
}

func (w *worker) connect(call engine.Call) engine.Connection {
	s := shape.New(call.Pipeline.Settings.Source, nil)
	return engine.Connection{
		Source: modelSource{w, s}, Stream: distantStream{w}, Close: func() {},
		Shape: func(_ context.Context, changes []rowcodec.Change) ([]rowcodec.Change, error) {
			return s.Apply(changes, false)
		},
		OpenSink: func(context.Context, sink.Hooks) (tideline.Sink, error) {
			if call.Pipeline.Settings.Sink.FlushInterval > 0 {
				return &bufferedSink{distantSink: distantSink{w}}, nil
			}
			return distantSink{w}, nil
		},
	}
}

// stop is SIGTERM: the worker takes no more tasks, and finishes those that it has.
func (w *worker) stop() {
	polled := w.world.temporal.leave(w)
	if !polled {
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
