// Package temporal starts a user's workflow for each change, or signals one
// workflow for each row.
package temporal

import (
	"cmp"
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/google/uuid"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

const (
	// maxPayloadBytes is Temporal's default limit.blobSize.error, less room for
	// the payload's metadata.
	maxPayloadBytes = 2<<20 - 128
	// concurrentCalls is for all writes together. Temporal has no call that
	// starts several workflows.
	concurrentCalls = 64
	// maxAccepted bounds [Sink.accepted] and [Sink.refused] to a few MiB.
	maxAccepted = 50_000

	timeLayout = "2006-01-02T15:04:05.000000000Z"
)

// A Sink starts or signals workflows of one type.
type Sink struct {
	target
	pipeline    string
	signal      string
	wholeChange bool
	client      client.Client
	// borrowed is true if the client is the worker's, and so stays open.
	borrowed bool
	calls    *semaphore.Weighted
	pace     *pace

	mu sync.Mutex
	// accepted has the IDs of the changes that Temporal took in writes that then
	// failed. Their retry leaves them out. Otherwise a write too large for its
	// timeout would repeat the same first signals for ever.
	accepted map[string]bool
	// refused has the rows whose last change was refused. Their workflows are
	// looked at before the next, which may be another if that one was skipped.
	refused map[replica.Digest]bool
}

// A Connection is a worker's. It has no Client where there is none.
type Connection struct {
	Client               client.Client
	Namespace, TaskQueue string
}

// Open returns a sink on the worker's connection.
func (worker Connection) Open(ctx context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	s := &Sink{
		target:   target{cmp.Or(config.Namespace, worker.Namespace), config.TaskQueue, config.Workflow},
		pipeline: env.Pipeline, signal: config.Signal, wholeChange: config.Payload == "change",
		client: worker.Client, calls: semaphore.NewWeighted(concurrentCalls), pace: newPace(config.Rate),
		accepted: make(map[string]bool), refused: make(map[replica.Digest]bool),
	}
	if s.client == nil {
		return nil, sink.Transient(nil, "there is no connection to Temporal")
	}
	if err := s.allow(worker); err != nil {
		return nil, err
	}
	s.borrowed = s.namespace == worker.Namespace
	if s.borrowed {
		return s, nil
	}
	var err error
	s.client, err = client.NewClientFromExistingWithContext(ctx, s.client,
		client.Options{Namespace: s.namespace, Logger: log.NewStructuredLogger(slog.Default())})
	return s, s.classify(err)
}

// Close implements [io.Closer].
func (s *Sink) Close() error {
	if !s.borrowed {
		s.client.Close()
	}
	return nil
}

// Check implements [sink.Checker].
func (s *Sink) Check(ctx context.Context) error {
	queue, err := s.client.DescribeTaskQueue(ctx, s.taskQueue, enums.TASK_QUEUE_TYPE_WORKFLOW)
	err = s.classify(err)
	if sink.IsBadChange(err) {
		return sink.NeedsOperator(err, "sink.taskQueue: Temporal refuses the name %q", s.taskQueue)
	}
	if err == nil && len(queue.GetPollers()) == 0 {
		return sink.Warning(fmt.Sprintf(
			"no worker polls task queue %q in namespace %q; the workflows will wait for one", s.taskQueue, s.namespace))
	}
	return err
}

// Write implements [tideline.Sink]. Rows go side by side, and the changes of a
// row one after another.
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	rows := s.byRow(changes)
	sending, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	var running sync.WaitGroup
	for _, row := range rows {
		if s.calls.Acquire(sending, 1) != nil {
			break
		}
		running.Go(func() {
			defer s.calls.Release(1)
			// A call under way is left to finish, so that its result is known.
			for row.sent < len(row.changes) && sending.Err() == nil {
				change := row.changes[row.sent]
				switch err := s.send(ctx, row, change); {
				case err == nil:
					row.sent++
					row.suspect = false
				case sink.IsBadChange(err):
					row.refusal = sink.InChange(change.ID, err)
					return
				default:
					stop(err)
				}
			}
		})
	}
	running.Wait()

	var err error
	for _, row := range rows {
		if row.refusal == nil && row.sent < len(row.changes) {
			err = s.classify(context.Cause(sending))
			break
		}
		err = errors.Join(err, row.refusal)
	}
	s.rememberProgress(changes, rows, err)
	return err
}

// A row is one key's part of a write.
type row struct {
	id      replica.Digest
	changes []*tideline.Change
	sent    int
	refusal error
	// suspect is true while the row is in [Sink.refused].
	suspect bool
}

// byRow groups the changes that Temporal has not accepted yet.
func (s *Sink) byRow(changes []tideline.Change) (rows []*row) {
	s.mu.Lock()
	defer s.mu.Unlock()
	byID := make(map[replica.Digest]*row)
	for i := range changes {
		if s.accepted[changes[i].ID] {
			continue
		}
		id := replica.DigestOf(changes[i].Table, changes[i].Key.String())
		if byID[id] == nil {
			byID[id] = &row{id: id, suspect: s.refused[id]}
			rows = append(rows, byID[id])
		}
		byID[id].changes = append(byID[id].changes, &changes[i])
	}
	return rows
}

