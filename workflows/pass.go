package workflows

import (
	"errors"
	"fmt"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

var errClaimRefused = errors.New("the claim was refused")

// pass looks at the pipeline once, and starts what needs starting. It returns
// a summary if the pipeline is complete. Only a round's first pass supervises.
func (d *detector) pass(ctx workflow.Context, first bool) (*protocol.Summary, error) {
	survey, err := d.fetchWatermark(ctx)
	if err != nil {
		return nil, err
	}
	if err := d.obeyOrders(ctx); err != nil {
		return nil, err
	}
	if survey.Done {
		var summary *protocol.Summary
		if err := d.step(ctx, "Complete the pipeline", protocol.CompletePipeline, d.Term).Get(ctx, &summary); err != nil || summary != nil {
			return summary, err
		}
	}
	if err := d.publishWatermark(ctx, survey); err != nil || d.Pause {
		return nil, err
	}
	if d.Recheck || first && survey.Suspects {
		if err := d.supervise(ctx); err != nil {
			return nil, err
		}
	}
	if survey.AllClaimed && !survey.Done { // completing a leg can seed a new root
		return nil, nil
	}
	return nil, d.scheduleNew(ctx)
}

// scheduleNew schedules the partitions created after the cursor, as far as the round's budget goes.
func (d *detector) scheduleNew(ctx workflow.Context) error {
	var groups []protocol.Group
	input := protocol.FetchInput{Term: d.Term, After: d.Cursor, Budget: d.budget}
	if err := d.step(ctx, "Fetch new partitions", protocol.FetchPartitions, input).Get(ctx, &groups); err != nil {
		return err
	}
	for _, group := range groups { // oldest first
		if historyIsLong(ctx) {
			break
		}
		if err := d.schedule(ctx, group); err != nil {
			return err
		}
	}
	return nil
}

// step starts one of the detector's activities. Their inputs differ, and the
// SDK takes them untyped.
func (d *detector) step(ctx workflow.Context, summary, name string, input any) workflow.Future {
	return workflow.ExecuteActivity(workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		Summary:             summary,
		StartToCloseTimeout: time.Minute,
		HeartbeatTimeout:    time.Duration(d.Term.Failover),
		// A longer outage must reach the workflow, to be shown in its status.
		RetryPolicy: &temporal.RetryPolicy{MaximumAttempts: 2},
	}), name, input)
}

func (d *detector) fetchWatermark(ctx workflow.Context) (survey protocol.Survey, err error) {
	if err := d.step(ctx, "Fetch the watermark", protocol.FetchWatermark, d.Term).Get(ctx, &survey); err != nil {
		return survey, err
	}
	wasBehind := d.Trend.Behind
	d.Status = survey.Status
	d.Trend.observe(d.Status)
	if d.Trend.Behind && !wasBehind {
		workflow.GetLogger(ctx).Warn(fallingBehind)
	}
	// With several workers, none may know that it emptied the last queue.
	reading := d.Status.Partitions.Running + d.Status.Partitions.Waiting
	d.hurry = d.hurry || reading == 0 && d.Status.HeldKeys == 0 && !d.Pause
	return survey, nil
}

func (d *detector) publishWatermark(ctx workflow.Context, survey protocol.Survey) error {
	if !survey.Publish && !survey.Prune {
		return nil
	}
	input := protocol.PublishInput{Term: d.Term, Watermark: survey.Status.Watermark, Prune: survey.Prune}
	return d.step(ctx, "Publish watermark "+stamp(input.Watermark), protocol.PublishWatermark, input).Get(ctx, nil)
}

// obeyOrders pauses or resumes. A pause closes the children, as a stop does,
// and after a resume supervision starts them again.
func (d *detector) obeyOrders(ctx workflow.Context) error {
	d.receiveOrders()
	switch paused := d.Status.State == protocol.Paused; {
	case d.Pause && !paused:
		return d.setState(ctx, protocol.Paused)
	case !d.Pause && paused:
		d.Recheck = true
		return d.setState(ctx, protocol.Running)
	default:
		return nil
	}
}

func (d *detector) setState(ctx workflow.Context, state protocol.State) error {
	input := protocol.StateInput{Term: d.Term, State: state}
	if err := d.step(ctx, "Set the pipeline to "+string(state), protocol.SetPipelineState, input).Get(ctx, nil); err != nil {
		return err
	}
	d.Status.State = state
	return nil
}

// schedule marks, claims and starts one group. Whatever a crash or the budget
// leaves claimed but not started, supervision starts.
func (d *detector) schedule(ctx workflow.Context, group protocol.Group) error {
	input := protocol.GroupInput{Term: d.Term, Group: group}
	if err := d.step(ctx, "Mark "+count(group.Size, "partition")+" scheduled", protocol.MarkScheduled, input).Get(ctx, nil); err != nil {
		return err
	}
	var claimed bool
	if err := d.step(ctx, "Claim the group of "+stamp(group.CreatedAt), protocol.ClaimGroup, input).Get(ctx, &claimed); err != nil {
		return err
	}
	if !claimed {
		return errClaimRefused
	}
	d.Cursor = group.CreatedAt
	return d.startChildren(ctx, group.Partitions, nil)
}

// supervise gives a workflow to each unfinished partition and each queue that has none.
func (d *detector) supervise(ctx workflow.Context) error {
	var orphans protocol.Orphans
	input := protocol.OrphanInput{Term: d.Term, Budget: d.budget, All: d.Recheck}
	if err := d.step(ctx, "Find work without a workflow", protocol.FindOrphans, input).Get(ctx, &orphans); err != nil {
		return err
	}
	d.Recheck, d.hurry = false, d.hurry || orphans.More
	return d.startChildren(ctx, orphans.Partitions, orphans.Keys)
}

func (d *detector) startChildren(ctx workflow.Context, partitions []string, keys []protocol.Key) error {
	children := keyChildren(d.Term.Ref, keys)
	for _, id := range partitions {
		children = append(children, partitionChild(d.Term.Ref, id))
	}
	d.budget -= len(children)
	if err := ensureRunning(ctx, children); err != nil {
		return fmt.Errorf("start child workflows: %w", err)
	}
	return nil
}
