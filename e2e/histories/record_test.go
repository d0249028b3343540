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
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// version is raised for the first change of a workflow after a release.
const version = "v2"

var released = []string{"v1"}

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
	a.StartWorker()
	a.Start()

	a.gateAndHold()
	releaseB()
	a.Until("the rest is delivered", func() bool { return len(a.Sink.Changes()) == 3 })
	a.pauseResumeAndCancel()

	a.EndAt(time.Now())
	a.Start()
	a.Complete()
	a.keep("detector-completed", a.history(a.Name, ""))
	a.keep("partition-finished", a.history(a.partition("C"), ""))

	a.shardAndDrain(tl, items)

	a.Settings.Source.Stream = "absent"
	a.Start()
	_, err := a.Result()
	require.Error(t, err)
	a.keep("detector-refused", a.history(a.Name, ""))

	a.save(dir)
}

func (a *album) partition(token string) string {
	return protocol.PartitionWorkflowID(a.Name, metadata.PartitionID(token))
}

func (a *album) gateAndHold() {
	key := a.UntilStatus("a key is held", func(s protocol.Status) bool { return s.HeldKeys == 1 }).Held[0].WorkflowID
	a.untilNextPass()
	a.keep("key-held", a.history(key, ""))
	a.Signal(key, protocol.SignalRetry)
	a.Signal(key, protocol.SignalSkip)
	a.Until("the key has closed", func() bool { return !a.IsRunning(key) })
	a.keep("key-skipped", a.history(key, ""))

	a.Until("C waits at its gate", func() bool {
		return a.IsRunning(a.partition("C")) && mentions(a.T, a.history(a.partition("C"), ""), "Wait at the gate")
	})
	a.keep("partition-gated", a.history(a.partition("C"), ""))
	a.keep("partition-admitting", a.history(a.partition("A"), ""))
}

func (a *album) pauseResumeAndCancel() {
	a.untilNextPass()
	a.Signal(a.Name, protocol.SignalPause)
	a.Until("C has halted", func() bool { return !a.IsRunning(a.partition("C")) })
	a.keep("partition-halted", a.history(a.partition("C"), ""))

	a.Signal(a.Name, protocol.SignalResume)
	a.Until("C is read again", func() bool { return a.IsRunning(a.partition("C")) })
	a.untilNextPass()
	a.Stop()
	a.keep("detector-paused-resumed-cancelled", a.history(a.Name, ""))
}

func (a *album) shardAndDrain(tl *simulator.Timeline, items *simulator.Table) {
	a.Settings.Source.End = tideline.Moment{}
	a.Settings.Sequencing = tideline.SequencingExpress
	a.Settings.Shards = 1
	a.Sink.Refuse(http.StatusUnprocessableEntity, func(tideline.Change) bool { return true })
	tl.Commit(simulator.Now, items.Insert("C", simulator.Row{"id": 3, "n": 1}))
	a.Start()
	key := a.UntilStatus("a key is held", func(s protocol.Status) bool { return s.HeldKeys == 1 }).Held[0].WorkflowID
	a.Until("its workflow has tried", func() bool {
		return a.IsRunning(key) && mentions(a.T, a.history(key, ""), protocol.ErrorWriteFailed)
	})
	a.Stop()
	a.Until("the children have closed", func() bool {
		return !a.IsRunning(protocol.ShardWorkflowID(a.Name, 0)) &&
			!a.IsRunning(protocol.ShardWorkflowID(a.Name, protocol.DrainerShard))
	})
	a.keep("detector-sharded", a.history(a.Name, ""))
	a.keep("shard-halted", a.history(protocol.ShardWorkflowID(a.Name, 0), ""))
	a.keep("drainer-halted", a.history(protocol.ShardWorkflowID(a.Name, protocol.DrainerShard), ""))
}
