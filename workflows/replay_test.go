package workflows

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// A failure here means that running pipelines would not survive the upgrade.
// Put the change under workflow.GetVersion; e2e/histories says when to record.
func TestRecordedHistoriesOfEveryVersionReplay(t *testing.T) {
	files, err := filepath.Glob("testdata/v*/*.json")
	require.NoError(t, err)
	found := make(map[string]int)
	for _, name := range files {
		t.Run(name, func(t *testing.T) {
			file, err := os.Open(name)
			require.NoError(t, err)
			defer file.Close()
			history, err := client.HistoryFromJSON(file, client.HistoryJSONOptions{})
			require.NoError(t, err)
			started := history.GetEvents()[0].GetWorkflowExecutionStartedEventAttributes()
			found[started.GetWorkflowType().GetName()]++

			replayer, err := worker.NewWorkflowReplayerWithOptions(
				worker.WorkflowReplayerOptions{DisableDeadlockDetection: true})
			require.NoError(t, err)
			Register(replayer)
			require.NoError(t,
				replayer.ReplayWorkflowHistoryWithOptions(quiet, history, worker.ReplayWorkflowHistoryOptions{
					OriginalExecution: workflow.Execution{
						ID:    started.GetWorkflowId(),
						RunID: started.GetOriginalExecutionRunId(),
					},
				}))
		})
	}
	for _, name := range []string{
		protocol.DetectPartitions, protocol.ReadPartition,
		protocol.ReadShard, protocol.DrainQueues, protocol.SequenceKey, protocol.AuditReplica,
	} {
		require.NotZero(t, found[name], "no history of %s; record them with `go test ./e2e/histories -record`", name)
	}
}
