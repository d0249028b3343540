package pipelinefile

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

// The simulation keeps a copy of the defaults, as this package would bring every sink's client into its build.
func TestTheSimulationRunsWithTheRealDefaults(t *testing.T) {
	const path = "../../engine/simulation/testdata/defaults.json"
	const least = "source: {database: projects/p/instances/i/databases/source, stream: changes}\n" +
		"sink: {type: webhook, url: 'https://sink.invalid'}\n"
	parsed := make(map[tideline.Sequencing]tideline.Pipeline)
	for _, sequencing := range []tideline.Sequencing{
		tideline.SequencingAuto, tideline.SequencingWorkflow,
		tideline.SequencingExpress, tideline.SequencingTransaction,
	} {
		settings, err := Parse([]byte(least + "sequencing: " + string(sequencing)))
		require.NoError(t, err)
		parsed[sequencing] = settings
	}
	want, err := json.MarshalIndent(parsed, "", "  ")
	require.NoError(t, err)
	copied, err := os.ReadFile(path)
	require.NoError(t, err)
	require.JSONEq(t, string(want), string(copied), "%s should be:\n%s", path, want)
}
