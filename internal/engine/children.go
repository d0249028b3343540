package engine

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file has the work of the detector's descendants.

// RunShard reads a shard's partitions, or drains the queues, or keeps the replica. It
// runs until its work is done, its pipeline halts or ctx ends, and first finishes what it has begun.
func (e *Engine) RunShard(ctx context.Context, in protocol.ShardInput) (result protocol.PartitionResult, err error) {
	p, err := e.acquire(ctx, in.Ref)
	switch {
	case errors.Is(err, errHalted):
		return protocol.PartitionResult{Outcome: protocol.Halted}, nil
	case err != nil && ctx.Err() != nil:
		return protocol.PartitionResult{Outcome: protocol.Again}, nil
	case err != nil:
		return result, err
	}
	defer p.release()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(p.ctx, stop)()

	if in.Excuse != nil && in.Excuse.Worker != e.config.Worker {
		p.noteExcuse(ctx, *in.Excuse)
		e.balancer.TakeBack(p.queues.Pipeline.Term, in.Shard)
	}
	switch {
	case in.Shard == protocol.DrainerShard:
		result, err = p.runner.RunDrainer(ctx)
	case in.Shard == protocol.AuditShard && p.keep != nil:
		err = p.keep(ctx)
	default:
		result, err = p.runner.RunShard(ctx, in.Shard)
	}
	if p.hasEndedBy(err) || err != nil && ctx.Err() != nil {
		return protocol.PartitionResult{Outcome: protocol.Again}, nil
	}
	return result, err
}

// ApplyQueue writes the oldest changes of one key's queue.
func (e *Engine) ApplyQueue(ctx context.Context, in protocol.ApplyInput) (protocol.KeyResult, error) {
	p, err := e.acquire(ctx, in.Ref)
	if errors.Is(err, errHalted) {
		return protocol.KeyResult{Outcome: protocol.Halted}, nil
	} else if err != nil {
		return protocol.KeyResult{}, err
	}
	defer p.release()
	if in.Idle {
		return protocol.KeyResult{Outcome: protocol.Waiting}, nil
	}
	// A write under way when the pipeline stops gets the time that a shard's does.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.ctx, func() { time.AfterFunc(lane.DrainTimeout, cancel) })()
	result, err := p.queues.Release(ctx, in)
	if p.hasEndedBy(err) {
		return protocol.KeyResult{Outcome: protocol.Again}, nil
	}
	return result, err
}

// hasEndedBy reports whether an activity's error comes of the end of its term or its span.
// The next attempt then serves the new one, or finds that there is none.
func (p *pipeline) hasEndedBy(err error) bool {
	if errors.Is(err, metadata.ErrSuperseded) {
		p.end()
	}
	return err != nil && p.ctx.Err() != nil
}
