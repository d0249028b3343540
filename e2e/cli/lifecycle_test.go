package cli_test

import (
	"bufio"
	"encoding/json"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func (o *operator) listed(args ...string) (s status, found bool) {
	o.T.Helper()
	all := runJSON[[]status](o, ok, append([]string{"list"}, args...)...)
	if i := slices.IndexFunc(all, func(s status) bool { return s.Pipeline == o.Name }); i >= 0 {
		return all[i], true
	}
	return s, false
}

func TestAPipelineIsStartedPausedRewoundAndDeleted(t *testing.T) {
	o := newOperator(t)
	// So recent that no finished partition's row is removed.
	tl := simulator.New(simulator.Config{
		Tables: []*simulator.Table{items},
		Start:  time.Now().Add(-2 * time.Minute).Truncate(time.Second),
	}, "A")
	tl.Commit(tl.At(10), items.Insert("A", item(1, 1)))
	tl.Split(tl.At(20), "A", "B", "C")
	tl.Merge(tl.At(30), "D", "B", "C")
	tl.Commit(tl.At(40), items.Update("D", item(1, 2)))
	stream := o.Simulate(tl)
	o.startWorker()

	require.Contains(t, o.run(ok, "start", o.File()), "Started "+o.Name)
	require.Contains(t, o.run(failed, "start", o.File()), "already running")
	s := o.untilStatus("it has caught up", func(s status) bool { return s.Healthy && s.Watermark.After(tl.Last()) })
	require.EqualValues(t, 2, s.Changes)
	listed, _ := o.listed()
	require.Equal(t, protocol.Running, listed.State)
	require.Contains(t, o.run(ok, "__complete", "status", ""), o.Name+"\n")
	require.Regexp(t, `(?s)\nroot .*\n└─ .*\n   ├─ .*merged into .*\n   └─ .*\n      └─ \w+ +running .*merge of`,
		o.run(ok, "partitions", o.Name, "--all"))
	require.Contains(t, o.run(ok, "partitions", o.Name, "--mermaid"), "p_root --> ")
	require.Contains(t, o.run(failed, "delete", o.Name, "--yes"), "tideline stop")
	require.Contains(t, o.run(failed, "rewind", o.Name, "--to", "1m ago"), "tideline stop")

	o.run(ok, "pause", o.Name)
	last := tl.Commit(simulator.Now, items.Update("D", item(1, 3)))
	require.Equal(t, protocol.Paused, runJSON[status](o, unhealthy, "status", o.Name).State)
	o.UntilStatus("a round has passed", func(s protocol.Status) bool { return s.At.After(last.Add(time.Second)) })
	require.Equal(t, []string{"1/1", "1/2"}, o.delivered("1"))
	o.run(ok, "resume", o.Name)
	o.watchUntil(func(s status) bool { return s.Watermark.After(last) })

	o.run(ok, "stop", o.Name)
	require.False(t, o.IsRunning(o.Name))
	require.Contains(t, o.run(unhealthy, "status", o.Name), "is stopped")
	require.Contains(t, o.run(failed, "resume", o.Name), "tideline start")
	require.Contains(t, o.run(badInput, "rewind", o.Name, "--to", "now"), "would be skipped")
	stream.SetRetention(time.Hour)
	require.Contains(t, o.run(badInput, "rewind", o.Name, "--to", "2h ago"), "retention")
	require.Contains(t, o.run(ok, "rewind", o.Name, "--to", tl.At(35).Format(time.RFC3339Nano)), "tideline start")
	o.EndAt(last)
	require.Contains(t, o.run(ok, "start", o.File(), "--wait"), "Completed "+o.Name)
	require.Equal(t, []string{"1/1", "1/2", "1/3", "1/2", "1/3"}, o.delivered("1"))
	require.Equal(t, o.Sink.Changes()[1].ID, o.Sink.Changes()[3].ID)
	require.Equal(t, protocol.Completed, runJSON[status](o, ok, "status", o.Name).State)

	// A start that fails names another metadata database, and must not hide the real one.
	o.Settings.Source.Stream, o.Settings.Metadata.Database = "changez", o.Database("other")
	require.Contains(t, o.run(badInput, "start", o.File()), `did you mean "changes"`)
	s = runJSON[status](o, unhealthy, "status", o.Name)
	require.EqualValues(t, 5, s.Changes)
	require.Contains(t, s.Problems[0], "changez")

	require.Contains(t, o.run(badInput, "delete", o.Name), "--yes")
	_, found := o.listed("--metadata", o.Metadata)
	require.True(t, found)
	o.run(ok, "delete", o.Name, "--yes")
	_, found = o.listed("--metadata", o.Metadata)
	require.False(t, found)
	o.run(notFound, "keys", o.Name)
}

// watchUntil reads `status --watch` until a line meets the condition, and interrupts it.
func (o *operator) watchUntil(condition func(status) bool) {
	o.T.Helper()
	watch := o.command(o.T.Context(), o.binary(), "status", o.Name, "--watch", "--json")
	output, err := watch.StdoutPipe()
	require.NoError(o.T, err)
	require.NoError(o.T, watch.Start())
	lines := bufio.NewScanner(output)
	o.Until("the watch shows it", func() bool {
		var s status
		require.True(o.T, lines.Scan())
		require.NoError(o.T, json.Unmarshal(lines.Bytes(), &s))
		return condition(s)
	})
	require.NoError(o.T, watch.Process.Signal(os.Interrupt))
	require.NoError(o.T, watch.Wait())
}

func TestStatusSaysWhatIsMissing(t *testing.T) {
	o := newOperator(t)
	o.Simulate(timeline("A"))

	require.Contains(t, o.run(notFound, "status", o.Name), "no pipeline is named")
	require.Contains(t, o.run(unhealthy, "start", o.File()), "no worker polls")
	s := runJSON[status](o, unhealthy, "status", o.Name)
	require.Equal(t, protocol.Starting, s.State)
	require.Contains(t, s.Problems[0], "no worker polls")
	worker := o.StartWorker()
	o.untilStatus("the submitted pipeline runs", healthy)

	worker.Kill()
	restore := o.Simulator.Fail(simulator.Outage{Database: o.Metadata})
	require.Contains(t, o.run(unhealthy, "status", o.Name, "--timeout", "3s"), "cannot reach "+o.Metadata)
	restore()

	// A terminated detector leaves RUNNING in the metadata database.
	o.run(ok, "stop", o.Name, "--force")
	s = runJSON[status](o, unhealthy, "status", o.Name)
	require.Equal(t, protocol.Stopped, s.State)
	require.Contains(t, s.Problems[0], "terminated")
	require.NotZero(t, s.Watermark)

	o.temporal("operator", "namespace", "create", "--namespace", o.Name)
	o.env = []string{"TEMPORAL_NAMESPACE=" + o.Name}
	o.Until("the namespace is served", func() bool { return o.exec(o.binary(), "status", o.Name).code == notFound })
	require.Equal(t, s.Watermark, runJSON[status](o, unhealthy, "status", o.Name, "--metadata", o.Metadata).Watermark)
}
