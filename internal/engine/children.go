package engine

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/drain"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/partition"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/session"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file has the work of the detector's children. A reader runs until its work
// is done, its pipeline halts or its context ends, and first finishes what it has begun.

// A Host is the workflow that runs a partition's reader.
type Host interface {
	partition.Host
	// MakeWay closes the channel of Yield.
	MakeWay()
}

func (e *Engine) read(
	ctx context.Context, ref protocol.Ref, run func(context.Context, *session.Session) (protocol.PartitionResult, error),
) (protocol.PartitionResult, error) {
	s, err := e.acquire(ctx, ref)
	_, refused := errors.AsType[*session.Refusal](err)
	switch {
	case refused: // a wait is tried again sooner than a failure
		return protocol.PartitionResult{Outcome: protocol.Waiting, Detail: err.Error()}, nil
	case errors.Is(err, session.ErrHalted):
		return protocol.PartitionResult{Outcome: protocol.Halted}, nil
	case err != nil && ctx.Err() != nil:
		return protocol.PartitionResult{Outcome: protocol.Again}, nil
	case err != nil:
		return protocol.PartitionResult{}, err
	}
	defer s.Release()
	reading, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(s.Context(), stop)()
	result, err := run(reading, s)
	if errors.Is(err, metadata.ErrSuperseded) { // the next attempt serves the new term or span
		s.End()
	}
	if err != nil && (reading.Err() != nil || s.Context().Err() != nil) {
		return protocol.PartitionResult{Outcome: protocol.Again}, nil
	}
	return result, err
}

// StreamPartition reads a partition that has a workflow to itself.
func (e *Engine) StreamPartition(ctx context.Context, in protocol.PartitionInput, host Host) (protocol.PartitionResult, error) {
	return e.read(ctx, in.Ref, func(ctx context.Context, s *session.Session) (protocol.PartitionResult, error) {
		e.reading.Add(1)
		defer e.reading.Add(-1)
		go func() {
			for wait.Sleep(ctx, partition.TurnLength) == nil {
				if e.reading.Load() >= e.partitionSlots {
					host.MakeWay()
				}
			}
		}()
		return partition.Read(ctx, s, host, in.Partition)
	})
}

// StreamShard reads a shard's partitions. show is given a function that returns their least position.
func (e *Engine) StreamShard(ctx context.Context, in protocol.ShardInput, show func(floor func() time.Time)) (protocol.PartitionResult, error) {
	return e.read(ctx, in.Ref, func(ctx context.Context, s *session.Session) (protocol.PartitionResult, error) {
		show(func() time.Time { return s.Unclaimed.Floor(in.Shard) })
		return e.shards.Run(ctx, s, in.Shard)
	})
}

// ApplyQueues drains the pipeline's queues in bulk.
func (e *Engine) ApplyQueues(ctx context.Context, in protocol.ShardInput, admit keyqueue.Admit) (protocol.PartitionResult, error) {
	return e.read(ctx, in.Ref, func(ctx context.Context, s *session.Session) (protocol.PartitionResult, error) {
		return drain.Run(ctx, s, admit)
	})
}

// ApplyQueue writes the oldest changes of one key's queue.
func (e *Engine) ApplyQueue(ctx context.Context, in protocol.ApplyInput) (protocol.KeyResult, error) {
	s, err := e.acquire(ctx, in.Ref)
	if errors.Is(err, session.ErrHalted) {
		return protocol.KeyResult{Outcome: protocol.Halted}, nil
	} else if err != nil {
		return protocol.KeyResult{}, err
	}
	defer s.Release()
	if in.Idle {
		return protocol.KeyResult{Outcome: protocol.Waiting}, nil
	}
	// A write under way when the pipeline stops gets the time that a reader's does.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.Context(), func() { time.AfterFunc(lane.DrainTimeout, cancel) })()
	result, err := s.Queues.Release(ctx, in)
	if errors.Is(err, metadata.ErrSuperseded) {
		s.End()
	}
	switch {
	case err != nil && s.Context().Err() != nil:
		return protocol.KeyResult{Outcome: protocol.Again}, nil // the next attempt finds out why the session ended
	case result.Outcome == protocol.Finished && s.MayBeDone():
		s.WakeDetector()
	}
	return result, err
}
