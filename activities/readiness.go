package activities

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"
)

// firstLookTimeout bounds the look for metadata databases. One that does not
// answer must not keep a worker from the pipelines of the others.
const firstLookTimeout = 20 * time.Second

// readiness returns a check that fails until the tables of the task queue's running
// pipelines are of this build's version. It looks for them before any task comes: a
// rollout ends an old worker as soon as a new one is ready.
func (a *activities) readiness(taskQueue string) func(context.Context) error {
	looked := make(chan struct{})
	go func() {
		defer close(looked)
		a.openRunningStores(taskQueue)
	}()
	return func(ctx context.Context) error {
		select {
		case <-looked:
			return a.engine.Stores().Check(ctx)
		case <-ctx.Done():
			return errors.New("looking at the metadata databases")
		}
	}
}

func (a *activities) openRunningStores(taskQueue string) {
	ctx, cancel := context.WithTimeout(context.Background(), firstLookTimeout)
	defer cancel()
	databases, err := a.workflows.MetadataDatabases(ctx, taskQueue)
	if err != nil {
		slog.Warn("cannot list the running pipelines, so their metadata is checked when their first tasks come",
			"error", err)
	}
	var opening sync.WaitGroup
	for _, database := range databases {
		opening.Go(func() {
			_, _ = a.engine.Stores().Get(ctx, database) // the pipeline's own tasks report a failure
		})
	}
	opening.Wait()
}
