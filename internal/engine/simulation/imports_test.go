package simulation

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// clients are the modules of Temporal, of Google's clients and of their transport.
var clients = []string{"go.temporal.io/", "cloud.google.com/", "google.golang.org/api", "google.golang.org/grpc"}

func TestTheEngineImportsNoClient(t *testing.T) { requireNoClient(t, "../...") }

// A client would add minutes to the build under the race detector.
func TestTheSimulationImportsNoClient(t *testing.T) { requireNoClient(t, "-test", ".") }

func requireNoClient(t *testing.T, packages ...string) {
	arguments := append([]string{"list", "-deps"}, packages...)
	listed, err := exec.CommandContext(t.Context(), "go", arguments...).Output()
	require.NoError(t, err)
	require.Contains(t, string(listed), "/internal/engine/read\n")
	for path := range strings.Lines(string(listed)) {
		for _, client := range clients {
			require.False(t, strings.HasPrefix(path, client), "%v depends on %s", packages, path)
		}
	}
}
