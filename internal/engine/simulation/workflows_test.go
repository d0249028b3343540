package simulation

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file has the loops of package workflows, without histories. Their own tests
// and the replay test hold the real ones.

const (
	longestSleep   = 20 * time.Second
	shardHeartbeat = time.Minute
	// childBudget is small, so that supervision has work.
	childBudget = 10
	// signalStop stands for a request to cancel the detector.
	signalStop = "stop"
)

func (t *temporal) startChildren(ref protocol.Ref, work protocol.Orphans) {
	for _, key := range work.Keys {
		t.ensure(protocol.KeyWorkflowID(ref.Pipeline, key), "", ref, func(r *run) { t.sequenceKey(r, ref, key) })
	}
	for _, shard := range work.Shards {
		t.ensure(protocol.ShardWorkflowID(ref.Pipeline, shard), "", ref, func(r *run) { t.readShard(r, ref, shard) })
	}
}

func (t *temporal) readShard(r *run, ref protocol.Ref, shard int64) {
	read := func(ctx context.Context, w *worker) (protocol.PartitionResult, error) {
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		go func() {
			defer stop()
			select {
			case <-w.running.Done():
			case <-r.historyIsLong:
			case <-ctx.Done():
			}
		}()
		return w.engine.RunShard(ctx, protocol.ShardInput{Ref: ref, Shard: shard})
	}
	for setbacks := 1; r.ctx.Err() == nil; setbacks++ {
		t.receive(r, protocol.SignalWake)
		began := time.Now()
		result, err := execute(t, r, shardHeartbeat, read)
		if time.Since(began) > longestSleep {
			setbacks = 1
		}
		switch {
		case errors.Is(err, errTimeout), r.ctx.Err() != nil:
		case err != nil, result.Outcome == protocol.Blocked:
			t.world.trace.add("Temporal", "%s is blocked: %v %s", r.id, err, result.Detail)
			r.sleep(wait.Backoff(setbacks, time.Second, longestSleep))
		case result.Outcome == protocol.Waiting:
			r.sleep(wait.Backoff(setbacks, 500*time.Millisecond, 5*time.Second))
		case result.Outcome == protocol.Again:
			setbacks = 0
		default:
			return
		}
	}
}

func (t *temporal) sequenceKey(r *run, ref protocol.Ref, key protocol.Key) {
	var last protocol.KeyResult
	for failures := 0; r.ctx.Err() == nil; {
		t.receive(r, protocol.SignalWake)
		in := protocol.ApplyInput{Ref: ref, Key: key, Ordered: t.receive(r, protocol.SignalRetry)}
		if t.receive(r, protocol.SignalSkip) {
			in.Skip, in.Ordered = last.Head, true
		}
		result, err := execute(t, r, time.Duration(ref.Failover),
			func(ctx context.Context, w *worker) (protocol.KeyResult, error) { return w.engine.ApplyQueue(ctx, in) })
		switch {
		case err != nil:
			failures++
			r.sleep(wait.Backoff(failures, 250*time.Millisecond, longestSleep))
		case result.Outcome == protocol.Blocked:
			last, failures = result, 0
			r.sleep(time.Duration(max(result.Pause, result.RetryAfter)))
		case result.Outcome != protocol.Again:
			return
		}
	}
}

// A detector is one execution of DetectPartitions.
type detector struct {
	*temporal
	protocol.Began
	run            *run
	pause, recheck bool
}

// step makes two attempts, as the detector's retry policy does.
func step[In, Out any](d *detector, in In, method func(*engine.Engine, context.Context, In) (Out, error)) (out Out, err error) {
	for range 2 {
		out, err = execute(d.temporal, d.run, time.Duration(d.Term.Failover),
			func(ctx context.Context, w *worker) (Out, error) { return method(w.engine, ctx, in) })
		if err == nil || errors.Is(err, metadata.ErrSuperseded) {
			break
		}
	}
	return out, err
}

func (t *temporal) detectPartitions(r *run, begin activity[protocol.Began]) {
	defer r.terminate() // no wake-up keeps it open
	d := &detector{temporal: t, run: r, recheck: true}
	var err error
	for range 4 {
		d.Began, err = execute(t, r, longestSleep, begin)
		if err == nil {
			break
		}
	}
	for err == nil && r.ctx.Err() == nil {
		if t.receive(r, signalStop) {
			err = d.setState(protocol.Stopped)
			break
		}
		completed, failure := d.pass()
		if completed || errors.Is(failure, metadata.ErrSuperseded) {
			err = failure
			break
		}
		r.sleep(time.Duration(d.ResumeDuration))
	}
	t.world.trace.add("Temporal", "the detector %s ends: %v", r.owner, err)
}

func (d *detector) setState(state protocol.State) error {
	_, err := step(d, protocol.StateInput{Term: d.Term, State: state}, (*engine.Engine).SetPipelineState)
	return err
}

func (d *detector) pass() (completed bool, err error) {
	survey, err := step(d, d.Term, (*engine.Engine).FetchWatermark)
	if err != nil {
		return false, err
	}
	if err := d.obeyOrders(survey.Status.State == protocol.Paused); err != nil {
		return false, err
	}
	if survey.Done {
		summary, err := step(d, d.Term, (*engine.Engine).CompletePipeline)
		if err != nil || summary != nil {
			return err == nil, err
		}
		d.world.trace.note("Temporal", spanBegun)
	}
	if survey.Publish || survey.Prune {
		in := protocol.PublishInput{Term: d.Term, Watermark: survey.Status.Watermark, Prune: survey.Prune}
		if _, err := step(d, in, (*engine.Engine).PublishWatermark); err != nil {
			return false, err
		}
	}
	if survey.Prune {
		d.world.trace.count(rowsPruned)
	}
	if d.pause {
		return false, nil
	}
	if d.recheck || survey.Suspects {
		err = d.supervise()
	}
	if survey.AllClaimed && !survey.Done {
		return false, err
	}
	return false, errors.Join(d.scheduleNew(), err)
}

func (d *detector) obeyOrders(paused bool) error {
	d.pause = d.receive(d.run, protocol.SignalPause) || d.pause
	d.pause = !d.receive(d.run, protocol.SignalResume) && d.pause
	switch {
	case d.pause && !paused:
		return d.setState(protocol.Paused)
	case !d.pause && paused:
		d.recheck = true
		return d.setState(protocol.Running)
	default:
		return nil
	}
}

func (d *detector) supervise() error {
	in := protocol.OrphanInput{Term: d.Term, Budget: childBudget, All: d.recheck}
	orphans, err := step(d, in, (*engine.Engine).FindOrphans)
	if err == nil {
		d.recheck = false
		d.startChildren(d.Term.Ref, orphans)
	}
	return err
}

func (d *detector) scheduleNew() error {
	fetch := protocol.FetchInput{Term: d.Term, After: d.Cursor, Budget: childBudget}
	groups, err := step(d, fetch, (*engine.Engine).FetchPartitions)
	if err != nil {
		return err
	}
	for _, group := range groups {
		in := protocol.GroupInput{Term: d.Term, Group: group}
		if _, err := step(d, in, (*engine.Engine).MarkScheduled); err != nil {
			return err
		}
		claimed, err := step(d, in, (*engine.Engine).ClaimGroup)
		if err != nil {
			return err
		}
		if !claimed {
			return metadata.ErrSuperseded
		}
		d.Cursor = group.CreatedAt
		d.startChildren(d.Term.Ref, protocol.Orphans{Shards: group.Shards})
	}
	return nil
}
