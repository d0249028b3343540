package simulation

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/engine/queue"
	"github.com/tideline-cdc/tideline/internal/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// orderInterval is the mean time between two orders.
	orderInterval = 50 * time.Second
	// stopPatience is how long an operator waits for a stop before forcing it.
	stopPatience = time.Minute
)

// An operator does what the commands do, one at a time.
type operator struct {
	*world
	dice     *dice
	settings tideline.Pipeline
	end      time.Time
	starts   int
}

func newOperator(w *world) *operator {
	o := &operator{world: w, dice: newDice(w.plan.seed, 2), settings: w.plan.settings}
	if w.plan.firstEnd > 0 {
		o.end = time.Now().Add(w.plan.firstEnd)
	}
	return o
}

// work gives orders until ctx ends.
func (o *operator) work(ctx context.Context) {
	orders := []func(){o.applySettings, o.moveEnd, o.moveEnd, o.pauseAWhile, o.rewind, o.retryAll, o.skipKey, o.redrive}
	o.start()
	for wait.Sleep(ctx, time.Duration(o.dice.below(int(2*orderInterval)))) == nil {
		order := pick(o.dice, orders...)
		if o.temporal.find(pipelineName) == nil { // it has completed, or could not begin
			order = o.moveEnd
		}
		order()
	}
}

func (o *operator) definition() (metadata.Definition, error) {
	file, err := json.Marshal(o.settings)
	if err != nil {
		return metadata.Definition{}, err
	}
	settings, err := pipelinefile.Parse(file)
	form := stream.Form{Dialect: schema.GoogleSQL, Mutable: o.plan.workload.Mutable}
	if o.plan.workload.Dialect == simulator.PostgreSQL {
		form.Dialect = schema.PostgreSQL
	}
	return metadata.Definition{Settings: settings, Form: form, End: o.end.UTC(), Retention: tideline.Duration(7 * 24 * time.Hour)}, err
}

func (o *operator) start() {
	definition, err := o.definition()
	if err != nil {
		o.checker.fail("", "the plan's settings are not valid: %v", err)
		return
	}
	o.starts++
	owner := fmt.Sprint("start", o.starts)
	o.trace.add("operator", "%s: %s, %d shards, end %s", owner, o.settings.Sequencing, o.settings.Shards, o.when(o.end))
	begin := func(ctx context.Context, w *worker) (protocol.Began, error) { return w.begin(ctx, owner, definition) }
	o.temporal.ensure(pipelineName, owner, protocol.Ref{}, func(r *run) { o.temporal.detectPartitions(r, begin) })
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
	if !o.plan.calm && o.dice.oneIn(4) {
		patience = 0
	}
	o.trace.add("operator", "stops the pipeline, by force after %s", patience)
	o.temporal.signal(pipelineName, signalStop)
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
	if later := pick(o.dice, 0, 20*time.Second, 2*time.Minute); later == 0 {
		o.end = time.Time{}
	} else if !o.end.IsZero() {
		o.end = o.end.Add(later)
	}
	o.start()
}

func (o *operator) pauseAWhile() {
	o.trace.add("operator", "pauses")
	o.temporal.signal(pipelineName, protocol.SignalPause)
	time.Sleep(o.dice.upTo(2 * time.Minute))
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
	o.checker.expectRewind(survey.Pipeline.Epoch)
	err = o.store.Rewind(o.ctx, survey.Pipeline.Term, to)
	o.trace.add("operator", "rewinds to %s: %v", o.when(to), err)
	if err == nil {
		o.trace.count(rewound)
	}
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
		} else if err := queue.Skip(o.ctx, o.store, p, key); err != nil {
			o.trace.add("operator", "cannot: %v", err)
		}
	}
}

// redrive leaves the letters of a pipeline of whole transactions, as they would go out alone.
func (o *operator) redrive() {
	p, err := o.store.Pipeline(o.ctx, pipelineName)
	if err != nil || o.plan.steady && p.IsTransactional() {
		return
	}
	letters, _ := o.store.DeadLetters(o.ctx, pipelineName) // the checker reports a failure
	o.checker.noteLetters()
	for _, letter := range letters {
		if o.store.Redrive(o.ctx, p, letter.ID, false) == nil {
			o.trace.note("operator", letterRedriven)
		}
	}
}
