package simulation

import (
	"cmp"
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

// caught finds the seed and the breach in the output of a run. A crash, or a build that fails, is no catch.
var caught = regexp.MustCompile(`--- FAIL: \S+/seed/(\d+) .*\n\s+\S+: (` +
	`(?:lost|reordered|repeated|torn|overlapped|usurped|stuck|leaked|altered|regressed|skipped): .{0,120})`)

// Without -sim.bugs this only checks that each edit still applies.
func TestTheSimulationCatchesEveryPlantedBug(t *testing.T) {
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			texts := plant(t, b)
			if *bugSeeds == 0 {
				return
			}
			output := runWith(t, texts)
			match := caught.FindSubmatch(output)
			require.NotNil(t, match, "%d seeds did not catch it:\n%.2000s", *bugSeeds, output)
			t.Logf("seed %s: %s", match[1], match[2])
		})
	}
}

// plant returns the text of each file that the bug edits, by its path.
func plant(t *testing.T, b bug) map[string]string {
	texts := make(map[string]string)
	for _, e := range b.edits {
		path, err := filepath.Abs(filepath.Join("..", "..", e.file))
		require.NoError(t, err)
		source, err := os.ReadFile(path)
		require.NoError(t, err)
		text := cmp.Or(texts[path], string(source))
		require.Equal(t, 1, strings.Count(text, e.right), "the places in %s that have %q", e.file, e.right)
		texts[path] = strings.Replace(text, e.right, e.wrong, 1)
	}
	return texts
}

// runWith runs the simulation until a seed fails, on a build in which some files have other texts.
func runWith(t *testing.T, texts map[string]string) (output []byte) {
	dir := t.TempDir()
	replacements := make(map[string]string)
	for path, text := range texts {
		edited := filepath.Join(dir, fmt.Sprint(len(replacements), ".go"))
		require.NoError(t, os.WriteFile(edited, []byte(text), 0o600))
		replacements[path] = edited
	}
	overlay, err := json.Marshal(struct{ Replace map[string]string }{replacements})
	require.NoError(t, err)
	overlayPath := filepath.Join(dir, "overlay.json")
	require.NoError(t, os.WriteFile(overlayPath, overlay, 0o600))
	command := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlayPath, "-vet=off", "-count=1",
		"-timeout=0", "-run", "TestThePromisesHold", ".",
		fmt.Sprint("-sim.first=", *firstSeed), fmt.Sprint("-sim.seeds=", *bugSeeds), "-sim.traces="+dir)
	output, _ = command.CombinedOutput() // it is meant to fail
	return output
}
