package workflows

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

const (
	// A local activity keeps the workflow from answering queries, so it must be brief.
	quickStepTimeout = 3 * time.Second
	slowStep         = 15 * time.Second
)

var errClaimRefused = errors.New("the claim was refused")

// pass looks at the pipeline once, and starts what needs starting. Its numbered
// steps are those of Apache Beam's DetectNewPartitionsAction. It returns a summary
// if the pipeline is complete.
func (d *detector) pass(ctx workflow.Context, supervising bool) (*protocol.Summary, error) {
	// 1. Fetch the least watermark of the unfinished partitions. If there are none, stop.
	survey, err := d.fetchWatermark(ctx)
	if err != nil {
		return nil, err
	}
	if err := d.obeyOrders(ctx); err != nil {
		return nil, err
	}
	if survey.Done {
		var summary *protocol.Summary
		if err := d.step(ctx, "Complete the pipeline", protocol.CompletePipeline, d.Term).Get(ctx,
			&summary); err != nil || summary != nil {
			return summary, err
		}
	}
	// 2. Publish it.
	if err := d.publishWatermark(ctx, survey); err != nil || d.Pause {
		return nil, err
	}
	var unsupervised error // does not keep new partitions from being scheduled
	if d.Recheck || supervising && survey.Suspects {
		unsupervised = d.supervise(ctx)
		if unsupervised != nil && d.release == firstRelease {
			return nil, unsupervised
		}
	}
	if survey.AllClaimed && !survey.Done { // completing a read span can seed a new root
		return nil, unsupervised
	}
	return nil, cmp.Or(d.scheduleNew(ctx), unsupervised)
}

// scheduleNew schedules the partitions created after the cursor, as far as the round's budget goes.
func (d *detector) scheduleNew(ctx workflow.Context) error {
	// 3. Fetch the partitions created after the cursor, grouped by their creation time.
	var groups []protocol.Group
	input := protocol.FetchInput{Term: d.Term, After: d.Cursor, Budget: d.budget}
	if err := d.step(ctx, "Fetch new partitions", protocol.FetchPartitions, input).Get(ctx, &groups); err != nil {
		return err
	}
	// 4. Schedule each group, oldest first.
	for _, group := range groups {
		if d.historyIsLong(ctx) {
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
func (d *detector) step(ctx workflow.Context, summary, name string, input any) offer {
	return offerActivity(ctx, workflow.ActivityOptions{
		Summary:             summary,
		StartToCloseTimeout: time.Minute,
		HeartbeatTimeout:    time.Duration(d.Term.Failover),
		// A longer outage must reach the workflow, to be shown in its status.
		RetryPolicy: &temporal.RetryPolicy{MaximumAttempts: 2},
	}, name, input)
}

// quickStep is step for those of every pass. While all is quiet it is a local
// activity, which takes one event of the history and not six.
func (d *detector) quickStep(ctx workflow.Context, summary, name string, input, result any) error {
	if d.quiet {
		err := workflow.ExecuteLocalActivity(workflow.WithLocalActivityOptions(ctx, workflow.LocalActivityOptions{
			Summary:             summary,
			StartToCloseTimeout: quickStepTimeout,
			RetryPolicy:         &temporal.RetryPolicy{MaximumAttempts: 1},
		}), name, input).Get(ctx, result)
		d.quiet = err == nil
		if d.quiet {
			return nil
		}
	}
	step := d.step(ctx, summary, name, input)
	if d.release != firstRelease { // an outage must show long before the step's own deadline
		if done, _ := workflow.AwaitWithTimeout(ctx, slowStep, step.IsReady); !done && ctx.Err() == nil {
			d.noteTrouble(ctx, errors.New("no answer yet"))
		}
	}
	return step.Get(ctx, result)
}

func (d *detector) fetchWatermark(ctx workflow.Context) (survey protocol.Survey, err error) {
	if err := d.quickStep(ctx, "Fetch the watermark", protocol.FetchWatermark, d.Term, &survey); err != nil {
		return survey, err
	}
	d.Status = survey.Status
	// With several workers, none may know that it emptied the last queue.
	reading := d.Status.Partitions.Running + d.Status.Partitions.Waiting
	d.hurry = d.hurry || reading == 0 && d.Status.HeldKeys+len(d.Status.HeldTables) == 0 && !d.Pause
	return survey, nil
}

func (d *detector) publishWatermark(ctx workflow.Context, survey protocol.Survey) error {
	if !survey.Publish && !survey.Prune {
		return nil
	}
	input := protocol.PublishInput{Term: d.Term, Watermark: survey.Status.Watermark, Prune: survey.Prune}
	return d.quickStep(ctx, "Publish watermark "+stamp(input.Watermark), protocol.PublishWatermark, input, nil)
}

// obeyOrders pauses or resumes. A pause closes the children, as a stop does,
// and after a resume supervision starts them again.
func (d *detector) obeyOrders(ctx workflow.Context) error {
	d.receiveOrders(ctx)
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
	if err := d.step(ctx, "Set the pipeline to "+string(state), protocol.SetPipelineState, input).Get(ctx,
		nil); err != nil {
		return err
	}
	d.Status.State = state
	d.show(ctx)
	return nil
}

// schedule marks one group, claims its time, and hands it to readers. Whatever a crash or the budget
// leaves claimed but not started, supervision starts.
func (d *detector) schedule(ctx workflow.Context, group protocol.Group) error {
	input := protocol.GroupInput{Term: d.Term, Group: group}
	if err := d.step(ctx, "Mark "+count(group.Size, "partition")+" scheduled", protocol.MarkScheduled, input).Get(ctx,
		nil); err != nil {
		return err
	}
	var claimed bool
	if err := d.step(ctx, "Claim the group of "+stamp(group.CreatedAt), protocol.ClaimGroup, input).Get(ctx,
		&claimed); err != nil {
		return err
	}
	if !claimed { // 5. If a claim is refused, stop.
		return errClaimRefused
	}
	d.Cursor, d.claimed = group.CreatedAt, d.release == present
	return d.startChildren(ctx, protocol.Orphans{Partitions: group.Partitions, Shards: group.Shards})
}

// supervise gives a workflow to each shard and queue that has none.
func (d *detector) supervise(ctx workflow.Context) error {
	var orphans protocol.Orphans
	input := protocol.OrphanInput{Term: d.Term, Budget: d.budget, All: d.Recheck}
	if err := d.step(ctx, "Find work without a workflow", protocol.FindOrphans, input).Get(ctx, &orphans); err != nil {
		return err
	}
	d.Recheck, d.hurry = false, d.hurry || orphans.More
	return d.startChildren(ctx, orphans)
}

func (d *detector) startChildren(ctx workflow.Context, work protocol.Orphans) error {
	children := keyChildren(d.Term.Ref, work.Keys)
	for _, shard := range work.Shards {
		children = append(children, shardChild(d.Term.Ref, shard))
	}
	children = append(children, partitionChildren(d.Term.Ref, work.Partitions)...)
	d.budget -= len(children)
	if err := ensureRunning(ctx, children); err != nil {
		return fmt.Errorf("start child workflows: %w", err)
	}
	return nil
}