// rememberProgress keeps what a failed write got done, until a write of it succeeds.
func (s *Sink) rememberProgress(changes []tideline.Change, rows []*row, failure error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.refused) > maxAccepted {
		clear(s.refused)
	}
	for _, row := range rows {
		if row.refusal != nil {
			s.refused[row.id] = true
		} else if !row.suspect {
			delete(s.refused, row.id)
		}
	}
	if failure == nil {
		for i := range changes {
			delete(s.accepted, changes[i].ID)
		}
		return
	}
	if len(s.accepted) > maxAccepted { // their retries went to another worker
		clear(s.accepted)
	}
	for _, row := range rows {
		for _, change := range row.changes[:row.sent] {
			s.accepted[change.ID] = true
		}
	}
}

func (s *Sink) send(ctx context.Context, row *row, change *tideline.Change) error {
	payload, err := s.payload(change)
	if err != nil {
		return err
	}
	options := client.StartWorkflowOptions{TaskQueue: s.taskQueue}
	if s.signal == "" {
		options.ID = s.pipeline + "/change/" + change.ID
		options.WorkflowIDReusePolicy = enums.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE
		return s.call(ctx, "", func(ctx context.Context) error {
			// Unless told otherwise, the SDK takes "already started" for success.
			_, err := s.client.ExecuteWorkflow(ctx, options, s.workflow, payload)
			return err
		})
	}
	workflowID := s.pipeline + "/row/" + hex.EncodeToString(row.id[:])
	if row.suspect || isSampled(change.ID, len(payload)) {
		if err := s.requireRoom(ctx, workflowID); err != nil {
			return err
		}
	}
	return s.call(ctx, s.requestID(payload), func(ctx context.Context) error {
		_, err := s.client.SignalWithStartWorkflow(ctx, workflowID, s.signal, payload, options, s.workflow)
		return err
	})
}

// requestID is the same for the same signal, on any worker. A run takes an ID
// once, so a request that was given up on cannot land behind its retry. It is a
// UUID, which some of Temporal's stores require.
func (s *Sink) requestID(payload []byte) string {
	return uuid.NewSHA1(uuid.NewSHA1(uuid.Nil, []byte(s.signal)), payload).String()
}

// call makes one call of the client when the pace allows, and classes its error.
func (s *Sink) call(ctx context.Context, requestID string, do func(context.Context) error) error {
	if err := s.pace.wait(ctx); err != nil {
		return s.classify(err)
	}
	c := &call{pace: s.pace, requestID: requestID}
	err := do(context.WithValue(ctx, callKey{}, c))
	switch {
	case err == nil:
		s.pace.succeeded(time.Now())
	case c.throttled: // the client gave up for its deadline, and names that
		return s.slowDown(err)
	}
	return s.classify(err)
}

// A notice is a change without its values.
type notice struct {
	ID         string          `json:"id"`
	Table      string          `json:"table"`
	Op         tideline.Op     `json:"op"`
	Key        json.RawMessage `json:"key"`
	Snapshot   bool            `json:"snapshot"`
	CommitTime string          `json:"commitTime"`
}

// payload marshals as the SDK's converter will, so that the size is the final one.
func (s *Sink) payload(c *tideline.Change) (payload json.RawMessage, err error) {
	if s.wholeChange {
		payload, err = json.Marshal(c)
	} else {
		payload, err = json.Marshal(notice{
			c.ID, c.Table, c.Op, json.RawMessage(c.Key.String()), c.Snapshot, c.CommitTime.UTC().Format(timeLayout),
		})
	}
	switch {
	case err != nil:
		return nil, sink.BadChange(err, "a change to table %q is not valid JSON", c.Table)
	case len(payload) > maxPayloadBytes:
		return nil, sink.BadChange(nil, "a change to table %q is over Temporal's 2 MB for a payload; "+
			"use `payload: key`, or exclude its large columns", c.Table)
	}
	return payload, nil
}

// classify gives an error from Temporal a class and a hint, unless it has
// them.
func (s *Sink) classify(err error) error {
	if _, classed := errors.AsType[*tideline.SinkError](err); classed || err == nil {
		return err
	}
	if errors.Is(err, errPaced) || isThrottle(err) {
		return s.slowDown(err)
	}
	switch serviceerror.ToStatus(err).Code() {
	case codes.NotFound, codes.FailedPrecondition:
		return sink.NeedsOperator(err,
			"Temporal namespace %q does not exist, or is not active; create it, or correct sink.namespace", s.namespace)
	case codes.PermissionDenied, codes.Unauthenticated:
		return sink.NeedsOperator(err, "the worker may not start workflows in Temporal namespace %q; "+
			"give its credentials write access", s.namespace)
	case codes.InvalidArgument:
		return sink.BadChange(err, "Temporal refuses the change: it is over this server's limit for a payload, "+
			"or its row's workflow has had too many signals and must continue as new")
	default:
		return sink.Transient(err, "Temporal namespace %q is unreachable or busy; delivery resumes by itself",
			s.namespace)
	}
}

func (s *Sink) slowDown(err error) error {
	return &tideline.SinkError{
		Class: tideline.Transient, SlowDown: true, Err: err,
		Hint: fmt.Sprintf("Temporal namespace %q is at its rate limit, or the sink at sink.rate; "+
			"delivery goes on at that pace", s.namespace),
	}
}
