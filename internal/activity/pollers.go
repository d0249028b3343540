package activity

import (
	"crypto/rand"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// pollers are the workers of the task queues that go with the user's own.
type pollers struct {
	activities *activities
	// identity tells this worker from others on its host, and from its earlier lives.
	identity string

	mu      sync.Mutex
	served  map[string]bool
	workers []worker.Worker
	stopped bool
	space   string
}

func newPollers(a *activities) *pollers {
	host, _ := os.Hostname() // the rest is unique by itself
	return &pollers{
		activities: a,
		identity:   fmt.Sprintf("%d@%s@%.6s", os.Getpid(), host, strings.ToLower(rand.Text())),
		served:     make(map[string]bool),
	}
}

// learn follows the task queue of a detector that this worker serves, whatever
// Options.TaskQueue said. Its partitions would otherwise wait for ever.
func (p *pollers) learn(info activity.Info) {
	p.mu.Lock()
	p.space = info.Namespace
	p.mu.Unlock()
	if info.WorkflowType == nil || info.WorkflowType.Name != protocol.DetectPartitions {
		return
	}
	if err := p.start(info.TaskQueue); err != nil {
		slog.Error("cannot poll for a pipeline's partitions", "taskQueue", info.TaskQueue, "error", err)
	}
}

func (p *pollers) namespace() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.space
}

func (p *pollers) start(taskQueue string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.served[taskQueue] || p.stopped {
		return nil
	}
	a := p.activities
	// Few pollers, since each open poll of a worker that freezes swallows a task.
	on := func(queue string) worker.Worker {
		return worker.New(a.client, queue, worker.Options{
			Identity: p.identity, DisableWorkflowWorker: true, WorkerStopTimeout: lane.DrainTimeout + 5*time.Second,
			MaxConcurrentActivityExecutionSize: 1000, MaxConcurrentActivityTaskPollers: 2,
		})
	}
	reads, shards := on(protocol.ReadQueue(taskQueue)), on(protocol.ShardQueue(taskQueue))
	retries := on(protocol.RetryQueue(taskQueue))
	register(a, reads, protocol.StreamPartition, a.handOverPartition)
	register(a, shards, protocol.StreamShard, a.runShard)
	register(a, shards, protocol.ApplyQueues, a.runShard)
	register(a, shards, protocol.KeepReplica, a.runShard)
	register(a, retries, protocol.ApplyQueue, a.applyQueue)
	for _, w := range []worker.Worker{reads, shards, retries} {
		if err := w.Start(); err != nil {
			return fmt.Errorf("start the workers for partition reads: %w", err)
		}
		p.workers = append(p.workers, w)
	}
	p.served[taskQueue] = true
	return nil
}

func (p *pollers) stop() {
	p.mu.Lock()
	workers := p.workers
	p.workers, p.stopped = nil, true
	p.mu.Unlock()
	var stopping sync.WaitGroup
	for _, w := range workers {
		stopping.Go(w.Stop)
	}
	stopping.Wait()
}
