package engine

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file has the I/O of the detector's pass, in the order of its steps.

// windDownTimeout is how long a stop waits for the children to close.
const windDownTimeout = lane.DrainTimeout + 5*time.Second

// A step is one call of the detector's, on its store and under its term.
type step struct {
	store *metadata.Store
	term  metadata.Term
}

func runStep[Out any](
	ctx context.Context, e *Engine, term protocol.Term, run func(context.Context, step) (Out, error),
) (out Out, err error) {
	ctx, cancel := context.WithTimeout(ctx, StepTimeout)
	defer cancel()
	e.monitor.Watch(term.Ref)
	if err := e.checkFit(term.Ref); err != nil {
		return out, err
	}
	store, err := e.stores.Get(ctx, term.Metadata)
	if err != nil {
		return out, e.excuse(err)
	}
	return run(ctx, step{store, metadata.Term{Pipeline: term.Pipeline, Epoch: term.Epoch, Owner: term.Owner}})
}

func (s step) survey(ctx context.Context) (*metadata.Survey, error) {
	survey, err := s.store.Survey(ctx, s.term.Pipeline)
	if errors.Is(err, metadata.ErrNotFound) || err == nil && survey.Pipeline.Term != s.term {
		return nil, metadata.ErrSuperseded
	}
	return survey, err
}

// FetchWatermark returns the pipeline's status, and which further steps have work.
func (e *Engine) FetchWatermark(ctx context.Context, in protocol.Term) (protocol.Survey, error) {
	return runStep(ctx, e, in, func(ctx context.Context, s step) (protocol.Survey, error) {
		survey, err := s.survey(ctx)
		if err != nil {
			return protocol.Survey{}, err
		}
		if err := s.store.KeepSkip(ctx, survey); err != nil {
			return protocol.Survey{}, err
		}
		verdict := status.Of(survey)
		e.monitor.Observe(in.Ref, verdict)
		return protocol.Survey{
			Status:     verdict,
			Done:       survey.Done(),
			Publish:    verdict.Watermark.After(survey.Pipeline.Watermark),
			Prune:      survey.Prunable(),
			Suspects:   supervisor.FindSuspects(survey, false).Any(),
			AllClaimed: survey.AllClaimed(),
		}, nil
	})
}

// CompletePipeline returns nil if there is more to read after all.
func (e *Engine) CompletePipeline(ctx context.Context, in protocol.Term) (*protocol.Summary, error) {
	return runStep(ctx, e, in, func(ctx context.Context, s step) (*protocol.Summary, error) {
		if err := e.sendLastWatermark(ctx, s, in.Ref); err != nil {
			return nil, err
		}
		survey, err := s.store.Complete(ctx, s.term)
		if err != nil {
			return nil, err
		}
		e.end(in.Ref)
		if survey.Pipeline.State != metadata.Completed {
			return nil, nil
		}
		verdict := status.Of(survey)
		e.monitor.Observe(in.Ref, verdict)
		return &protocol.Summary{
			Pipeline: in.Pipeline, Watermark: survey.Pipeline.Watermark,
			Partitions: verdict.Partitions.Finished, Changes: verdict.Changes, DeadLetters: verdict.DeadLetters,
		}, nil
	})
}

// PublishWatermark also removes finished partitions' rows, if it is asked to.
func (e *Engine) PublishWatermark(ctx context.Context, in protocol.PublishInput) (struct{}, error) {
	return runStep(ctx, e, in.Term, func(ctx context.Context, s step) (none struct{}, err error) {
		if err := s.store.Publish(ctx, s.term, in.Watermark); err != nil || !in.Prune {
			return none, err
		}
		survey, err := s.survey(ctx)
		if err != nil {
			return none, err
		}
		return none, s.store.Prune(ctx, survey)
	})
}

