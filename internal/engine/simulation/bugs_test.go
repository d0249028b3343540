package simulation

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var bugSeeds = flag.Int("sim.bugs", 0, "plant each bug in turn, and require that so many seeds catch it")

// A bug is one edit of a file under internal/.
type bug struct{ name, file, right, wrong string }

var bugs = []bug{
	{
		"past: a reader keeps the span before", "metadata/pipelines.go",
		"case !current.StartTimestamp.Equal(p.ReadSpan.Start), !current.EndTimestamp.Time.Equal(p.ReadSpan.End):", "case false:",
	},
	{
		"past: a worker does not learn of a queue that it appended to", "keyqueue/census.go",
		"keys := slices.Concat(touched.Begun, touched.Extended)", "keys := slices.Clone(touched.Begun)",
	},
	{
		"past: nobody tries a held table's keys again", "drain/keys.go",
		"return held\n", "return held && false\n",
	},
	{
		"a child does not wait for its parents", "partition/gates.go",
		"On: metadata.PartitionIDs(row.ParentTokens)", "On: nil",
	},
	{
		"a move-in does not wait for its source", "partition/scan.go",
		"if s.ungated || len(sources) == 0 {", "if true {",
	},
	{
		"a position passes a write that is still out", "lane/express.go",
		"for n < len(f.segments) && f.segments[n].pending == 0 {", "for n < len(f.segments) {",
	},
	{
		"a query that closes cleanly ends its partition", "partition/follow.go",
		"if r.scan.lastRecords {", "if true {",
	},
	{
		"a resumed query skips the rest of a tie", "position/position.go",
		"t.Equal(p.Time) && seen[id]", "t.Equal(p.Time) && len(seen) > 0",
	},
	{
		"the watermark ignores what is queued", "metadata/survey.go",
		"least = earliest(least, key.Oldest)", "_ = key",
	},
	{
		"a late settlement removes what it did not apply", "metadata/settle.go",
		"return queues[s.Key.Hash].Head != s.Key.Head", "return queues[s.Key.Hash].Hash == \"\"",
	},
	{
		"a shard that moves does not learn of the queues", "shard/shard.go",
		"if _, err := s.Queues.Recount(ctx); err != nil {", "if err != nil {",
	},
	{
		"a key passes its table's queue", "metadata/queue.go",
		"e.Route == ToKeyBehindTable && !queued", "e.Route == ToKeyBehindTable && (!queued || true)",
	},
	{
		"transactions do not wait for what is queued", "lane/transaction_line.go",
		"for l.queues.Any() {", "for false {",
	},
	{
		"a restart writes part of a transaction again", "lane/transaction.go",
		"if !tx.CommitTime.Before(t.applied) {", "if true {",
	},
	{
		"the stream does not wait for the snapshot", "partition/gates.go",
		"case row.ID == metadata.RootID && p.SnapshotAt.IsZero():", "case row.ID == metadata.RootID:",
	},
}

var caught = regexp.MustCompile(`(?s)--- FAIL: \S+/seed/(\d+) .*?: ((?:lost|reordered|repeated|torn|stuck|leaked|altered|status says)[^\n]{0,120})`)

// Without -sim.bugs this only checks that each edit still applies.
func TestTheSimulationCatchesEveryPlantedBug(t *testing.T) {
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			path, err := filepath.Abs(filepath.Join("..", "..", b.file))
			require.NoError(t, err)
			source, err := os.ReadFile(path)
			require.NoError(t, err)
			require.Equal(t, 1, strings.Count(string(source), b.right), "the places in %s that the bug would edit", b.file)
			if *bugSeeds == 0 {
				return
			}
			output := runWith(t, path, strings.Replace(string(source), b.right, b.wrong, 1))
			match := caught.FindSubmatch(output)
			require.NotNil(t, match, "%d seeds did not catch it:\n%.2000s", *bugSeeds, output)
			t.Logf("seed %s: %s", match[1], match[2])
		})
	}
}

// runWith runs the simulation until a seed fails, on a build in which one file has another text.
func runWith(t *testing.T, path, text string) (output []byte) {
	dir := t.TempDir()
	edited, overlayPath := filepath.Join(dir, "edited.go"), filepath.Join(dir, "overlay.json")
	overlay, err := json.Marshal(struct{ Replace map[string]string }{map[string]string{path: edited}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(edited, []byte(text), 0o600))
	require.NoError(t, os.WriteFile(overlayPath, overlay, 0o600))
	command := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlayPath, "-vet=off", "-count=1", "-timeout=0",
		"-run", "TestThePromisesHold", ".", fmt.Sprint("-sim.seeds=", *bugSeeds), "-sim.traces="+dir)
	output, _ = command.CombinedOutput() // it is meant to fail
	return output
}
