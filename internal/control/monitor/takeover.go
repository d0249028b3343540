package monitor

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// freeShards ends the attempts of shards whose workers have fallen silent.
//
// While the metadata database stalls, every shard looks silent. So a worker first makes a
// commit of its own. Once one has failed or been slow, it gives the others a whole
// failoverTimeout from its next good one.
func (w *watch) freeShards(ctx context.Context, store *metadata.Store) {
	failover := time.Duration(w.pipeline.Settings.FailoverTimeout)
	probing, cancel := context.WithTimeout(ctx, failover/2)
	defer cancel()
	silent, err := w.silentShards(probing, store)
	if err == nil && len(silent) > 0 {
		err = store.UpdateNotes(probing, w.pipeline.Term, func(*metadata.Notes) {})
	}
	if err == nil && w.stalled {
		w.patientUntil = time.Now().Add(failover)
	}
	w.stalled = err != nil
	if w.stalled || time.Now().Before(w.patientUntil) {
		return
	}

	ctx, cancel = context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var ending sync.WaitGroup
	for _, shard := range silent {
		ending.Go(func() {
			// After a failure the next look tries again, and Temporal's heartbeat timeout stands behind both.
			if ended, _ := w.Launcher.EndSilentAttempt(ctx, w.Worker, w.pipeline, shard); ended {
				id := protocol.ShardWorkflowID(w.ref.Pipeline, shard)
				w.logger.Warn("a shard's worker has fallen silent, so it goes to another", "workflow", id)
			}
		})
	}
	ending.Wait()
}

// silentShards returns those whose leases have run out, and the suspects that have none.
func (w *watch) silentShards(ctx context.Context, store *metadata.Store) ([]int64, error) {
	shards, at, err := store.Shards(ctx, w.ref.Pipeline)
	silent := w.suspects
	w.suspects = nil
	for _, shard := range shards {
		suspect := slices.Contains(silent, shard.Number)
		silent = slices.DeleteFunc(silent, func(n int64) bool { return n == shard.Number })
		if !shard.IsAtWork(w.pipeline, at) && (shard.Lease != 0 || suspect) {
			silent = append(silent, shard.Number)
		}
	}
	return silent, err
}
