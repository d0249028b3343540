package cli_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

type plan struct {
	Action      string
	Differences []struct{ Field string }
}

func (o *operator) apply(flags ...string) plan {
	o.T.Helper()
	return runJSON[plan](o, ok, append([]string{"apply", o.File()}, flags...)...)
}

func (o *operator) epoch() int64 {
	o.T.Helper()
	stored, err := o.Store().Pipeline(o.T.Context(), o.Name)
	require.NoError(o.T, err)
	return stored.Epoch
}

// counting has three rows count up, each once every 100 ms.
func counting(steps int) *simulator.Timeline {
	tl := timeline("A")
	tl.Commit(tl.At(1), items.Insert("A", item(1, 0), item(2, 0), item(3, 0)))
	for n := 1; n <= steps; n++ {
		tl.Commit(tl.At(1).Add(time.Duration(n)*100*time.Millisecond),
			items.Update("A", item(1, n), item(2, n), item(3, n)))
	}
	return tl
}

func TestApplyCreatesChangesAndStartsAndLosesNothing(t *testing.T) {
	o := newOperator(t)
	tl := counting(200)
	o.Simulate(tl)
	o.startWorker()
	require.Equal(t, "create", o.apply("--dry-run").Action)
	o.run(notFound, "status", o.Name)

	// Each setting leaves the next a queue to drain.
	o.refuse("1/5")
	require.Equal(t, "create", o.apply().Action)
	o.untilStatus("a key is held", func(s status) bool { return s.HeldKeys == 1 })
	require.Contains(t, o.run(ok, "apply", o.File()), "Nothing differs")
	o.Settings.Sequencing = tideline.SequencingExpress
	require.Contains(t, o.run(ok, "apply", o.File(), "--dry-run"), `~ sequencing: "auto" -> "express"`)
	require.EqualValues(t, 1, o.epoch())

	o.refuse("2/150")
	for _, sequencing := range []tideline.Sequencing{
		tideline.SequencingExpress, tideline.SequencingTransaction, tideline.SequencingWorkflow,
	} {
		o.Settings.Sequencing = sequencing
		require.Equal(t, "change", o.apply().Action)
		o.untilStatus("it runs that way", func(s status) bool {
			return s.Sequencing == sequencing && s.State == protocol.Running
		})
	}
	o.refuse()

	o.run(ok, "pause", o.Name)
	o.Settings.Shards = 2
	require.Contains(t, o.run(ok, "apply", o.File()), "stays paused")
	o.untilStatus("it is paused", func(s status) bool { return s.State == protocol.Paused })
	o.run(ok, "stop", o.Name)
	fromInput := o.command(t.Context(), o.binary(), "apply", "-", "--name", o.Name)
	file, err := os.Open(o.File())
	require.NoError(t, err)
	defer file.Close()
	fromInput.Stdin = file
	output, err := fromInput.CombinedOutput()
	require.NoError(t, err, string(output))
	require.Contains(t, string(output), "Started "+o.Name)
	o.UntilWatermarkPasses(tl.At(21))
	o.RequireDelivered(tl)
}

func TestARefusedFileLeavesThePipelineAsItWas(t *testing.T) {
	o := newOperator(t)
	o.Simulate(counting(1))
	o.startWorker()
	o.apply()
	good := o.Settings
	for want, spoil := range map[string]func(*tideline.Pipeline){
		"--move":                          func(p *tideline.Pipeline) { p.Sink.URL += "/elsewhere" },
		`did you mean "items"`:            func(p *tideline.Pipeline) { p.Source.Tables.Include = []string{"itemz"} },
		"metadata.database cannot change": func(p *tideline.Pipeline) { p.Metadata.Database = o.Database("other") },
		"tideline rewind": func(p *tideline.Pipeline) {
			p.Source.Start.Time = p.Source.Start.Time.Add(time.Second)
		},
		"tideline backfill": func(p *tideline.Pipeline) { p.Source.Snapshot = true },
	} {
		o.Settings = good
		spoil(&o.Settings)
		require.Contains(t, o.run(badInput, "apply", o.File()), want)
	}
	require.EqualValues(t, 1, o.epoch(), "it was never stopped")

	// Only the worker can tell that it has no such sink.
	o.Settings = good
	o.Settings.Sink = tideline.SinkConfig{Type: "ledger"}
	require.Regexp(t, `(?s)unknown sink "ledger".*running as before`, o.run(badInput, "apply", o.File(), "--move"))
	o.Settings = good
	require.Equal(t, "none", o.apply().Action)
	o.untilStatus("it runs", healthy)
	require.Contains(t, o.run(badInput, "backfill", o.Name, "items"), "--unordered")
}

func TestAMovedPipelineGoesOnFromItsPosition(t *testing.T) {
	o := newOperator(t)
	tl := timeline("A")
	tl.Commit(tl.At(1), items.Insert("A", item(1, 1), item(2, 1)))
	tl.Commit(tl.At(2), items.Update("A", item(2, 2)))
	o.Simulate(tl)
	o.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool { return label(c) == "2/1" })
	o.startWorker()
	o.apply()
	o.untilStatus("a key is held", func(s status) bool { return s.HeldKeys == 1 && s.QueuedChanges == 2 })

	next := testbed.NewReceiver()
	defer next.Close()
	o.Settings.Sink.URL = next.URL
	require.Regexp(t, "(?s)Moved .*tideline rewind", o.run(ok, "apply", o.File(), "--move"))
	o.untilStatus("nothing is queued", func(s status) bool { return s.QueuedChanges == 0 })
	require.Equal(t, []string{"1/1"}, o.delivered("1"))
	var moved []string
	for _, change := range next.Changes() {
		moved = append(moved, label(change))
	}
	require.Equal(t, []string{"2/1", "2/2"}, moved)
}

func TestOfTwoMovesAtOnceOneWinsAndTheOtherUndoesNothing(t *testing.T) {
	o := newOperator(t)
	o.Simulate(counting(1))
	o.startWorker()
	o.apply()

	for round, paths := range [][2]string{{"/same", "/same"}, {"/one", "/another"}} {
		base, binary := o.Sink.URL, o.binary()
		var files [2]string
		for i, path := range paths {
			o.Settings.Sink.URL = base + path
			files[i] = filepath.Join(o.Dir, fmt.Sprintf("move-%d-%d.yaml", round, i))
			require.NoError(t, os.Rename(o.File(), files[i]))
		}
		var results [2]result
		var both sync.WaitGroup
		for i, file := range files {
			both.Go(func() { results[i] = o.exec(binary, "apply", file, "--name", o.Name, "--move") })
		}
		both.Wait()

		// One that is late finds the other's move done, and both succeed.
		var moved []string
		for i, r := range results {
			if r.code == ok {
				moved = append(moved, base+paths[i])
				continue
			}
			require.Contains(t, r.stderr, "another command", "%+v", results)
			require.NotRegexp(t, "stopped|delete", r.stderr)
		}
		o.untilStatus("it runs", func(s status) bool { return s.State == protocol.Running })
		stored, err := o.Store().Pipeline(t.Context(), o.Name)
		require.NoError(t, err)
		require.Contains(t, moved, stored.Settings.Sink.URL, "%+v", results)
	}
}
