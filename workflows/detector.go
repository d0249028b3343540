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
	// shortestRound is the timer of a round that has left work over. Temporal
	// backs off runs that continue as new any faster.
	shortestRound = time.Second
)

// A carry is what one round hands to the next.
type carry struct {
	protocol.Began
	// Pause is what the operator asked for last; Status has what has been done.
	Pause bool `json:"pause,omitempty"`
	// Recheck makes supervision check everything, after a start or a resume.
	Recheck bool            `json:"recheck,omitempty"`
	Status  protocol.Status `json:"status"`
	Trend   trend           `json:"trend"`
	// Trouble is why the last pass failed. In an outage, most of a round is
	// spent waiting for the next to fail.
	Trouble string `json:"trouble,omitempty"`
}

type detector struct {
	carry
	wake, pause, resume workflow.ReceiveChannel
	// budget is how many more children this round may start.
	budget int
	// hurry is true if this round leaves work that should not wait long.
	hurry bool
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
	if err := workflow.SetQueryHandler(ctx, protocol.QueryStatus, func() (protocol.Status, error) { return d.status(), nil }); err != nil {
		return nil, err
	}
	return d.run(ctx, file)
}

func (d *detector) run(ctx workflow.Context, file json.RawMessage) (*protocol.Summary, error) {
	d.show(ctx)
	if d.Term.Epoch == 0 {
		if err := d.begin(ctx, file); err != nil {
			return nil, err
		}
	}
	summary, err := d.round(ctx)
	defer d.show(ctx)
	d.receiveOrders()
	drain(d.wake) // the next round, if there is one, begins with a pass
	switch {
	case summary != nil:
		d.Status.State, d.Status.Watermark, d.Status.Lag = protocol.Completed, summary.Watermark, 0
		return summary, nil
	case ctx.Err() != nil:
		return nil, d.stop(ctx)
	case err != nil:
		d.Status.State, d.Trouble = protocol.Stopped, cause(err)
		return nil, err
	}
	return nil, workflow.NewContinueAsNewError(ctx, protocol.DetectPartitions, file, &d.carry)
}

// begin takes the pipeline's next epoch.
func (d *detector) begin(ctx workflow.Context, file json.RawMessage) error {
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

// round is a pass and then the timer, with another pass for each wake-up
// before the timer fires. It returns a summary if the pipeline is complete.
func (d *detector) round(ctx workflow.Context) (*protocol.Summary, error) {
	var end time.Time
	for first := true; ; first = false {
		drain(d.wake)
		summary, err := d.tryPass(ctx, first)
		if summary != nil || err != nil {
			return summary, err
		}
		now := workflow.Now(ctx)
		if first {
			end = now.Add(time.Duration(d.ResumeDuration))
		}
		spent := d.budget <= 0 || historyIsLong(ctx)
		if soon := now.Add(shortestRound); (spent || d.hurry) && soon.Before(end) {
			end = soon
		}
		if !now.Before(end) {
			return nil, nil
		}
		signals := []workflow.ReceiveChannel{d.wake, d.pause, d.resume}
		if spent {
			signals = nil
		}
		if fired, err := sleep(ctx, end.Sub(now), "Wait for the next round", signals...); fired || err != nil {
			return nil, err
		}
	}
}

// tryPass returns only errors that end the pipeline. After any other, such as an
// outage of the metadata database, the next pass starts over.
func (d *detector) tryPass(ctx workflow.Context, first bool) (*protocol.Summary, error) {
	defer d.show(ctx)
	summary, err := d.pass(ctx, first)
	d.Trouble = ""
	failure, _ := errors.AsType[*temporal.ApplicationError](err)
	switch {
	case err == nil, ctx.Err() != nil:
		return summary, err
	case errors.Is(err, errClaimRefused), failure != nil && failure.Type() == protocol.ErrorSuperseded:
		return nil, temporal.NewNonRetryableApplicationError(fmt.Sprintf(
			"stopped: epoch %d of pipeline %q is over, because another execution now owns the pipeline or it was deleted or rewound",
			d.Term.Epoch, d.Term.Pipeline), protocol.ErrorSuperseded, nil)
	default:
		d.Trouble = "the detector cannot finish a pass, and keeps trying; check the metadata database: " + cause(err)
		workflow.GetLogger(ctx).Warn("pass failed", "error", cause(err))
		return nil, nil
	}
}

// receiveOrders takes in pause and resume. Signals of two names lose their
// order when both wait, so those that come in pairs are taken to cancel out.
func (d *detector) receiveOrders() {
	if pauses := drain(d.pause) - drain(d.resume); pauses != 0 {
		d.Pause = pauses > 0
	}
}

// stop ends a cancelled pipeline, and waits for its children to close.
func (d *detector) stop(ctx workflow.Context) error {
	disconnected, _ := workflow.NewDisconnectedContext(ctx)
	// If this fails, the children stop as those of a terminated detector do.
	if err := d.setState(disconnected, protocol.Stopped); err != nil {
		workflow.GetLogger(ctx).Warn("the stop was not recorded", "error", cause(err))
	}
	d.Status.State = protocol.Stopped
	return ctx.Err()
}
