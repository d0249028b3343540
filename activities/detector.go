package activities

import (
	"context"
	"errors"
	"time"

	commonpb "go.temporal.io/api/common/v1"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/preflight"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/status"
	"github.com/tideline-cdc/tideline/internal/supervisor"
)

// stepTimeout ends a step that Spanner's client would retry for ever, so that
// the detector can report an outage.
const stepTimeout = 20 * time.Second

// windDownTimeout is how long a stop waits for the children to close.
const windDownTimeout = lane.DrainTimeout + 5*time.Second

func (a *activities) registerSteps(w worker.ActivityRegistry) {
	itself, ofGroup := func(t protocol.Term) protocol.Term { return t }, func(in protocol.GroupInput) protocol.Term { return in.Term }
	register(a, w, protocol.BeginEpoch, a.beginEpoch)
	register(a, w, protocol.FetchLastOrder, a.fetchLastOrder)
	register(a, w, protocol.FetchWatermark, onStore(a, a.fetchWatermark, itself))
	register(a, w, protocol.PublishWatermark, onStore(a, publishWatermark, func(in protocol.PublishInput) protocol.Term { return in.Term }))
	register(a, w, protocol.FetchPartitions, onStore(a, fetchPartitions, func(in protocol.FetchInput) protocol.Term { return in.Term }))
	register(a, w, protocol.MarkScheduled, onStore(a, markScheduled, ofGroup))
	register(a, w, protocol.ClaimGroup, onStore(a, claimGroup, ofGroup))
	register(a, w, protocol.FindOrphans, onStore(a, a.findOrphans, func(in protocol.OrphanInput) protocol.Term { return in.Term }))
	register(a, w, protocol.CompletePipeline, onStore(a, a.completePipeline, itself))
	register(a, w, protocol.SetPipelineState, onStore(a, a.setPipelineState, func(in protocol.StateInput) protocol.Term { return in.Term }))
}

// A step is one of the detector's activities, given its store and its term.
type step[In, Out any] func(context.Context, *metadata.Store, metadata.Term, In) (Out, error)

func onStore[In, Out any](a *activities, run step[In, Out], termOf func(In) protocol.Term) func(context.Context, In) (Out, error) {
	return func(ctx context.Context, in In) (out Out, err error) {
		ctx, cancel := context.WithTimeout(ctx, stepTimeout)
		defer cancel()
		term := termOf(in)
		a.monitor.Watch(term.Ref, activity.GetInfo(ctx).Namespace)
		store, err := a.pool.Store(ctx, term.Metadata)
		if err != nil {
			return out, err
		}
		return run(ctx, store, metadata.Term{Pipeline: term.Pipeline, Epoch: term.Epoch, Owner: term.Owner}, in)
	}
}

func (a *activities) beginEpoch(ctx context.Context, in protocol.BeginInput) (protocol.Began, error) {
	began, err := preflight.Begin(ctx, a.pool.Workflows, in, a.sinksOn(activity.GetInfo(ctx).TaskQueue), a.pool.AwaitStore)
	if err != nil {
		return protocol.Began{}, err
	}
	p := began.Pipeline
	ref := supervisor.RefOf(p)
	a.pool.End(ref)
	return protocol.Began{
		Term: protocol.Term{Ref: ref, Epoch: p.Epoch, Owner: p.Owner}, ResumeDuration: p.Settings.ResumeDuration, Cursor: p.Cursor,
		Warnings: began.Warnings,
	}, nil
}

func (a *activities) fetchLastOrder(ctx context.Context, _ protocol.Term) (protocol.State, error) {
	info := activity.GetInfo(ctx)
	run := &commonpb.WorkflowExecution{WorkflowId: info.WorkflowExecution.ID, RunId: info.WorkflowExecution.RunID}
	return a.pool.Workflows.LastOrder(ctx, info.Namespace, run, false)
}

func ownSurvey(ctx context.Context, store *metadata.Store, term metadata.Term) (*metadata.Survey, error) {
	survey, err := store.Survey(ctx, term.Pipeline)
	if errors.Is(err, metadata.ErrNotFound) || err == nil && survey.Pipeline.Term != term {
		return nil, metadata.ErrSuperseded
	}
	return survey, err
}

func (a *activities) fetchWatermark(ctx context.Context, store *metadata.Store, term metadata.Term, in protocol.Term) (protocol.Survey, error) {
	survey, err := ownSurvey(ctx, store, term)
	if err != nil {
		return protocol.Survey{}, err
	}
	if err := store.KeepSkip(ctx, survey); err != nil {
		return protocol.Survey{}, err
	}
	status := status.Of(survey)
	a.monitor.Observe(in.Ref, status)
	return protocol.Survey{
		Status: status, Done: survey.Done(),
		Publish:    status.Watermark.After(survey.Pipeline.Watermark),
		Prune:      survey.Prunable(),
		Suspects:   supervisor.FindSuspects(survey, false).Any(),
		AllClaimed: survey.AllClaimed(),
	}, nil
}

