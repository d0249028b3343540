package workflows

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

const (
	// roundBudget is how many children one round may start. Temporal allows
	// 2,000 pending at once.
	roundBudget = 250
	// shortestWait is the timer after a pass that has left work over. Temporal
	// backs off runs that continue as new any faster.
	shortestWait = time.Second
	// maxFileBytes is the limit of a pipeline file. Escaped as JSON, it still fits a payload.
	maxFileBytes = 256 << 10
)

// A carry is what one round hands to the next.
type carry struct {
	protocol.Began
	// Pause is what the operator asked for last; Status has what has been done.
	Pause bool `json:"pause,omitempty"`
	// Recheck makes supervision check everything, after a start or a resume.
	Recheck bool            `json:"recheck,omitempty"`
	Status  protocol.Status `json:"status"`
	// Trouble is why the last pass failed. In an outage, most of a round is
	// spent waiting for the next to fail.
	Trouble      string    `json:"trouble,omitempty"`
	TroubleSince time.Time `json:"troubleSince,omitzero"`
}

type detector struct {
	carry
	wake, pause, resume workflow.ReceiveChannel
	// budget is how many more children this round may start.
	budget int
	// hurry is true if a pass has left work that should not wait long.
	hurry bool
	// claimed is true once this round has claimed a group, which ends it.
	claimed bool
	// stopping and continued say how the run is ending.
	stopping, continued bool
	// quiet is true once a pass has gone well, and until one has not.
	quiet   bool
	release release
}

// detectPartitions runs the pipeline that file describes, under its workflow ID
// as the name. A user passes only the file.
func detectPartitions(ctx workflow.Context, file json.RawMessage, previous *carry) (*protocol.Summary, error) {
	info := workflow.GetInfo(ctx)
	d := &detector{
		wake:   workflow.GetSignalChannel(ctx, protocol.SignalWake),
		pause:  workflow.GetSignalChannel(ctx, protocol.SignalPause),
		resume: workflow.GetSignalChannel(ctx, protocol.SignalResume),
		budget: roundBudget,
	}
	d.Status = protocol.Status{Pipeline: info.WorkflowExecution.ID, State: protocol.Starting}
	// A start that was copied from a later round's input is still a new execution.
	if previous != nil && previous.Term.Owner == info.FirstRunID {
		d.carry = *previous
	}
	if err := workflow.SetQueryHandler(ctx, protocol.QueryStatus, func() (protocol.Status, error) {
		return d.status(), nil
	}); err != nil {
		return nil, err
	}
	return d.run(ctx, file)
}

func (d *detector) run(ctx workflow.Context, file json.RawMessage) (*protocol.Summary, error) {
	d.release = releaseOf(ctx)
	d.quiet = d.release == present && d.Term.Epoch != 0 && d.Trouble == ""
	d.show(ctx)
	if d.Term.Epoch == 0 {
		if err := d.begin(ctx, file); err != nil {
			return nil, err
		}
	}
	summary, err := d.round(ctx)
	defer d.show(ctx)
	if summary == nil && err == nil {
		d.receiveOrders(ctx)
	}
	drain(d.pause)
	drain(d.resume)
	drain(d.wake) // the next round, if there is one, begins with a pass
	switch {
	case summary != nil:
		d.Status.State = protocol.Completed
		d.Status.Watermark = summary.Watermark
		d.Status.Lag = 0
		return summary, nil
	case ctx.Err() != nil:
		return nil, d.stop(ctx)
	case err != nil:
		d.Status.State, d.Trouble = protocol.Stopped, cause(err)
		return nil, err
	}
	d.continued = true
	return nil, workflow.NewContinueAsNewError(ctx, protocol.DetectPartitions, file, &d.carry)
}

// begin takes the pipeline's next epoch.
func (d *detector) begin(ctx workflow.Context, file json.RawMessage) error {
	if err := checkFile(file); err != nil && d.release != firstRelease {
		d.Status.State, d.Trouble = protocol.Stopped, err.Error()
		return temporal.NewNonRetryableApplicationError(err.Error(), protocol.ErrorInvalidPipeline, nil)
	}
	info := workflow.GetInfo(ctx)
	options := workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		Summary:             "Check the pipeline and take its next epoch",
		StartToCloseTimeout: 30 * time.Minute, // creating a database can take minutes
		HeartbeatTimeout:    20 * time.Second,
		RetryPolicy:         &temporal.RetryPolicy{MaximumAttempts: 4},
	})
	input := protocol.BeginInput{Pipeline: info.WorkflowExecution.ID, Owner: info.FirstRunID, File: file}
	if err := workflow.ExecuteActivity(options, protocol.BeginEpoch, input).Get(ctx, &d.Began); err != nil {
		d.Status.State, d.Trouble = protocol.Stopped, cause(err)
		// The cause comes first in what `temporal workflow result` prints.
		if failure, ok := errors.AsType[*temporal.ApplicationError](err); ok {
			return failure
		}
		return err
	}
	d.Status.State, d.Recheck = protocol.Running, true
	memo := map[string]any{protocol.MemoMetadata: d.Term.Metadata}
	if len(d.Warnings) > 0 {
		workflow.GetLogger(ctx).Warn("the pipeline may not do what is meant", "warnings", d.Warnings)
		memo[protocol.MemoWarnings], d.Warnings = d.Warnings, nil
	}
	return workflow.UpsertMemo(ctx, memo)
}

