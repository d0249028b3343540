package workflows

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	sdkpb "go.temporal.io/api/sdk/v1"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// The UI asks for the details once, so a page that opens during a pass keeps what it gets.
func TestTheDetailsSayRunningAsSoonAsAResumeIsCarriedOut(t *testing.T) {
	r := newRound(t)
	r.survey.Status.State, r.survey.Publish = protocol.Paused, true
	r.commandTakes = map[int]time.Duration{3: 2 * time.Second}
	var shown sdkpb.WorkflowMetadata
	r.RegisterDelayedCallback(func() {
		require.Equal(t, []string{"FetchWatermark", "SetPipelineState", "PublishWatermark"}, r.commands)
		value, err := r.QueryWorkflow("__temporal_workflow_metadata")
		require.NoError(t, err)
		require.NoError(t, value.Get(&shown))
	}, time.Second)

	previous := underWay()
	previous.Trouble = "an outage" // so the steps are not local activities, during which no query is answered
	r.nextAfter(time.Minute, previous)

	require.Contains(t, shown.GetCurrentDetails(), "**Running")
}
