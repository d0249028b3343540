package activity

import (
	"context"

	commonpb "go.temporal.io/api/common/v1"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/worker"

	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// registerSteps registers the detector's activities. Those of its pass are in internal/engine/detector.go.
func (a *activities) registerSteps(w worker.ActivityRegistry) {
	register(a, w, protocol.BeginEpoch, a.beginEpoch)
	register(a, w, protocol.FetchLastOrder, a.fetchLastOrder)
	register(a, w, protocol.FetchWatermark, a.engine.FetchWatermark)
	register(a, w, protocol.PublishWatermark, a.engine.PublishWatermark)
	register(a, w, protocol.FetchPartitions, a.engine.FetchPartitions)
	register(a, w, protocol.MarkScheduled, a.engine.MarkScheduled)
	register(a, w, protocol.ClaimGroup, a.engine.ClaimGroup)
	register(a, w, protocol.FindOrphans, a.engine.FindOrphans)
	register(a, w, protocol.CompletePipeline, a.engine.CompletePipeline)
	register(a, w, protocol.SetPipelineState, a.engine.SetPipelineState)
}

func (a *activities) beginEpoch(ctx context.Context, in protocol.BeginInput) (protocol.Began, error) {
	sinks := a.sinksOn(activity.GetInfo(ctx).TaskQueue)
	checked, err := preflight.Begin(ctx, a.workflows, in, sinks, a.engine.Stores().Await)
	if err != nil {
		return protocol.Began{}, err
	}
	began := a.engine.Began(checked.Pipeline)
	began.Warnings = checked.Warnings
	return began, nil
}

func (a *activities) fetchLastOrder(ctx context.Context, _ protocol.Term) (protocol.State, error) {
	info := activity.GetInfo(ctx)
	run := &commonpb.WorkflowExecution{WorkflowId: info.WorkflowExecution.ID, RunId: info.WorkflowExecution.RunID}
	return a.workflows.LastOrder(ctx, info.Namespace, run, false)
}
