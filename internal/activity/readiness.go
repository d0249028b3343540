package activity

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"
)

// firstLookTimeout bounds the look at the metadata databases. One that has not
// answered by then is in an outage.
const firstLookTimeout = 20 * time.Second

// readiness returns a check that fails unless the worker can read the metadata of the task
// queue's running pipelines, in this build's version. It looks before any task comes: a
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
			return cmp.Or(a.engine.Stores().Check(ctx), a.engine.Monitor().Check())
		case <-ctx.Done():
			return errors.New("looking at the metadata databases")
		}
	}
}

func (a *activities) openRunningStores(taskQueue string) {
	ctx, cancel := context.WithTimeout(context.Background(), firstLookTimeout)
	defer cancel()
	pipelines, err := a.workflows.Pipelines(ctx, taskQueue)
	if err != nil {
		slog.Warn("cannot list the running pipelines, so their metadata is checked when their first tasks come",
			"error", err)
	}
	var opening sync.WaitGroup
	for _, ref := range pipelines {
		opening.Go(func() {
			_, err := a.engine.Stores().Get(ctx, ref.Metadata)
			if err != nil {
				a.engine.Monitor().WatchInOutage(ref, err)
			}
		})
	}
	opening.Wait()
}
