// Package monitor watches, on each worker, the pipelines that the worker has
// served. It takes their pulse, feeds the gauges and the health endpoint, logs
// each change of the verdict, and frees the shards of a worker that has died.
package monitor

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	tick = 500 * time.Millisecond
	// callTimeout ends what Spanner's and Temporal's clients would retry for ever.
	callTimeout = 10 * time.Second
	// afterlife is how long a pipeline that has ended is still reported, so that
	// its silence is not taken for the loss of its workers.
	afterlife = 10 * time.Minute
)

// Config is what a monitor is made with.
type Config struct {
	// Worker is this worker's identity in Temporal.
	Worker      string
	Launcher    supervisor.Launcher
	Store       func(ctx context.Context, database string) (*metadata.Store, error)
	Report      func(protocol.Ref) Report
	NewReviewer func() Reviewer
	Logger      *slog.Logger
}

// A Report is what only this worker knows of a pipeline.
type Report struct {
	// Trouble is how its writes fail. The Hint is empty if they do not.
	Trouble metadata.Trouble
	Bulk    metadata.Bulk
}

// A Monitor is one worker's.
type Monitor struct {
	Config
	ctx    context.Context
	cancel context.CancelFunc
	all    sync.WaitGroup

	mu      sync.Mutex
	watches map[place]*watch
}

type place struct{ metadata, pipeline string }

// New returns a monitor. The caller must close it.
func New(config Config) *Monitor {
	ctx, cancel := context.WithCancel(context.Background())
	return &Monitor{Config: config, ctx: ctx, cancel: cancel, watches: make(map[place]*watch)}
}

// Close ends the watching.
func (m *Monitor) Close() {
	m.mu.Lock()
	m.cancel()
	m.mu.Unlock()
	m.all.Wait()
}

// Watch has a pipeline watched for as long as it runs or is paused.
func (m *Monitor) Watch(ref protocol.Ref) { m.WatchInOutage(ref, nil) }

// WatchInOutage is Watch for a pipeline whose metadata the caller has just failed to read.
func (m *Monitor) WatchInOutage(ref protocol.Ref, outage error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	at := place{ref.Metadata, ref.Pipeline}
	if old := m.watches[at]; old != nil && old.endedAt.IsZero() || m.ctx.Err() != nil {
		return
	}
	w := &watch{
		Config: m.Config, monitor: m, ref: ref, outage: outage,
		logger: m.Logger.With("pipeline", ref.Pipeline), review: make(chan struct{}, 1),
	}
	m.watches[at] = w
	m.all.Go(func() {
		w.run(m.ctx)
		m.mu.Lock()
		defer m.mu.Unlock()
		w.endedAt = time.Now()
		w.outage = nil
	})
}

// Statuses returns the last status of each pipeline that is watched, or lately was.
func (m *Monitor) Statuses() (statuses []protocol.Status) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.watches, func(_ place, w *watch) bool {
		return !w.endedAt.IsZero() && time.Since(w.endedAt) > afterlife
	})
	for _, w := range m.watches {
		if w.status.State != "" {
			statuses = append(statuses, w.status)
		}
	}
	return statuses
}

// Observe takes in a status that was read for another purpose, which keeps the
// gauges as fresh as the detector's page.
func (m *Monitor) Observe(ref protocol.Ref, s protocol.Status) {
	m.mu.Lock()
	w := m.watches[place{ref.Metadata, ref.Pipeline}]
	m.mu.Unlock()
	if w != nil {
		w.report(s)
	}
}

// A watch is of one pipeline.
type watch struct {
	Config
	monitor *Monitor
	ref     protocol.Ref
	logger  *slog.Logger
	// review has a value when it is this worker's turn to look at the source's schema.
	review chan struct{}

	// The monitor's lock guards these.
	status  protocol.Status
	endedAt time.Time
	// outage is why the last survey failed, if it did.
	outage error

	// pipeline and store are as of the last survey, and told is what this worker last stored.
	pipeline *metadata.Pipeline
	store    *metadata.Store
	told     Report
	// suspects are the shards that the last survey found without a sign of life.
	suspects []int64
	// hasPeers is true if it found a lease of another worker's.
	hasPeers bool
	// stalled is true while the metadata database does not answer in time. No shard is
	// freed then, nor afterwards before patientUntil.
	stalled      bool
	patientUntil time.Time
}

func (w *watch) run(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	var reviews sync.WaitGroup
	defer reviews.Wait()
	defer cancel()
	reviews.Go(func() { w.keepReviewing(ctx) })
	var surveyed, looked time.Time
	for first := true; first || wait.Sleep(ctx, tick) == nil; first = false {
		own := w.Report(w.ref)
		urgent := w.isNews(own) || w.monitor.Outage(w.ref) != nil
		if since := time.Since(surveyed); since >= status.PulseInterval || urgent && since >= time.Second {
			surveyed = time.Now()
			over := w.survey(ctx, own)
			if over {
				return
			}
		}
		p := w.pipeline
		if p != nil && p.State == metadata.Running && (w.hasPeers || len(w.suspects) > 0) &&
			time.Since(looked) >= time.Duration(p.Settings.FailoverTimeout)/8 {
			looked = time.Now()
			w.freeShards(ctx, w.store)
		}
	}
}

