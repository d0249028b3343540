// Package histories_test records the histories that the workflows' replay test
// reads. It does nothing without its flag:
//
//	go test ./e2e/histories -record
//
// Each format version has a directory. One that a release holds is never
// written again, since pipelines started by that release must still replay.
package histories_test

import (
	"flag"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// version is raised for the first change of a workflow after a release.
const version = "v3"

var released = []string{"v1", "v2"}

var record = flag.Bool("record", false, "record workflow histories into workflows/testdata/"+version)

func TestMain(m *testing.M) {
	flag.Parse()
	if *record {
		testbed.Main(m, testbed.Options{})
	}
}

func TestRecord(t *testing.T) {
	dir := unreleasedDirectory(t)
	a := &album{Bed: testbed.New(t, tideline.SequencingWorkflow), files: make(map[string][]byte)}
	items := simulator.NewTable("items", simulator.Key("id", simulator.Int64), simulator.Col("n", simulator.Int64))
	tl := simulator.New(simulator.Config{}, "A", "B")
	tl.Commit(tl.At(1), items.Insert("A", simulator.Row{"id": 1, "n": 1}))
	tl.Commit(tl.At(2), items.Update("A", simulator.Row{"id": 1, "n": 2}))
	tl.Commit(tl.At(10), items.Insert("B", simulator.Row{"id": 2, "n": 1}))
	tl.Merge(tl.At(20), "C", "A", "B")
	tl.Commit(tl.At(30), items.Update("C", simulator.Row{"id": 2, "n": 2}))
	releaseB := a.Simulate(tl).Hold("B", tl.At(10))
	a.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool {
		return c.Op == tideline.Insert && c.Key.String() == `{"id":"1"}`
	})
	a.Settings.Shards = 1
	a.StartWorker()
	a.Start()

	a.claimAndHold()
	releaseB()
	a.Until("the rest is delivered", func() bool { return len(a.Sink.Changes()) == 3 })
	a.pauseResumeAndCancel()

	a.EndAt(time.Now())
	a.Start()
	a.Complete()
	a.keep("detector-completed", a.history(a.Name, ""))

	a.shardAndDrain(tl, items)
	a.keepReplica()

	a.Settings.Source.Stream = "absent"
	a.Start()
	_, err := a.Result()
	require.Error(t, err)
	a.keep("detector-refused", a.history(a.Name, ""))

	a.save(dir)
}

func (a *album) shard() string { return protocol.ShardWorkflowID(a.Name, 0) }

func (a *album) claimAndHold() {
	key := a.UntilStatus("a key is held", func(s protocol.Status) bool { return s.HeldKeys == 1 }).Held[0].WorkflowID
	a.untilNextPass()
	a.keep("key-held", a.history(key, ""))
	a.Signal(key, protocol.SignalRetry)
	a.Signal(key, protocol.SignalSkip)
	a.Until("the key has closed", func() bool { return !a.IsRunning(key) })
	a.keep("key-skipped", a.history(key, ""))

	a.keep("shard-admitting", a.history(a.shard(), ""))
	detector, err := a.Client.DescribeWorkflow(a.T.Context(), a.Name, "")
	require.NoError(a.T, err)
	a.keep("detector-first-round", a.history(a.Name, detector.RawResponse.GetWorkflowExecutionInfo().GetFirstRunId()))
}

func (a *album) pauseResumeAndCancel() {
	a.untilNextPass()
	a.Signal(a.Name, protocol.SignalPause)
	a.Until("the shard has halted", func() bool { return !a.IsRunning(a.shard()) })
	a.keep("shard-paused", a.history(a.shard(), ""))

	a.Signal(a.Name, protocol.SignalResume)
	a.Until("it reads again", func() bool { return a.IsRunning(a.shard()) })
	a.untilNextPass()
	a.Stop()
	a.keep("detector-paused-resumed-cancelled", a.history(a.Name, ""))
}

func (a *album) shardAndDrain(tl *simulator.Timeline, items *simulator.Table) {
	a.Settings.Source.End = tideline.Moment{}
	a.Settings.Sequencing = tideline.SequencingExpress
	a.Sink.Refuse(http.StatusUnprocessableEntity, func(tideline.Change) bool { return true })
	tl.Commit(simulator.Now, items.Insert("C", simulator.Row{"id": 3, "n": 1}))
	a.Start()
	key := a.UntilStatus("a key is held", func(s protocol.Status) bool { return s.HeldKeys == 1 }).Held[0].WorkflowID
	a.Until("its workflow has tried", func() bool {
		return a.IsRunning(key) && mentions(a.T, a.history(key, ""), protocol.ErrorWriteFailed)
	})
	a.Stop()
	a.Until("the children have closed", func() bool {
		return !a.IsRunning(a.shard()) &&
			!a.IsRunning(protocol.ShardWorkflowID(a.Name, protocol.DrainerShard))
	})
	a.keep("detector-sharded", a.history(a.Name, ""))
	a.keep("shard-halted", a.history(a.shard(), ""))
	a.keep("drainer-halted", a.history(protocol.ShardWorkflowID(a.Name, protocol.DrainerShard), ""))
}

func (a *album) keepReplica() {
	target, err := a.Spanner.CreateDatabase(a.T.Context(), "replica", schema.GoogleSQL)
	require.NoError(a.T, err)
	a.Name += "-replica"
	a.StartWorker()
	a.Settings.Sink = tideline.SinkConfig{Type: "spanner", Database: target}
	audit := protocol.ShardWorkflowID(a.Name, protocol.AuditShard)
	a.Start()
	a.Until("the audit runs", func() bool { return a.IsRunning(audit) })
	started, err := a.Client.DescribeWorkflow(a.T.Context(), audit, "")
	require.NoError(a.T, err)
	a.Stop()
	a.Until("the audit has closed", func() bool { return !a.IsRunning(audit) })
	a.keep("detector-replica", a.history(a.Name, started.ParentWorkflowExecution.RunID))
	a.keep("audit-halted", a.history(audit, ""))
}
