package cli

import (
	"context"
	"errors"
	"fmt"

	enumspb "go.temporal.io/api/enums/v1"

	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/reshape"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// This file carries a plan out: it stops the pipeline, and starts it with the file's settings.
//
// Several commands may do so at once. Temporal lets one of them start the next execution, and
// that one wins. The others undo nothing, since what is stored is then the winner's.

// startTries bounds how often a command starts again because another has moved the pipeline.
const startTries = 3

func (ap *applier) carryOut(ctx context.Context) error {
	p := ap.stored
	if p.detector.open() {
		// The order to stop would outlive this command, and nothing would start the pipeline again.
		ap.taskQueue = p.detector.queue()
		if ap.abandoned(ctx, ap.taskQueue) {
			return failf(exitUnhealthy, "%s\nNothing was changed.", noWorker(ap.taskQueue))
		}
		if err := ap.halt(ctx, p.detector, false); err != nil {
			return fmt.Errorf("%w\nRun the same command again to finish the change", err)
		}
	}
	err := ap.rotate(ctx, (*reshape.Rotation).Do)
	if err == nil {
		err = ap.beginAs(ctx, ap.in.Definition)
	}
	if err == nil || p.survey == nil || codeOf(err) == exitUnhealthy { // the last may yet begin
		return err
	}
	if lost := ap.giveWay(ctx, err); lost != nil {
		return lost
	}
	return ap.undo(ctx, err)
}

// undo goes back to the earlier settings after a refusal, and says how that went.
func (ap *applier) undo(ctx context.Context, refusal error) error {
	p := ap.stored
	old := p.survey.Pipeline.Definition
	old.Settings.Name = p.name
	err := errors.Join(ap.rotate(ctx, (*reshape.Rotation).Undo), ap.repointSink(ctx, old))
	if p.detector.open() {
		err = ap.beginAs(ctx, old)
	}
	if err == nil {
		return fmt.Errorf("%w\n%s is %s as before, with its earlier settings", refusal, p.name, p.state)
	}
	if lost := ap.giveWay(ctx, err); lost != nil {
		return fmt.Errorf("%w\n%w", refusal, lost)
	}
	return fmt.Errorf("%w\n%s is stopped, since it could not go back to its earlier settings either: %w",
		refusal, p.name, err)
}

// errOvertaken reports that a pipeline has begun, but for another command.
var errOvertaken = errors.New("it has begun with another destination")

// giveWay returns what to say of a failed start if the pipeline has a newer execution
// that no worker has refused, and otherwise nil.
func (ap *applier) giveWay(ctx context.Context, failure error) error {
	p := ap.stored
	latest, err := ap.describe(ctx, p.name)
	isNewer := err == nil && latest.info.GetFirstRunId() != p.detector.info.GetFirstRunId()
	switch {
	case errors.Is(failure, errAlreadyRunning), errors.Is(failure, errOvertaken), errors.Is(failure, errStopped):
	case !isNewer, latest.info.GetStatus() == enumspb.WORKFLOW_EXECUTION_STATUS_FAILED:
		return nil
	case codeOf(failure) != exitBadInput && !errors.Is(failure, metadata.ErrSuperseded):
		return failure // the execution may be this command's own
	}
	return fmt.Errorf("another command has changed %s at the same time, so this one gave way and undid nothing; "+
		"run it again to see what still differs", p.name)
}

// beginAs starts the pipeline with a definition, paused if it was.
func (ap *applier) beginAs(ctx context.Context, definition metadata.Definition) error {
	state := protocol.Running
	if ap.stored.state == protocol.Paused {
		state = protocol.Paused
	}
	err := ap.repointSink(ctx, definition)
	for try := 1; err == nil; try++ {
		_, err = ap.begin(ctx, definition.Settings, state)
		// A command that has lost may have moved the pipeline before it knew, for which a worker refuses this one.
		if codeOf(err) != exitBadInput || try == startTries || !ap.leadsElsewhere(ctx, definition) {
			break
		}
		err = ap.storeSink(ctx, definition)
	}
	if err != nil {
		return err
	}
	if ap.leadsElsewhere(ctx, definition) { // the execution that was seen to begin need not be this command's
		return errOvertaken
	}
	if state != protocol.Paused {
		return nil
	}
	p, err := ap.openPipeline(ctx, ap.stored.name)
	if err != nil {
		return err
	}
	return ap.order(ctx, p, protocol.SignalPause, protocol.Paused)
}

// leadsElsewhere reports whether the pipeline is known to be stored with another destination than a definition's.
func (ap *applier) leadsElsewhere(ctx context.Context, definition metadata.Definition) bool {
	if ap.stored.survey == nil {
		return false
	}
	ctx, cancel := ap.bounded(ctx)
	defer cancel()
	stored, err := ap.stored.store.Pipeline(ctx, ap.stored.name)
	return err == nil && stored.Identity != definition.Identity
}

// repointSink gives the stored pipeline a definition's destination, if this is a move.
func (ap *applier) repointSink(ctx context.Context, to metadata.Definition) error {
	if ap.plan.Action != actionMove {
		return nil
	}
	return ap.storeSink(ctx, to)
}

func (ap *applier) storeSink(ctx context.Context, to metadata.Definition) error {
	ctx, cancel := ap.bounded(ctx)
	defer cancel()
	return ap.stored.explain(ap.stored.store.Move(ctx, ap.stored.survey.Pipeline.Term, to.Settings.Sink, to.Identity))
}
