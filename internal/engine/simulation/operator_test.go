package simulation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// These are means. In a short day, restarts would otherwise leave no time for faults.
	ordersADay         = 12
	leastOrderInterval = 15 * time.Second
	// mostStarts is how often an operator tries a start that fails, once all has healed.
	mostStarts = 3
	retention  = 7 * 24 * time.Hour
	// stopPatience is how long an operator waits for a stop before forcing it.
	stopPatience = time.Minute
)

// An operator does what the commands do, one at a time.
type operator struct {
	*world
	dice     *dice
	settings tideline.Pipeline
	// sinkType, if it is set, replaces the default settings' own.
	sinkType string
	end      time.Time
	starts   int
}

func newOperator(w *world) *operator {
	o := &operator{world: w, dice: newDice(w.plan.seed, forOperator), settings: w.plan.settings}
	if w.plan.firstEnd > 0 {
		o.end = time.Now().Add(w.plan.firstEnd)
	}
	return o
}

// work gives orders until ctx ends.
func (o *operator) work(ctx context.Context) {
	o.start()
	orders := []func(){o.applySettings, o.moveEnd, o.moveEnd, o.pauseAWhile, o.retryAll, o.skipKey, o.redrive}
	switch o.plan.climate {
	case stalling:
		return
	case stormy: // a rewind repeats changes
		orders = append(orders, o.rewind)
	}
	if o.plan.deletes {
		orders = append(orders, o.deleteAndStart)
	}
	interval := max(o.plan.day/ordersADay, leastOrderInterval)
	for wait.Sleep(ctx, o.dice.within(2*interval)) == nil {
		order := pick(o.dice, orders...)
		if o.temporal.find(pipelineName) == nil { // it has completed, or could not begin
			order = o.moveEnd
		}
		order()
	}
}

// start returns the detector, or nil if the settings are not valid.
func (o *operator) start() *run {
	settings, err := withDefaults(o.settings)
	if err != nil {
		o.checker.fail(rowKey{}, "the plan's settings are not valid: %v", err)
		return nil
	}
	settings.Sink.Type = cmp.Or(o.sinkType, settings.Sink.Type)
	definition := metadata.Definition{
		Settings: settings, Form: stream.Form{Dialect: schema.GoogleSQL, Mutable: o.stream.mutable},
		End: o.end.UTC(), Retention: tideline.Duration(retention),
	}
	o.starts++
	owner := fmt.Sprint("start", o.starts)
	o.trace.add("operator", "%s: %s, %d shards, end %s", owner, settings.Sequencing, settings.Shards, o.when(o.end))
	begin := func(ctx context.Context, w *worker) (protocol.Began, error) { return w.begin(ctx, owner, definition) }
	detect := func(r *run) { o.temporal.detectPartitions(r, begin) }
	return o.temporal.ensure(pipelineName, owner, protocol.Ref{}, detect)
}

// insistOnStart starts again if the outcast has had every attempt, which the command would report.
func (o *operator) insistOnStart() {
	for range mostStarts {
		r := o.start()
		if r == nil || o.outcast == nil {
			return
		}
		select {
		case <-r.began:
			return
		case <-r.closed:
		}
	}
}

// begin is what is left of a start once the source and the sink have been checked.
func (w *worker) begin(ctx context.Context, owner string, definition metadata.Definition) (protocol.Began, error) {
	ctx, cancel := context.WithTimeout(ctx, longestSleep)
	defer cancel()
	store := metadata.New(distantStore{w})
	origin := metadata.Origin{Start: time.Now()}
	_, err := store.Pipeline(ctx, pipelineName)
	if errors.Is(err, metadata.ErrNotFound) {
		origin = metadata.Origin{Start: w.world.start, Snapshot: definition.Settings.Source.Snapshot}
	} else if err != nil {
		return protocol.Began{}, err
	}
	if origin.Snapshot {
		origin.Tasks = snapshot.Tasks(definition.Settings, tables, origin.Start)
	}
	taskQueue, err := launcher{w}.TaskQueueOf(ctx, metadata.Term{Pipeline: pipelineName, Owner: owner})
	if err != nil || taskQueue == "" {
		return protocol.Began{}, errors.Join(err, metadata.ErrSuperseded)
	}
	p, err := store.Begin(ctx, pipelineName, owner, definition, origin)
	if err != nil {
		return protocol.Began{}, err
	}
	return w.engine.Began(p), nil
}

