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
	"google.golang.org/grpc/test/bufconn"

	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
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
	pipeBytes    = 32 << 10
)

// A world is one run: the outside services, the workers and the checker.
type world struct {
	plan    *plan
	dice    *dice
	trace   *trace
	checker *checker
	metrics *telemetry.Metrics

	// changes are the source's, and start is where the pipeline begins among them.
	changes    []simulator.Change
	start      time.Time
	pipe       *bufconn.Listener
	stream     *simulator.Stream
	stopStream func()

	db *memory.DB
	// store is reached with no delay and no fault.
	store    *metadata.Store
	sink     modelSink
	temporal *temporal

	// badCommits and lostResults count the faults of those kinds that last.
	badCommits, lostResults atomic.Int64
	lives                   atomic.Int64

	// ctx ends with the run. background then waits for all that is left.
	ctx                context.Context
	finish             context.CancelFunc
	faults, background sync.WaitGroup
}

func newWorld(p *plan) (*world, error) {
	w := &world{plan: p, dice: newDice(p.seed, 3), trace: newTrace(), pipe: bufconn.Listen(pipeBytes)}
	timeline, generateErr := simulator.Generate(p.workload)
	db, dbErr := memory.New(metadata.DDL())
	metrics, metricsErr := telemetry.New(noop.NewMeterProvider())
	if err := errors.Join(generateErr, dbErr, metricsErr); err != nil {
		return nil, err
	}
	w.db, w.store, w.metrics = db, metadata.New(db), metrics
	w.changes, w.start = timeline.Changes(), timeline.Config().Start
	if p.settings.Source.Snapshot {
		w.start = w.changes[p.workload.Backlog/2].Commit
	}
	w.checker = newChecker(p, w.trace, w.store, w.changes, w.start)
	w.stream, w.stopStream = simulator.ServeAlone(w.pipe, sourceDatabase, timeline)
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
	day, endDay := context.WithCancel(w.ctx)
	o := newOperator(w)
	w.faults.Go(func() { w.strike(day) })
	w.faults.Go(func() { o.work(day) })
	w.watchUntil(badDay, func(*metadata.Survey) bool { return false })
	endDay()
	w.faults.Wait()
	w.stream.Heal()
	w.trace.add("fault", "all is healed")
	if w.checker.firstBreach() == nil {
		w.requireRecovery(o)
	}
}

func (w *world) requireRecovery(o *operator) {
	// A pipeline that has a later end, or none, needs no restart to go on. It gets its end once it has caught up.
	last := w.stream.Timeline.Last()
	if w.temporal.find(pipelineName) != nil && (o.end.IsZero() || o.end.After(last)) {
		w.requireWithin(recovery, "catch up", func(s *metadata.Survey) bool {
			return s.Watermark().After(last) || w.temporal.find(pipelineName) == nil
		})
	}
	o.stop()
	o.end = slices.MaxFunc([]time.Time{o.end, last}, time.Time.Compare)
	o.start()
	w.requireWithin(recovery, "complete", func(s *metadata.Survey) bool {
		return w.temporal.find(pipelineName) == nil && s.Pipeline.State == metadata.Completed && s.Watermark().After(o.end)
	})
	w.checker.requireSettledBefore(last.Add(time.Nanosecond), "the end")
	w.requireWithin(windDown, "close its workflows", func(*metadata.Survey) bool { return len(w.temporal.running()) == 0 })
}

func (w *world) requireWithin(patience time.Duration, what string, done func(*metadata.Survey) bool) {
	if w.watchUntil(patience, done) || w.checker.firstBreach() != nil {
		return
	}
	state := "nothing is stored"
	if survey, err := w.store.Survey(w.ctx, pipelineName); err == nil {
		s := status.Of(survey)
		state = fmt.Sprintf("%s at %s, partitions %+v, %d changes and %d keys queued, %d held, problems %q",
			s.State, w.when(s.Watermark), s.Partitions, s.QueuedChanges, s.QueuedKeys, s.HeldKeys, s.Problems)
	}
	w.checker.fail("", "stuck: the pipeline did not %s within %s. Running: %v. Status: %s", what, patience, w.temporal.running(), state)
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

// close returns once every goroutine has ended. The bubble fails a run that leaves one.
func (w *world) close() {
	for _, last := range w.temporal.polling() {
		last.kill()
	}
	w.finish()
	w.background.Wait()
	w.stopStream()
	// Some goroutines end only after a timer of their own.
	time.Sleep(time.Minute)
}
