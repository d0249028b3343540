package testbed

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

// Patience is how long a test waits for anything. It is no speed check.
// TIDELINE_TEST_PATIENCE=30s shortens it, for a test that is expected to fail.
var Patience = func() time.Duration {
	patience, err := time.ParseDuration(cmp.Or(os.Getenv("TIDELINE_TEST_PATIENCE"), "5m"))
	if err != nil {
		panic("TIDELINE_TEST_PATIENCE: " + err.Error())
	}
	return patience
}()

// Long is true under `make test-long`, which sets TIDELINE_TEST_LONG.
var Long = os.Getenv("TIDELINE_TEST_LONG") != ""

// LongIf leaves a dear variant of a test to `make test-long`.
func LongIf(t *testing.T, dear bool) {
	t.Helper()
	if dear && !Long {
		t.Skip("make test-long runs this variant")
	}
}

var beds atomic.Int64

// A Bed is one test's pipeline, with a task queue, databases, a simulator and
// a webhook receiver of its own.
type Bed struct {
	Servers
	T *testing.T
	// Name is the name of the pipeline and of the task queue.
	Name string
	// Dir is the workers' TIDELINE_FILE_ROOT, and holds their logs.
	Dir string
	// Source and Metadata are database names.
	Source, Metadata string
	// Simulator is the workers' way to Spanner, simulated stream or not.
	Simulator *simulator.Server
	// FrontEnd is nil until ThroughFrontEnd puts it before the simulator.
	FrontEnd *frontend.Server
	Sink     *Receiver
	// Settings is the pipeline that Start starts: stream "changes" into Sink,
	// with short timers.
	Settings tideline.Pipeline

	workers []*devstack.Process
	store   *metadata.Store
}

// New returns a bed that is removed when the test ends.
func New(t *testing.T, sequencing tideline.Sequencing) *Bed {
	t.Helper()
	b := &Bed{Servers: shared, T: t, Name: fmt.Sprintf("p%d", beds.Add(1)), Dir: t.TempDir(), Sink: NewReceiver()}
	b.Source, b.Metadata = b.Database("source"), b.Database("metadata")
	var err error
	b.Simulator, err = simulator.Start(simulator.Options{Upstream: b.Spanner.Addr})
	require.NoError(t, err)
	second := tideline.Duration(time.Second)
	b.Settings = tideline.Pipeline{
		Source:     tideline.Source{Database: b.Source, Stream: "changes", HeartbeatInterval: second},
		Metadata:   tideline.Metadata{Database: b.Metadata},
		Sink:       tideline.SinkConfig{Type: "webhook", URL: b.Sink.URL},
		Sequencing: sequencing, ResumeDuration: second,
	}
	t.Cleanup(b.remove)
	return b
}

// InKeyedSettings runs a test in parallel under each sequencing that keeps order by key.
// They are one lane, so all but the default are left to `make test-long`.
func InKeyedSettings(t *testing.T, test func(t *testing.T, b *Bed)) {
	t.Parallel()
	for _, sequencing := range []tideline.Sequencing{
		tideline.SequencingAuto, tideline.SequencingWorkflow, tideline.SequencingExpress,
	} {
		t.Run(string(sequencing), func(t *testing.T) {
			LongIf(t, sequencing != tideline.SequencingAuto)
			t.Parallel()
			test(t, New(t, sequencing))
		})
	}
}

func (b *Bed) remove() {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	if b.T.Failed() {
		status, err := b.query(ctx)
		b.T.Logf("status: %+v (%v)", status, err)
		for i, worker := range b.workers {
			b.T.Logf("worker %d:\n%s", i, worker.LogTail())
		}
	}
	// Any of these may have ended, or never have begun.
	_ = b.Client.TerminateWorkflow(ctx, b.Name, "", "the test has ended")
	for _, worker := range b.workers {
		worker.Kill()
	}
	if b.store != nil {
		b.store.Close()
	}
	b.stopFrontEnd()
	b.Simulator.Stop()
	b.Sink.Close()
	_ = b.Spanner.DropDatabase(ctx, b.Source)
	_ = b.Spanner.DropDatabase(ctx, b.Metadata)
}

