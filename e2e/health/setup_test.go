package health_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func TestAWorkerThatWasToldAnotherTaskQueueStillReads(t *testing.T) {
	testbed.LongIf(t, true)
	w := newWard(t, tideline.SequencingAuto)
	w.startWorker("./e2e/health/strayworker")
	w.Start()
	w.UntilWatermarkPasses(w.timeline.Last())
	w.RequireDelivered(w.timeline)
}

func TestAnInputThatIsNoPipelineFailsTheStartWithItsCause(t *testing.T) {
	w := newWard(t, tideline.SequencingExpress)
	w.startWorker("./worker")
	failure := func(input any) error {
		run, err := w.Client.ExecuteWorkflow(t.Context(),
			client.StartWorkflowOptions{ID: w.Name, TaskQueue: w.Name}, protocol.DetectPartitions, input)
		require.NoError(t, err)
		w.Until("the start has failed", func() bool { return !w.IsRunning(w.Name) })
		return run.Get(t.Context(), nil)
	}
	require.ErrorContains(t, failure([]byte("source: {}")), "not JSON")
	require.ErrorContains(t, failure(json.RawMessage(`"`+strings.Repeat("a", 500_000)+`"`)), "larger than the limit")
}
