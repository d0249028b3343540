package backlog_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	_ "github.com/tideline-cdc/tideline/sinks"
)

// slowParent returns a parent of a merge whose last change is an hour or more
// after the other parent's, and the time of that change.
func slowParent(t *testing.T, tl *simulator.Timeline) (simulator.Partition, time.Time) {
	partitions, last := map[string]simulator.Partition{}, map[string]time.Time{}
	for _, p := range tl.Partitions() {
		partitions[p.Token], last[p.Token] = p, p.Start
	}
	for _, c := range tl.Changes() {
		last[c.Partition] = c.Commit
	}
	for _, p := range tl.Partitions() {
		slices.SortFunc(p.Parents, func(a, b string) int { return last[a].Compare(last[b]) })
		if len(p.Parents) == 2 && last[p.Parents[1]].Sub(last[p.Parents[0]]) >= time.Hour {
			return partitions[p.Parents[1]], last[p.Parents[1]]
		}
	}
	require.FailNow(t, "the timeline has no merge with a quiet parent")
	return simulator.Partition{}, time.Time{}
}

func TestTheReadmesPipelineCatchesUpFromTwoDaysBehind(t *testing.T) {
	t.Parallel()
	readme, err := os.ReadFile("../../README.md")
	require.NoError(t, err)
	block := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindSubmatch(readme)
	require.NotNil(t, block, "the README has no pipeline file")
	settings, err := pipelinefile.Parse(block[1])
	require.NoError(t, err)
	require.Equal(t, tideline.SequencingAuto, settings.Sequencing)

	b := testbed.New(t, settings.Sequencing)
	b.Metadata = b.Spanner.Instance + "/databases/tideline" // the default
	tl, err := simulator.Generate(simulator.Long(simulator.Config{Stream: settings.Source.Stream}, 1, 48*time.Hour))
	require.NoError(t, err)
	slow, lastChange := slowParent(t, tl)
	release := b.Simulate(tl).Hold(slow.Token, slow.End)
	file := strings.Replace(string(block[1]), settings.Source.Database,
		b.Source+"\n  start: "+tl.Config().Start.Format(time.RFC3339), 1)
	require.NoError(t, os.WriteFile(filepath.Join(b.Dir, "pipeline.yaml"), []byte(file), 0o600))
	b.StartWorker()
	b.Until("the worker has started", func() bool { return strings.Contains(b.WorkerLogs(), "worker started") })
	_, err = b.Tideline("start", "pipeline.yaml", "--name", b.Name)
	require.NoError(t, err)

	b.UntilWatermarkPasses(lastChange.Add(-time.Second))
	time.AfterFunc(2*time.Duration(settings.ResumeDuration), release)
	catchUp(b)
	lines, err := os.ReadFile(filepath.Join(b.Dir, settings.Sink.Path))
	require.NoError(t, err)
	var delivered []tideline.Change
	for line := range bytes.Lines(lines) {
		var c tideline.Change
		require.NoError(t, json.Unmarshal(line, &c))
		delivered = append(delivered, c)
	}
	audit := testbed.NewAudit(tl.Changes(), delivered)
	require.Empty(t, audit.Faults())
	require.Zero(t, audit.Repeats)
	require.Contains(t, string(lines), `"c":"STRING"`, "the column that was added on the way")
	_, err = b.Tideline("status", b.Name)
	require.NoError(t, err)
}