// checkFile refuses an input that could not be passed to an activity, which would
// fail the workflow's task for ever.
func checkFile(file json.RawMessage) error {
	switch {
	case len(file) > maxFileBytes:
		return fmt.Errorf("the pipeline is larger than the limit of %d KiB", maxFileBytes>>10)
	case file != nil && !json.Valid(file):
		return errors.New(
			"the input is not JSON; start the workflow with the JSON form of a pipeline file, or use `tideline start`")
	default:
		return nil
	}
}

// round passes and waits until a pass has claimed a group, or the round has no room
// left. It returns a summary if the pipeline is complete.
func (d *detector) round(ctx workflow.Context) (*protocol.Summary, error) {
	for {
		summary, err := d.passAndWait(ctx)
		if summary != nil || err != nil || d.claimed || d.spent(ctx) || d.release == firstRelease {
			return summary, err
		}
		d.hurry = false
	}
}

// spent reports whether the round may start no more children, or has a long history.
func (d *detector) spent(ctx workflow.Context) bool { return d.budget <= 0 || d.historyIsLong(ctx) }

func (d *detector) historyIsLong(ctx workflow.Context) bool {
	if d.release != present {
		return earlierHistoryIsLong(ctx, d.release)
	}
	return workflow.GetInfo(ctx).GetContinueAsNewSuggested()
}

// passAndWait is a pass and then the timer, with another pass for each wake-up
// before the timer fires.
func (d *detector) passAndWait(ctx workflow.Context) (*protocol.Summary, error) {
	var end time.Time
	for first := true; ; first = false {
		drain(d.wake)
		summary, err := d.tryPass(ctx, first || d.release == present)
		if summary != nil || err != nil || d.claimed {
			return summary, err
		}
		now := workflow.Now(ctx)
		if first {
			end = now.Add(time.Duration(d.ResumeDuration))
		}
		spent := d.spent(ctx)
		if soon := now.Add(shortestWait); (spent || d.hurry) && soon.Before(end) {
			end = soon
		}
		if !now.Before(end) {
			return nil, nil
		}
		signals := []workflow.ReceiveChannel{d.wake, d.pause, d.resume}
		if spent {
			signals = nil
		}
		if fired, err := sleep(ctx, end.Sub(now), "Wait for the next pass", signals...); fired || err != nil {
			return nil, err
		}
	}
}

// tryPass returns only errors that end the pipeline. After any other, such as an
// outage of the metadata database, the next pass starts over.
func (d *detector) tryPass(ctx workflow.Context, supervising bool) (*protocol.Summary, error) {
	defer d.show(ctx)
	summary, err := d.pass(ctx, supervising)
	d.quiet = err == nil && d.release != firstRelease
	if err == nil {
		d.Trouble, d.TroubleSince = "", time.Time{}
	}
	failure, _ := errors.AsType[*temporal.ApplicationError](err)
	switch {
	case err == nil, ctx.Err() != nil:
		return summary, err
	case errors.Is(err, errClaimRefused), failure != nil && failure.Type() == protocol.ErrorSuperseded:
		return nil, temporal.NewNonRetryableApplicationError(fmt.Sprintf(
			"stopped: epoch %d of pipeline %q is over, "+
				"because another execution now owns the pipeline or it was deleted or rewound",
			d.Term.Epoch, d.Term.Pipeline), protocol.ErrorSuperseded, nil)
	default:
		d.noteTrouble(ctx, err)
		if d.release != firstRelease { // an order that waits would end every wait at once
			d.receiveOrders(ctx)
		}
		return nil, nil
	}
}

func (d *detector) noteTrouble(ctx workflow.Context, err error) {
	if d.Trouble == "" {
		d.TroubleSince = workflow.Now(ctx)
		workflow.GetLogger(ctx).Warn("a pass failed", "error", cause(err))
	}
	d.Trouble = "the detector cannot finish a pass, and keeps trying; check the metadata database: " + cause(err)
	d.show(ctx)
}

// receiveOrders takes in pause and resume, of which the last wins. Signals of two
// names lose their order when both wait, so then the history is asked.
func (d *detector) receiveOrders(ctx workflow.Context) {
	defer d.show(ctx)
	for pending(d.pause, d.resume) {
		pauses, resumes := drain(d.pause), drain(d.resume)
		var last protocol.State
		if pauses > 0 && resumes > 0 && d.release != firstRelease &&
			d.step(ctx, "Find the last order", protocol.FetchLastOrder, d.Term).Get(ctx, &last) == nil {
			d.Pause = last == protocol.Paused
		} else if pauses != resumes {
			d.Pause = pauses > resumes
		}
	}
}

// stop ends a cancelled pipeline, and waits for its children to close.
func (d *detector) stop(ctx workflow.Context) error {
	disconnected, _ := workflow.NewDisconnectedContext(ctx)
	d.stopping = true
	d.show(ctx)
	// If this fails, the children stop as those of a terminated detector do.
	if err := d.setState(disconnected, protocol.Stopped); err != nil {
		workflow.GetLogger(ctx).Warn("the stop was not recorded", "error", cause(err))
	}
	d.Status.State = protocol.Stopped
	return ctx.Err()
}
