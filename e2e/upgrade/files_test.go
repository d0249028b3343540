package upgrade_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	_ "github.com/tideline-cdc/tideline/sinks"
)

// leaves returns the values in a JSON document by their paths. An array's
// elements share one path.
func leaves(t *testing.T, document string) map[string][]any {
	t.Helper()
	var root any
	require.NoError(t, json.Unmarshal([]byte(document), &root), document)
	found := make(map[string][]any)
	var walk func(path string, value any)
	walk = func(path string, value any) {
		switch value := value.(type) {
		case map[string]any:
			for name, field := range value {
				walk(path+"."+name, field)
			}
		case []any:
			for _, element := range value {
				walk(path+"[]", element)
			}
		default:
			found[path] = append(found[path], value)
		}
	}
	walk("", root)
	return found
}

func TestTheReleasesPipelineFilesMeanTheSame(t *testing.T) {
	t.Parallel()
	released, checkout := roots(t)
	own := filepath.Join(checkout, "e2e", "upgrade", "testdata")
	files := []string{filepath.Join(released, "internal", "pipelinefile", "template.yaml")}
	for _, pattern := range []string{
		released + "/examples/pipelines/*", released + "/examples/*/pipeline.yaml", own + "/files/*",
	} {
		matches, err := filepath.Glob(pattern)
		require.NoError(t, err)
		require.NotEmpty(t, matches, pattern)
		files = append(files, matches...)
	}
	// Only a program inside the release's module may import its parser.
	overlay, err := json.Marshal(map[string]map[string]string{
		"Replace": {filepath.Join(released, "parse", "main.go"): filepath.Join(own, "parse", "main.go")},
	})
	require.NoError(t, err)
	overlayFile := filepath.Join(t.TempDir(), "overlay.json")
	require.NoError(t, os.WriteFile(overlayFile, overlay, 0o600))
	output := succeed(t, released,
		"go", append([]string{"run", "-overlay", overlayFile, "./parse"}, files...)...).stdout
	meanings := strings.Split(strings.TrimSpace(output), "\n")
	require.Len(t, meanings, len(files))

	for i, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		p, err := pipelinefile.Expand(text, func(name string) (string, bool) { return strings.ToLower(name), true })
		require.NoError(t, err, file)
		if p.Sequencing == tideline.SequencingAuto { // the changelog has this change of the default
			p.Sequencing = tideline.SequencingWorkflow
			if !bytes.Contains(text, []byte("failoverTimeout")) {
				p.FailoverTimeout = tideline.Duration(20 * time.Second)
			}
		}
		encoded, err := json.Marshal(p)
		require.NoError(t, err)
		now := leaves(t, string(encoded))
		for path, values := range leaves(t, meanings[i]) {
			assert.Equal(t, values, now[path], "%s in %s", path, file)
		}
		stored, err := pipelinefile.Parse([]byte(meanings[i]))
		require.NoError(t, err, file)
		assert.Equal(t, p, stored, "%s, as the release passed it to Temporal", file)
	}
}