// FetchPartitions returns the groups that were created after the cursor, as far as the budget goes.
func (e *Engine) FetchPartitions(ctx context.Context, in protocol.FetchInput) ([]protocol.Group, error) {
	return runStep(ctx, e, in.Term, func(ctx context.Context, s step) ([]protocol.Group, error) {
		survey, err := s.survey(ctx)
		if err != nil {
			return nil, err
		}
		return groupsOf(survey, in.After, in.Budget), nil
	})
}

func groupsOf(survey *metadata.Survey, after time.Time, budget int) (groups []protocol.Group) {
	// A shard that is at work finds its partitions by itself.
	p, called := survey.Pipeline, make(map[int64]bool)
	for _, shard := range survey.Shards {
		called[shard.Number] = shard.IsAtWork(p, survey.At)
	}
	stored := survey.Groups(after)
	for _, from := range stored[:min(len(stored), max(budget, 0))] {
		group := protocol.Group{CreatedAt: from.CreatedAt, Size: len(from.Unfinished)}
		for _, shard := range shardsFor(p, from) {
			if !called[shard] {
				group.Shards = append(group.Shards, shard)
				called[shard] = true
			}
		}
		groups = append(groups, group)
	}
	return groups
}

// shardsFor returns all shards for the root. Its children come at once, and
// Temporal would keep them waiting a second for the next round.
func shardsFor(p *metadata.Pipeline, group metadata.Group) (shards []int64) {
	for _, row := range group.Unfinished {
		shards = append(shards, p.ShardOf(row.ID))
		if row.ID == metadata.RootID {
			for shard := range int64(p.ShardCount()) {
				shards = append(shards, shard)
			}
		}
	}
	return shards
}

// MarkScheduled lets shards take the group's partitions.
func (e *Engine) MarkScheduled(ctx context.Context, in protocol.GroupInput) (struct{}, error) {
	return runStep(ctx, e, in.Term, func(ctx context.Context, s step) (none struct{}, err error) {
		err = s.store.MarkScheduled(ctx, s.term, in.Group.CreatedAt)
		if p := e.live(in.Term.Ref); p != nil {
			p.runner.LookForPartitions()
		}
		return none, err
	})
}

// ClaimGroup returns false if the claim is refused.
func (e *Engine) ClaimGroup(ctx context.Context, in protocol.GroupInput) (bool, error) {
	return runStep(ctx, e, in.Term, func(ctx context.Context, s step) (bool, error) {
		err := s.store.Claim(ctx, s.term, in.Group.CreatedAt)
		if errors.Is(err, metadata.ErrSuperseded) {
			return false, nil
		}
		return err == nil, err
	})
}

// FindOrphans returns the work that has no running workflow.
func (e *Engine) FindOrphans(ctx context.Context, in protocol.OrphanInput) (protocol.Orphans, error) {
	return runStep(ctx, e, in.Term, func(ctx context.Context, s step) (protocol.Orphans, error) {
		survey, err := s.survey(ctx)
		if err != nil {
			return protocol.Orphans{}, err
		}
		return supervisor.FindOrphans(ctx, e.config.Launcher, supervisor.FindSuspects(survey, in.All), in.Budget)
	})
}

var storedStates = map[protocol.State]metadata.PipelineState{
	protocol.Running: metadata.Running, protocol.Paused: metadata.Paused, protocol.Stopped: metadata.Stopped,
}

// SetPipelineState records a resume, a pause or a stop. After the last two it waits
// for the pipeline's children to close.
func (e *Engine) SetPipelineState(ctx context.Context, in protocol.StateInput) (struct{}, error) {
	return runStep(ctx, e, in.Term, func(ctx context.Context, s step) (none struct{}, err error) {
		if err := s.store.SetState(ctx, s.term, storedStates[in.State]); err != nil || in.State == protocol.Running {
			return none, err
		}
		e.end(in.Term.Ref)
		survey, err := s.survey(ctx)
		if err != nil {
			return none, err
		}
		ctx, cancel := context.WithTimeout(ctx, windDownTimeout)
		defer cancel()
		supervisor.WindDown(ctx, e.config.Launcher, survey)
		return none, nil
	})
}
