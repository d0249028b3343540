package monitor

import (
	"context"
	"slices"
	"sync"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/supervisor"
)

// freeShards ends the attempts of shards whose workers have fallen silent.
func (w *watch) freeShards(ctx context.Context) {
	pool := w.monitor.pool
	store, err := pool.Stores.Get(ctx, w.ref.Metadata)
	if err != nil {
		return
	}
	shards, at, err := store.Shards(ctx, w.ref.Pipeline)
	if err != nil {
		return
	}
	silent := slices.Clone(w.suspects)
	for _, shard := range shards {
		silent = slices.DeleteFunc(silent, func(n int64) bool { return n == shard.Number })
		if !supervisor.IsAtWork(w.pipeline, shard, at) && (shard.Lease != 0 || slices.Contains(w.suspects, shard.Number)) {
			silent = append(silent, shard.Number)
		}
	}
	w.suspects = nil
	var ending sync.WaitGroup
	for _, shard := range silent {
		ending.Go(func() {
			// After a failure the next look tries again, and Temporal's heartbeat timeout stands behind both.
			if ended, _ := pool.Workflows.EndSilentAttempt(ctx, pool.Worker, w.pipeline, shard); ended {
				w.logger.Warn("a shard's worker has fallen silent, so it goes to another", "workflow", protocol.ShardWorkflowID(w.ref.Pipeline, shard))
			}
		})
	}
	ending.Wait()
}
