package engine

import (
	"context"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file keeps a worker that cannot serve a pipeline from delaying those that can.
// It answers each activity at once with an excuse, and the workflow offers that to
// another. Whoever gets a shard in this way stores the excuse, for status and the balancers.

func (e *Engine) excuse(reason error) error {
	return &protocol.Excuse{Worker: e.config.Worker, Reason: reason.Error()}
}

// checkFit returns an excuse while this worker cannot read the pipeline's metadata.
func (e *Engine) checkFit(ref protocol.Ref) error {
	if err := e.monitor.Outage(ref); err != nil {
		return e.excuse(err)
	}
	return nil
}

func (p *pipeline) noteExcuse(ctx context.Context, excuse protocol.Excuse) {
	ctx, cancel := context.WithTimeout(ctx, statePoll)
	defer cancel()
	// After a failure the worker is offered another shard, and gives its excuse again.
	_ = p.queues.Store.UpdateNotes(ctx, p.queues.Pipeline.Term, func(n *metadata.Notes) {
		n.AddExcuse(excuse.Worker, excuse.Reason, time.Now())
	})
}

// withoutExcused removes the workers that are not to be offered a shard for now.
func (p *pipeline) withoutExcused(workers []string) []string {
	excuses := p.currentNotes().Excuses
	return slices.DeleteFunc(workers, func(worker string) bool {
		return time.Since(excuses[worker].At) < metadata.ExcusedFor
	})
}
