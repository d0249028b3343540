package temporal

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"strings"
	"time"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"

	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// Temporal terminates a run whose history passes 50 MiB or 51,200 events, with
// the signals that it has not handled. This file holds the run's row before that.

// A length is that of a history.
type length struct{ bytes, events int64 }

func (l length) reaches(limit length) bool { return l.bytes >= limit.bytes || l.events >= limit.events }

var (
	// long is where Temporal suggests continuing as new. Past it signals go only
	// to a workflow that is handling them, so that it has room for its backlog.
	long = length{4 << 20, 4096}
	// full is four fifths of Temporal's limits. The rest is for the signals
	// between two looks, and for what the workflow does with them.
	full = length{40 << 20, 40_960}
)

const (
	// On average a history is looked at once in this many signals or bytes. The
	// 10 MiB past [full] then go by unseen with a chance of e^-80.
	lookSignals, lookBytes = 16, 128 << 10
	// A worker that is up takes a workflow's task well within taskPatience.
	taskPatience = 2 * time.Second
	taskPoll     = 100 * time.Millisecond
	// limitReason ends the reason of each termination for a limit.
	limitReason = "exceeds limit."
)

// isSampled chooses the changes before which a history is looked at. It goes by
// the ID, so no worker has to know what the others have sent, and all stop at
// the same change.
func isSampled(changeID string, payloadBytes int) bool {
	sum := sha256.Sum256([]byte(changeID))
	return int(binary.BigEndian.Uint32(sum[:])%lookBytes) < max(payloadBytes, lookBytes/lookSignals)
}

// isBehind reports whether a workflow's task waits for a worker, or keeps failing.
func isBehind(run *workflowservice.DescribeWorkflowExecutionResponse) bool {
	task := run.GetPendingWorkflowTask()
	return task.GetState() == enums.PENDING_WORKFLOW_TASK_STATE_SCHEDULED || task.GetAttempt() > 1
}

// requireRoom returns a bad change if the workflow should get no signal now.
func (s *Sink) requireRoom(ctx context.Context, workflowID string) error {
	for began := time.Now(); ; {
		var run *workflowservice.DescribeWorkflowExecutionResponse
		err := s.call(ctx, "", func(ctx context.Context) error {
			described, err := s.client.DescribeWorkflow(ctx, workflowID, "")
			if err == nil {
				run = described.RawResponse
			}
			if _, absent := errors.AsType[*serviceerror.NotFound](err); absent {
				return nil
			}
			return err
		})
		if err != nil {
			return err
		}
		info := run.GetWorkflowExecutionInfo()
		// The cause says which workflow it is, as nothing else does.
		named := errors.New("workflow " + workflowID)
		history := length{info.GetHistorySizeBytes(), info.GetHistoryLength()}
		switch {
		case info.GetStatus() == enums.WORKFLOW_EXECUTION_STATUS_TERMINATED:
			return s.requireNoLoss(ctx, workflowID, info.GetExecution().GetRunId())
		case info.GetCloseTime() != nil, !history.reaches(long):
			return nil
		case history.reaches(full):
			return sink.BadChange(named, "the history of the row's workflow is near the limit "+
				"at which Temporal terminates it; have it continue as new, and delivery resumes by itself")
		case !isBehind(run):
			return nil
		case time.Since(began) > taskPatience:
			return sink.BadChange(named, "the row's workflow has a long history, and is not handling its signals; "+
				"start or mend the worker of task queue %q, and delivery resumes by itself", s.taskQueue)
		}
		if err := wait.Sleep(ctx, taskPoll); err != nil {
			return s.classify(err)
		}
	}
}

// requireNoLoss keeps a new run from hiding one that Temporal has terminated
// after all, as it does on a server with far lower limits.
func (s *Sink) requireNoLoss(ctx context.Context, workflowID, runID string) error {
	var reason string
	err := s.call(ctx, "", func(ctx context.Context) error {
		const lastEvent = enums.HISTORY_EVENT_FILTER_TYPE_CLOSE_EVENT
		closing := s.client.GetWorkflowHistory(ctx, workflowID, runID, false, lastEvent)
		if !closing.HasNext() {
			return nil
		}
		event, err := closing.Next()
		reason = event.GetWorkflowExecutionTerminatedEventAttributes().GetReason()
		return err
	})
	if err != nil || !strings.HasSuffix(reason, limitReason) {
		return err
	}
	return sink.BadChange(errors.New("workflow "+workflowID),
		"Temporal has terminated the row's workflow for its size, perhaps with signals that it had not handled; "+
			"reset that run or delete it, and delivery resumes by itself")
}
