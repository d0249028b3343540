package simulation

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file has the detector's loop, as package workflows has it, without a history.

const (
	// roundBudget is far below the real one, so that rounds are spent and supervision has work.
	roundBudget = 10
	// shortestWait is the timer after a pass that has left work over, and the least that Temporal lets a round last.
	shortestWait     = time.Second
	quickStepTimeout = 3 * time.Second
	beginAttempts    = 4
	stepAttempts     = 2
)

// A detector is one execution of DetectPartitions, through all its rounds.
type detector struct {
	*temporal
	protocol.Began
	run *run
	// ctx ends when the execution is cancelled or terminated.
	ctx            context.Context
	pause, recheck bool
	// quiet is true once a pass has gone well, and until one has not.
	quiet bool

	// budget is how many more children the round may start. A round also ends once it has claimed a group.
	budget  int
	claimed bool
	// hurry is true if the pass has left work that should not wait long.
	hurry bool
}

// An engineStep is the engine's side of one of the detector's activities.
type engineStep[In, Out any] func(*engine.Engine, context.Context, In) (Out, error)

func step[In, Out any](d *detector, in In, method engineStep[In, Out]) (out Out, err error) {
	do := func(ctx context.Context, w *worker) (Out, error) { return method(w.engine, ctx, in) }
	for range stepAttempts {
		out, err = execute(d.ctx, d.temporal, d.run, time.Duration(d.Term.Failover), do)
		if err == nil || errors.Is(err, metadata.ErrSuperseded) {
			break
		}
	}
	return out, err
}

// quickStep first makes one brief attempt while all is quiet, as a local activity does.
func quickStep[In, Out any](d *detector, in In, method engineStep[In, Out]) (Out, error) {
	do := func(ctx context.Context, w *worker) (Out, error) {
		ctx, cancel := context.WithTimeout(ctx, quickStepTimeout)
		defer cancel()
		return method(w.engine, ctx, in)
	}
	if d.quiet {
		out, err := execute(d.ctx, d.temporal, d.run, quickStepTimeout, do)
		if err == nil {
			return out, nil
		}
		d.quiet = false
	}
	return step(d, in, method)
}

func (t *temporal) detectPartitions(r *run, begin activity[protocol.Began]) {
	defer r.terminate() // no wake-up keeps it open
	d := &detector{temporal: t, run: r, ctx: r.uncancelled, recheck: true}
	err := d.serve(begin)
	t.world.trace.add("Temporal", "the detector %s ends: %v", r.owner, err)
}

func (d *detector) serve(begin activity[protocol.Began]) (err error) {
	for range beginAttempts {
		d.Began, err = execute(d.ctx, d.temporal, d.run, longestSleep, begin)
		if err == nil {
			break
		}
	}
	if err != nil {
		return err
	}
	close(d.run.began)
	for d.ctx.Err() == nil {
		began := time.Now()
		completed, err := d.round()
		if completed || err != nil {
			return err
		}
		_ = wait.Sleep(d.ctx, shortestWait-time.Since(began)) // the loop sees the end
	}
	d.ctx = d.run.ctx // a stop outlasts the request to cancel
	return d.setState(protocol.Stopped)
}

// round passes and waits until it continues as new. It returns only errors that end the pipeline.
func (d *detector) round() (completed bool, err error) {
	d.budget = roundBudget
	d.claimed = false
	for due := time.Now(); d.ctx.Err() == nil; {
		d.receive(d.run, protocol.SignalWake)
		d.hurry = false
		completed, err := d.pass()
		if completed || errors.Is(err, metadata.ErrSuperseded) {
			return completed, err
		}
		d.quiet = err == nil
		d.receiveOrders()
		if d.claimed {
			break
		}
		if d.budget <= 0 {
			_ = wait.Sleep(d.ctx, shortestWait) // the caller sees the end
			break
		}
		// A wake-up brings another pass, and does not put off the timer.
		if !time.Now().Before(due) {
			due = time.Now().Add(time.Duration(d.ResumeDuration))
		}
		if d.hurry && time.Until(due) > shortestWait {
			due = time.Now().Add(shortestWait)
		}
		d.sleep(d.ctx, d.run, time.Until(due), protocol.SignalWake, protocol.SignalPause, protocol.SignalResume)
	}
	return false, nil
}

func (d *detector) pass() (completed bool, err error) {
	survey, err := quickStep(d, d.Term, (*engine.Engine).FetchWatermark)
	if err != nil {
		return false, err
	}
	s := survey.Status
	d.hurry = s.Partitions.Running+s.Partitions.Waiting == 0 && s.HeldKeys+len(s.HeldTables) == 0 && !d.pause
	if err := d.obeyOrders(s.State == protocol.Paused); err != nil {
		return false, err
	}
	if survey.Done {
		summary, err := step(d, d.Term, (*engine.Engine).CompletePipeline)
		if err != nil || summary != nil {
			return err == nil, err
		}
		d.world.trace.note("Temporal", spanBegun)
	}
	if err := d.publishWatermark(survey); err != nil || d.pause {
		return false, err
	}
	var unsupervised error // does not keep new partitions from being scheduled
	if d.recheck || survey.Suspects {
		unsupervised = d.supervise()
	}
	if survey.AllClaimed && !survey.Done {
		return false, unsupervised
	}
	return false, cmp.Or(d.scheduleNew(), unsupervised)
}

func (d *detector) publishWatermark(survey protocol.Survey) error {
	if !survey.Publish && !survey.Prune {
		return nil
	}
	in := protocol.PublishInput{Term: d.Term, Watermark: survey.Status.Watermark, Prune: survey.Prune}
	_, err := quickStep(d, in, (*engine.Engine).PublishWatermark)
	if err == nil && survey.Prune {
		d.world.trace.count(rowsPruned)
	}
	return err
}

// receiveOrders lets a resume win, as the operator always gives it after its pause.
func (d *detector) receiveOrders() {
	d.pause = d.receive(d.run, protocol.SignalPause) || d.pause
	d.pause = !d.receive(d.run, protocol.SignalResume) && d.pause
}

func (d *detector) obeyOrders(paused bool) error {
	d.receiveOrders()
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

func (d *detector) setState(state protocol.State) error {
	_, err := step(d, protocol.StateInput{Term: d.Term, State: state}, (*engine.Engine).SetPipelineState)
	return err
}

func (d *detector) supervise() error {
	in := protocol.OrphanInput{Term: d.Term, Budget: d.budget, All: d.recheck}
	orphans, err := step(d, in, (*engine.Engine).FindOrphans)
	if err != nil {
		return err
	}
	d.recheck = false
	d.hurry = d.hurry || orphans.More
	d.start(orphans)
	return nil
}

func (d *detector) scheduleNew() error {
	fetch := protocol.FetchInput{Term: d.Term, After: d.Cursor, Budget: d.budget}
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
		d.claimed = true
		d.start(protocol.Orphans{Shards: group.Shards})
	}
	return nil
}

func (d *detector) start(work protocol.Orphans) {
	d.budget -= len(work.Keys) + len(work.Shards)
	d.startChildren(d.Term.Ref, work)
}
