package chaos_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

const (
	// closePatience is twice the time in which children must stop by themselves.
	closePatience = time.Minute
	tellersPause  = 50 * time.Millisecond
)

// A run is one plan being played.
type run struct {
	*testbed.Bed
	source
	plan   plan
	sink   target
	watch  *watch
	teller *audit.Teller // of a bank's replica
	struck tally
	// env is what the run's programs need beyond the bed's environment.
	env []string
	// raiseCeiling lets out the end of a generated stream.
	raiseCeiling func()

	// An operation sets the key that it puts out of step, and how to mend that after the storm.
	meddled string
	mend    func() error

	// Only one lane touches the workers.
	binary   string
	workers  []worker
	launches int

	mu      sync.Mutex
	journal []string
}

func newRun(t *testing.T, p plan) *run {
	binary, err := testbed.Binary(t.Context(), cmp.Or(p.sink.worker, "./worker"), p.buildTags...)
	require.NoError(t, err)
	_, err = testbed.Binary(t.Context(), "./starter") // or its first use would stop the storm
	require.NoError(t, err)
	r := &run{Bed: newBed(t, p), plan: p, binary: binary, workers: make([]worker, p.workers)}
	r.Dir, err = os.MkdirTemp("", fmt.Sprintf("tideline-chaos-%d-", p.seed))
	require.NoError(t, err)
	r.sink = p.sink.open(r)
	r.Settings.Sink.Timeout = tideline.Duration(sinkTimeout)
	r.Settings.FailoverTimeout = tideline.Duration(failoverTimeout)
	r.Settings.Limits = p.limits

	t.Cleanup(r.remove)
	for slot := range r.workers {
		require.NoError(t, r.startWorker(slot))
	}
	r.Until("the workers have started", func() bool {
		require.NoError(t, r.tendWorkers())
		return !slices.ContainsFunc(r.workers, func(w worker) bool { return !w.hasStarted() })
	})
	r.openSource()
	return r
}

// newBed gives a bed a Temporal server of its own, which outlasts the bed's cleanup.
func newBed(t *testing.T, p plan) *testbed.Bed {
	if p.sharesTemporal {
		return testbed.New(t, p.sequencing)
	}
	server, err := devstack.StartTemporal(t.Context(),
		devstack.TemporalOptions{DBFile: filepath.Join(t.TempDir(), "temporal.db")})
	require.NoError(t, err)
	t.Cleanup(server.Stop)
	c, err := testbed.Dial(t.Context(), server)
	require.NoError(t, err)
	t.Cleanup(c.Close)
	b := testbed.New(t, p.sequencing)
	b.Temporal, b.Client = server, c
	return b
}

func (r *run) remove() {
	if r.T.Failed() || *keepLogs {
		r.T.Logf("%s\nthe workers' logs are in %s", r.describe(), r.Dir)
	} else {
		defer os.RemoveAll(r.Dir)
	}
	for _, w := range r.workers {
		if w.Process != nil {
			w.Kill()
		}
	}
}

// note adds to the journal, which is printed on failure.
func (r *run) note(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.journal = append(r.journal, clock(time.Now())+" "+fmt.Sprintf(format, args...))
}

// begin starts the pipeline, and watches it from its first epoch on.
func (r *run) begin() {
	require.NoError(r.T, r.startPipeline())
	r.Until("the pipeline has begun", func() bool {
		_, err := r.isComplete()
		require.NoError(r.T, err)
		_, err = r.Store().Pipeline(r.T.Context(), r.Name)
		return err == nil
	})
	r.watch = startWatch(r)
	if replica, ok := r.sink.(replicaTarget); ok && r.plan.workload.Bank {
		start := r.Settings.Source.Start.Time
		r.teller = audit.StartTeller(tellersPause, func() (audit.Rows, error) {
			if r.plan.snapshot && !r.watch.latest().Watermark().After(start) {
				return nil, nil // half a copy is no state of the source
			}
			return replica.read()
		})
		r.T.Cleanup(func() { _ = r.teller.Stop() }) // the verdict has seen the error
	}
}