// isNews reports whether status would change with the report.
func (w *watch) isNews(own Report) bool {
	now := time.Now()
	return own.Trouble.Hint != w.told.Trouble.Hint || own.Bulk.Lasts(now) && !w.told.Bulk.Lasts(now)
}

// survey reports whether the pipeline is over.
func (w *watch) survey(ctx context.Context, own Report) (over bool) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	began := time.Now()
	store, err := w.Store(ctx, w.ref.Metadata)
	var survey *metadata.Survey
	if err == nil {
		survey, err = store.Survey(ctx, w.ref.Pipeline)
	}
	if errors.Is(err, metadata.ErrNotFound) {
		w.report(protocol.Status{Pipeline: w.ref.Pipeline, State: protocol.Stopped})
		return true
	} else if err != nil {
		w.stalled = true
		w.setOutage(err)
		w.reportOutage(err)
		return w.hasNoDetector(ctx)
	}
	w.setOutage(nil)
	w.pipeline, w.store = survey.Pipeline, store
	if state := w.pipeline.State; state == metadata.Stopped || state == metadata.Completed {
		w.report(status.Of(survey))
		return true
	}
	// A worker that cannot reach Temporal does not count as one that looks after the pipeline.
	if taskQueue, err := w.Launcher.TaskQueueOf(ctx, w.pipeline.Term); err == nil && taskQueue == "" {
		w.report(status.In(protocol.Stopped, survey))
		return true
	} else if err == nil && w.pipeline.State == metadata.Running {
		w.takePulse(ctx, survey, own)
	}
	w.takeReviewTurn(ctx, store, survey)
	w.stalled = w.stalled || time.Since(began) > time.Duration(w.pipeline.Settings.FailoverTimeout)/2
	// The keeper has no lease to go by, so its heartbeats tell whether it lives.
	w.suspects = slices.DeleteFunc(supervisor.FindSuspects(survey, false).Shards, func(shard int64) bool {
		return shard == protocol.AuditShard
	})
	w.hasPeers = slices.ContainsFunc(survey.Shards, func(s metadata.Shard) bool {
		return s.Lease != 0 && s.Worker != w.Worker
	})
	w.report(status.Of(survey))
	return false
}

// takePulse stores the next pulse, unless another worker has just done so, and this
// worker's report. A failure shows as a pulse that is old.
func (w *watch) takePulse(ctx context.Context, survey *metadata.Survey, own Report) {
	due := survey.At.Sub(survey.Notes.Pulse.At) >= status.PulseInterval*3/4
	if !due && own.Trouble.Hint == "" && w.told.Trouble.Hint == "" && !own.Bulk.At.After(survey.Notes.Bulk.At) {
		w.told = own
		return
	}
	own.Trouble.At = survey.At
	w.addReport(&survey.Notes, own)
	if due {
		survey.Notes.Pulse = status.NextPulse(survey)
	}
	err := w.store.UpdateNotes(ctx, w.pipeline.Term, func(n *metadata.Notes) {
		w.addReport(n, own)
		if survey.Notes.Pulse.At.After(n.Pulse.At) {
			n.Pulse = survey.Notes.Pulse
		}
	})
	if err == nil {
		w.told = own
	}
}

func (w *watch) addReport(n *metadata.Notes, own Report) {
	maps.DeleteFunc(n.Sinks, func(_ string, t metadata.Trouble) bool { return own.Trouble.At.Sub(t.At) > time.Minute })
	n.SetTrouble(w.Worker, own.Trouble)
	if own.Bulk.At.After(n.Bulk.At) {
		n.Bulk = own.Bulk
	}
}

func kindsOf(s protocol.Status) (kinds []protocol.Kind) {
	for _, cause := range s.Causes {
		kinds = append(kinds, cause.Kind)
	}
	return slices.Compact(kinds)
}

// report logs a line for each change of the verdict, and none while it stands.
func (w *watch) report(s protocol.Status) {
	w.monitor.mu.Lock()
	last := w.status
	if !s.At.IsZero() && s.At.Before(last.At) {
		w.monitor.mu.Unlock()
		return
	}
	w.status = s
	w.monitor.mu.Unlock()
	switch {
	case s.State == last.State && s.Healthy == last.Healthy &&
		slices.Equal(kindsOf(s), kindsOf(last)) && (s.HeldKeys == 0) == (last.HeldKeys == 0):
	case s.State != protocol.Running:
		w.logger.Info("the pipeline is " + string(s.State))
	case s.Healthy:
		w.logger.Info("the pipeline is running and healthy")
	default:
		w.logger.Warn("the pipeline needs attention", "problems", s.Problems, "heldKeys", s.HeldKeys)
	}
}