func (o *operator) stop() {
	r := o.temporal.find(pipelineName)
	if r == nil {
		return
	}
	patience := stopPatience
	if o.plan.climate == stormy && o.dice.oneIn(4) {
		patience = 0
	}
	o.trace.add("operator", "stops the pipeline, by force after %s", patience)
	r.cancel()
	defer time.AfterFunc(patience, r.terminate).Stop()
	<-r.closed
}

func (o *operator) applySettings() {
	o.stop()
	o.settings.Shards = pick(o.dice, 0, 1, 3)
	if !o.plan.steady {
		o.settings.Sequencing = pick(o.dice, sequencings...)
	}
	o.start()
}

// moveEnd makes the end later, or removes it.
func (o *operator) moveEnd() {
	o.stop()
	later := pick(o.dice, 0, o.plan.day/30, o.plan.day/5)
	if later == 0 {
		o.end = time.Time{}
	} else if !o.end.IsZero() {
		o.end = o.end.Add(later)
	}
	o.start()
}

func (o *operator) pauseAWhile() {
	o.trace.add("operator", "pauses")
	o.temporal.signal(pipelineName, protocol.SignalPause)
	time.Sleep(o.dice.upTo(o.plan.day / 5))
	o.trace.add("operator", "resumes")
	o.temporal.signal(pipelineName, protocol.SignalResume)
}

func (o *operator) rewind() {
	o.stop()
	defer o.start()
	survey, err := o.store.Survey(o.ctx, pipelineName)
	if err != nil {
		return
	}
	to := survey.Watermark().Add(-o.dice.upTo(time.Hour))
	if !to.After(o.world.start) {
		return
	}
	o.checker.forgetWatermark(survey.Pipeline.Epoch + 1)
	err = o.store.Rewind(o.ctx, survey.Pipeline.Term, to)
	o.trace.add("operator", "rewinds to %s: %v", o.when(to), err)
	if err == nil {
		o.trace.count(rewound)
	}
}

// deleteAndStart has the pipeline begin again where it first did, so it owes all that was queued.
func (o *operator) deleteAndStart() {
	o.stop()
	o.checker.noteLetters()
	if err := o.store.Delete(o.ctx, pipelineName); err != nil {
		o.checker.fail(rowKey{}, "the pipeline cannot be deleted: %v", err)
	}
	o.checker.forgetWatermark(0)
	o.trace.note("operator", deleted)
	o.start()
}

func (o *operator) retryAll() {
	p, err := o.store.Pipeline(o.ctx, pipelineName)
	if err == nil {
		err = o.store.UpdateNotes(o.ctx, p.Term, func(n *metadata.Notes) { n.RetryAt = time.Now() })
	}
	o.trace.add("operator", "has all that is held tried again: %v", err)
}

func (o *operator) skipKey() {
	p, err := o.store.Pipeline(o.ctx, pipelineName)
	if err != nil {
		return
	}
	keys, _ := o.store.Keys(o.ctx, pipelineName) // the checker reports a failure
	for _, key := range keys {
		if !key.Held || o.dice.oneIn(2) {
			continue
		}
		o.trace.add("operator", "skips a change of %s %s", key.Table, key.KeyJSON)
		if p.HasWorkflow(key.KeyStatus) {
			o.temporal.signal(supervisor.KeyWorkflowID(pipelineName, key.KeyStatus), protocol.SignalSkip)
			continue
		}
		if err := queue.Skip(o.ctx, o.store, p, key); err != nil {
			o.trace.add("operator", "cannot: %v", err)
		}
	}
}

// redrive leaves the letters of a pipeline of whole transactions, as they would go out alone.
func (o *operator) redrive() {
	p, err := o.store.Pipeline(o.ctx, pipelineName)
	if err != nil || o.plan.keepsTransactions() {
		return
	}
	letters, _ := o.store.DeadLetters(o.ctx, pipelineName) // the checker reports a failure
	o.checker.noteLetters()
	for _, letter := range letters {
		err := o.store.Redrive(o.ctx, p, letter.ID, false)
		if err == nil {
			o.trace.note("operator", letterRedriven)
		}
	}
}