func publishWatermark(ctx context.Context, store *metadata.Store, term metadata.Term, in protocol.PublishInput) (struct{}, error) {
	if err := store.Publish(ctx, term, in.Watermark); err != nil || !in.Prune {
		return struct{}{}, err
	}
	survey, err := ownSurvey(ctx, store, term)
	if err != nil {
		return struct{}{}, err
	}
	return struct{}{}, store.Prune(ctx, survey)
}

func fetchPartitions(ctx context.Context, store *metadata.Store, term metadata.Term, in protocol.FetchInput) (groups []protocol.Group, err error) {
	survey, err := ownSurvey(ctx, store, term)
	if err != nil {
		return nil, err
	}
	// A shard that is at work finds its partitions by itself.
	p, called := survey.Pipeline, make(map[int64]bool)
	for _, shard := range survey.Shards {
		called[shard.Number] = supervisor.IsAtWork(p, shard, survey.At)
	}
	for _, stored := range survey.Groups(in.After) {
		if in.Budget <= 0 {
			break
		}
		group := protocol.Group{CreatedAt: stored.CreatedAt, Size: len(stored.Unfinished)}
		for _, row := range stored.Unfinished {
			if shard := p.ShardOf(row.ID); p.NeedsShard(row) && !called[shard] {
				group.Shards, called[shard] = append(group.Shards, shard), true
			} else if !p.NeedsShard(row) && len(group.Partitions) < in.Budget {
				group.Partitions = append(group.Partitions, row.ID)
			}
		}
		groups, in.Budget = append(groups, group), in.Budget-max(len(group.Partitions), 1)
	}
	return groups, nil
}

func markScheduled(ctx context.Context, store *metadata.Store, term metadata.Term, in protocol.GroupInput) (struct{}, error) {
	ids := in.Group.Partitions
	if in.Group.Size > len(ids) { // the payload holds at most a page, and the group is marked whole
		loose, err := store.Loose(ctx, term.Pipeline)
		if err != nil {
			return struct{}{}, err
		}
		ids = nil
		for _, row := range loose {
			if row.CreatedAt.Equal(in.Group.CreatedAt) {
				ids = append(ids, row.ID)
			}
		}
	}
	return struct{}{}, store.MarkScheduled(ctx, term, ids)
}

// claimGroup returns false if the claim is refused.
func claimGroup(ctx context.Context, store *metadata.Store, term metadata.Term, in protocol.GroupInput) (bool, error) {
	err := store.Claim(ctx, term, in.Group.CreatedAt)
	if errors.Is(err, metadata.ErrSuperseded) {
		return false, nil
	}
	return err == nil, err
}

func (a *activities) findOrphans(ctx context.Context, store *metadata.Store, term metadata.Term, in protocol.OrphanInput) (protocol.Orphans, error) {
	survey, err := ownSurvey(ctx, store, term)
	if err != nil {
		return protocol.Orphans{}, err
	}
	return a.pool.Workflows.FindOrphans(ctx, supervisor.FindSuspects(survey, in.All), in.Budget)
}

// completePipeline returns nil if there is more to read after all.
func (a *activities) completePipeline(ctx context.Context, store *metadata.Store, term metadata.Term, in protocol.Term) (*protocol.Summary, error) {
	survey, err := store.Complete(ctx, term)
	if err != nil {
		return nil, err
	}
	a.pool.End(in.Ref)
	if survey.Pipeline.State != metadata.Completed {
		return nil, nil
	}
	status := status.Of(survey)
	a.monitor.Observe(in.Ref, status)
	return &protocol.Summary{
		Pipeline: term.Pipeline, Watermark: survey.Pipeline.Watermark,
		Partitions: status.Partitions.Finished, Changes: status.Changes, DeadLetters: status.DeadLetters,
	}, nil
}

var storedStates = map[protocol.State]metadata.PipelineState{
	protocol.Running: metadata.Running, protocol.Paused: metadata.Paused, protocol.Stopped: metadata.Stopped,
}

func (a *activities) setPipelineState(ctx context.Context, store *metadata.Store, term metadata.Term, in protocol.StateInput) (struct{}, error) {
	if err := store.SetState(ctx, term, storedStates[in.State]); err != nil || in.State == protocol.Running {
		return struct{}{}, err
	}
	a.pool.End(in.Term.Ref)
	survey, err := ownSurvey(ctx, store, term)
	if err != nil {
		return struct{}{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, windDownTimeout)
	defer cancel()
	a.pool.Workflows.WindDown(ctx, survey)
	return struct{}{}, nil
}
