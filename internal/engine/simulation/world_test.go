package simulation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/metric/noop"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/monitor"
	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/memory"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/telemetry"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// recovery is how long a pipeline may take to reach its end once all has healed.
	recovery = 20 * time.Minute
	// windDown is how long its workflows may stay open after that.
	windDown = 2 * time.Minute
	// lookInterval is how often the checker surveys the pipeline.
	lookInterval = 2 * time.Second
)

// A world is one run: the outside services, the workers and the checker.
type world struct {
	plan    *plan
	dice    *dice
	trace   *trace
	checker *checker
	metrics *telemetry.Metrics

	stream *modelStream
	// start is where the pipeline begins in the stream.
	start time.Time

	db *memory.DB
	// store is reached with no delay and no fault.
	store    *metadata.Store
	sink     modelSink
	temporal *temporal
	// connect and newReviewer give a worker its source and its sink.
	connect     func(*worker, engine.Call) engine.Connection
	newReviewer func(*worker) monitor.Reviewer
	// outcast is nil unless the plan has one.
	outcast *worker
	// inBulk is what the last survey under `sequencing: auto` showed.
	inBulk bool

	// badCommits and lostResults count the faults of those kinds that last.
	badCommits, lostResults atomic.Int64
	lives                   atomic.Int64

	// ctx ends with the run. background then waits for all that is left.
	ctx                context.Context
	finish             context.CancelFunc
	faults, background sync.WaitGroup
}

func newWorld(p *plan) (*world, error) {
	db, dbErr := memory.New(metadata.DDL())
	metrics, metricsErr := telemetry.New(noop.NewMeterProvider())
	if err := errors.Join(dbErr, metricsErr); err != nil {
		return nil, err
	}
	timeline := newTimeline(p.workload, newDice(p.seed, forTimeline))
	w := &world{
		plan: p, dice: newDice(p.seed, forWorld), trace: newTrace(), metrics: metrics,
		stream: newModelStream(timeline), start: timeline.start, db: db, store: metadata.New(db),
		connect: (*worker).connect, newReviewer: func(*worker) monitor.Reviewer { return fixedSchema{} },
	}
	if p.settings.Source.Snapshot {
		w.start = timeline.mods[p.workload.backlog/2].at
	}
	w.checker = newChecker(p, w.trace, w.store, owedFrom(p, timeline, w.start))
	w.temporal = &temporal{world: w, runs: make(map[string]*run)}
	w.ctx, w.finish = context.WithCancel(context.Background())
	return w, nil
}

// when gives a time as the trace does.
func (w *world) when(t time.Time) string {
	if t.IsZero() {
		return "never"
	}
	return fmt.Sprintf("%.3f", t.Sub(w.trace.began).Seconds())
}

func (w *world) run() {
	defer w.close()
	for range w.plan.workers {
		w.startWorker()
	}
	if w.plan.hasOutcast {
		w.outcast = w.startWorker()
	}
	day, endDay := context.WithCancel(w.ctx)
	o := newOperator(w)
	w.faults.Go(func() { w.strike(day) })
	w.faults.Go(func() { o.work(day) })
	w.watchUntil(w.plan.day, func(*metadata.Survey) bool { return false })
	endDay()
	w.faults.Wait()
	w.trace.add("fault", "all is healed")
	if w.checker.firstBreach() == nil {
		w.requireRecovery(o)
	}
}

func (w *world) requireRecovery(o *operator) {
	// A pipeline that has a later end, or none, needs no restart to go on. It gets its end once it has caught up.
	last := w.stream.last
	if w.temporal.find(pipelineName) != nil && (o.end.IsZero() || o.end.After(last)) {
		w.requireWithin(recovery, "catch up", func(s *metadata.Survey) bool {
			return s.Watermark().After(last) || w.temporal.find(pipelineName) == nil
		})
	}
	o.stop()
	o.end = slices.MaxFunc([]time.Time{o.end, last}, time.Time.Compare)
	o.insistOnStart()
	w.requireWithin(recovery, "complete", func(s *metadata.Survey) bool {
		closed := w.temporal.find(pipelineName) == nil
		return closed && s.Pipeline.State == metadata.Completed && s.Watermark().After(o.end)
	})
	w.checker.requireSettledBefore(last.Add(time.Nanosecond), "the end")
	w.requireWithin(windDown, "close its workflows", func(*metadata.Survey) bool {
		return len(w.temporal.running()) == 0
	})
}

func (w *world) requireWithin(patience time.Duration, what string, done func(*metadata.Survey) bool) {
	inTime := w.watchUntil(patience, done)
	if inTime || w.checker.firstBreach() != nil {
		return
	}
	state := "nothing is stored"
	survey, err := w.store.Survey(w.ctx, pipelineName)
	if err == nil {
		s := status.Of(survey)
		state = fmt.Sprintf("%s at %s, partitions %+v, %d changes and %d keys queued, %d held, problems %q",
			s.State, w.when(s.Watermark), s.Partitions, s.QueuedChanges, s.QueuedKeys, s.HeldKeys, s.Problems)
	}
	w.checker.fail(rowKey{}, "stuck: the pipeline did not %s within %s. Running: %v. Status: %s",
		what, patience, w.temporal.running(), state)
}

// watchUntil has the checker judge the pipeline until it is done, a promise is broken or patience ends.
func (w *world) watchUntil(patience time.Duration, done func(*metadata.Survey) bool) bool {
	ctx, cancel := context.WithTimeout(w.ctx, patience)
	defer cancel()
	for w.checker.firstBreach() == nil && wait.Sleep(ctx, lookInterval) == nil {
		survey, err := w.store.Survey(w.ctx, pipelineName)
		if err != nil {
			continue
		}
		w.checker.judge(survey)
		w.countEvents(status.Of(survey))
		w.countWay(survey)
		if len(survey.Notes.Excuses) > 0 {
			w.trace.count(excuseNoted)
		}
		if done(survey) {
			return true
		}
	}
	return false
}

func (w *world) countEvents(s protocol.Status) {
	if s.HeldKeys > 0 {
		w.trace.count(keyHeld)
	}
	if len(s.HeldTables) > 0 {
		w.trace.count(tableHeld)
	}
	if slices.ContainsFunc(s.Causes, func(c protocol.Cause) bool { return c.Kind == protocol.KindLimit }) {
		w.trace.count(limitReached)
	}
}

// countWay counts the turns of a pipeline that runs under `sequencing: auto`.
func (w *world) countWay(s *metadata.Survey) {
	if s.Pipeline.Settings.Sequencing != tideline.SequencingAuto || s.Pipeline.State != metadata.Running {
		w.inBulk = false
		return
	}
	inBulk := s.Notes.Bulk.Lasts(s.At)
	switch {
	case inBulk && !w.inBulk:
		w.trace.note("status", wentInBulk)
	case !inBulk && w.inBulk:
		w.trace.note("status", turnedCalm)
	}
	w.inBulk = inBulk
}

// close returns once every goroutine has ended. The bubble fails a run that leaves one.
func (w *world) close() {
	for _, last := range w.temporal.polling() {
		last.kill()
	}
	w.finish()
	w.background.Wait()
	// Some goroutines end only after a timer of their own.
	time.Sleep(time.Minute)
}