// storm plays the schedule, and returns with every fault lifted.
func (r *run) storm() {
	r.raiseCeiling = r.holdAll(r.ceiling)
	if r.stream != nil {
		r.stream.SetChaos(simulator.Chaos{
			Seed:               r.plan.seed,
			Cut:                0.1,
			CloseOK:            0.1,
			CloseCancelled:     0.05,
			CloseOKWhenBounded: r.plan.detectsEarlyCloses(),
			Slow:               0.3,
			Chunk:              0.2,
		})
	}
	p := &pace{began: time.Now()}
	failures := make([]error, len(r.plan.lanes))
	var playing sync.WaitGroup
	for i, lane := range r.plan.lanes {
		playing.Go(func() { failures[i] = r.play(lane, p) })
	}
	done := make(chan struct{})
	go func() {
		playing.Wait()
		close(done)
	}()
	err := p.keep(r, done)
	<-done
	require.NoError(r.T, errors.Join(append(failures, err, r.tendWorkers())...))
	if r.mend != nil {
		require.NoError(r.T, r.mend())
	}
	if r.plan.standstill != nil {
		require.NoError(r.T, r.play([]event{*r.plan.standstill}, p))
	}
	if r.stream != nil {
		r.stream.Heal()
	}
	r.note("healed")
}

func (r *run) play(lane []event, p *pace) error {
	for _, e := range lane {
		p.waitUntil(e.at)
		r.note("begin: %s", e.name)
		struck, err := e.strike(r, e)
		r.note("end: %s (struck: %t)", e.name, struck)
		if err != nil {
			return fmt.Errorf("%s: %w", e.name, err)
		}
		if struck {
			r.struck.add(e.name, 1)
		}
	}
	return nil
}

// complete requires the pipeline to reach its end with no help from an operator.
// A writer's end is known only now, so its pipeline is then told to complete.
func (r *run) complete() {
	unaided := func(what string, reached func() bool) {
		r.Until(what, func() bool {
			require.NoError(r.T, r.tendWorkers())
			done, err := r.isComplete()
			require.NoError(r.T, err)
			time.Sleep(sampleInterval)
			return done || reached()
		})
	}
	if r.stopWriting != nil {
		require.NoError(r.T, r.stopWriting())
		unaided("the pipeline passes the last change", func() bool {
			return r.watch.latest().Pipeline.Watermark.After(r.timeline.Last())
		})
		require.NoError(r.T, r.order("stop", r.Name))
		r.EndAt(time.Now())
		require.NoError(r.T, r.startPipeline())
	}
	unaided("the pipeline completes", func() bool { return false })
}

// verdict gathers the evidence of a completed run, and checks it.
func (r *run) verdict() verdict {
	e := evidence{
		truth:             r.truth(),
		meddled:           r.meddled,
		wholeTransactions: !r.plan.sequencesKeys(),
		storedRows:        make(map[string]int),
	}
	within(closePatience, func() bool {
		e.openWorkflows = slices.DeleteFunc(r.Workflows("ExecutionStatus = 'Running'"), func(id string) bool {
			return !r.IsRunning(id)
		})
		return len(e.openWorkflows) == 0
	})
	require.NoError(r.T, r.watch.stop())
	e.samples, e.standstills = r.watch.samples, r.watch.standstills
	if r.teller != nil {
		require.NoError(r.T, r.teller.Stop())
		require.NotZero(r.T, r.teller.Findings().States, "the teller saw nothing")
		e.tornBooks = r.teller.Findings().Torn
	}
	require.NoError(r.T, r.tendWorkers())

	db, err := r.Spanner.Client(r.T.Context(), r.Metadata)
	require.NoError(r.T, err)
	defer db.Close()
	for _, table := range []string{"TidelineKeys", "TidelineQueue", "TidelineDeadLetters"} {
		require.NoError(r.T, db.Single().Read(r.T.Context(), table, spanner.AllKeys(), []string{"Pipeline"}).
			Do(func(*spanner.Row) error {
				e.storedRows[table]++
				return nil
			}))
	}
	return check(e)
}