// Database returns a database name that is this test's own.
func (b *Bed) Database(role string) string {
	return b.Spanner.Instance + "/databases/" + b.Name + "-" + role
}

// Simulate serves a timeline as the source, and has the pipeline start where it does.
func (b *Bed) Simulate(timeline *simulator.Timeline) *simulator.Stream {
	b.T.Helper()
	stream, err := b.Simulator.CreateDatabase(b.T.Context(), b.Source, timeline)
	require.NoError(b.T, err)
	b.Settings.Source.Start = tideline.Moment{Time: timeline.Config().Start}
	return stream
}

// CreateSource creates the source on the emulator. Its DDL must create the
// stream "changes". The pipeline will start at the present.
func (b *Bed) CreateSource(dialect schema.Dialect, ddl ...string) *spanner.Client {
	b.T.Helper()
	_, err := b.Spanner.CreateDatabase(b.T.Context(), filepath.Base(b.Source), dialect, ddl...)
	require.NoError(b.T, err)
	db, err := b.Spanner.Client(b.T.Context(), b.Source)
	require.NoError(b.T, err)
	b.T.Cleanup(db.Close)
	txn := db.Single()
	require.NoError(b.T,
		txn.Query(b.T.Context(), spanner.NewStatement("SELECT 1")).Do(func(*spanner.Row) error { return nil }))
	b.Settings.Source.Start.Time, err = txn.Timestamp()
	require.NoError(b.T, err)
	return db
}

// EndAt sets the pipeline's end.
func (b *Bed) EndAt(t time.Time) { b.Settings.Source.End = tideline.Moment{Time: t} }

// Env is the environment of this test's workers and CLI.
func (b *Bed) Env() []string {
	toSpanner := append(b.Spanner.Env(), "SPANNER_EMULATOR_HOST="+b.Simulator.Addr, spannerdb.EndpointVariable+"=")
	if b.FrontEnd != nil {
		toSpanner = b.FrontEnd.Env()
	}
	own := []string{"TIDELINE_TASK_QUEUE=" + b.Name, "TIDELINE_FILE_ROOT=" + b.Dir}
	return slices.Concat(toSpanner, b.Temporal.Env(), own)
}

// StartWorker starts a worker process with further environment variables.
func (b *Bed) StartWorker(env ...string) *devstack.Process {
	b.T.Helper()
	path, err := Binary(b.T.Context(), "./worker")
	require.NoError(b.T, err)
	return b.StartProgram(path, env...)
}

// StartProgram is StartWorker for a worker of another build.
func (b *Bed) StartProgram(path string, env ...string) *devstack.Process {
	b.T.Helper()
	return b.StartProgramWith(path, nil, env...)
}

// StartProgramWith is StartProgram with flags.
func (b *Bed) StartProgramWith(path string, flags []string, env ...string) *devstack.Process {
	b.T.Helper()
	worker, err := devstack.Start(devstack.Command{
		Path: path, Args: flags, Env: append(b.Env(), env...), Dir: b.Dir, LogFile: b.workerLog(len(b.workers)),
	})
	require.NoError(b.T, err)
	b.workers = append(b.workers, worker)
	return worker
}

func (b *Bed) workerLog(i int) string { return filepath.Join(b.Dir, fmt.Sprintf("worker-%d.log", i)) }

// WorkerLogs returns all that the workers have logged.
func (b *Bed) WorkerLogs() (logs string) {
	for i := range b.workers {
		text, err := os.ReadFile(b.workerLog(i))
		require.NoError(b.T, err)
		logs += string(text)
	}
	return logs
}

// Store returns a client of the pipeline's metadata database.
func (b *Bed) Store() *metadata.Store {
	if b.store == nil {
		var err error
		b.store, err = spannerstore.Open(b.T.Context(), b.Metadata)
		require.NoError(b.T, err)
	}
	return b.store
}

// Until waits for a condition, and fails the test if it does not come.
func (b *Bed) Until(what string, condition func() bool) {
	b.T.Helper()
	// On a busy host, frequent looks would take the CPU from what they wait for.
	for began := time.Now(); !condition(); time.Sleep(min(100*time.Millisecond+time.Since(began)/8, time.Second)) {
		require.Less(b.T, time.Since(began), Patience, "gave up waiting until %s", what)
	}
}
