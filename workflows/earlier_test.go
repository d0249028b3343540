package workflows

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

func (s *stage) readPartition(turns ...turn[read]) {
	script[protocol.PartitionInput](s, protocol.StreamPartition, turns...)
	s.ExecuteWorkflow(protocol.ReadPartition, protocol.PartitionInput{Ref: ref, Partition: "p"})
}

func TestAFinishedPartitionWakesTheDetectorAndItsSuccessors(t *testing.T) {
	s := newStage(t, "orders/partition/p")
	want := read{Outcome: protocol.Finished, Changes: 3, Wake: []string{"not-started"}}
	s.running["orders"] = true
	var queue string
	s.SetOnActivityStartedListener(activityQueue(&queue))

	s.readPartition(returns(want))

	var got read
	require.NoError(t, s.GetWorkflowResult(&got))
	require.Equal(t, want, got)
	require.Equal(t, []string{"StreamPartition", "wake orders", "wake orders/partition/not-started"}, s.commands)
	require.Equal(t, "queue-reads", queue)
}

func TestAPartitionDoesNotWakeADetectorThatKnows(t *testing.T) {
	s := newStage(t, "orders/partition/p")
	s.readPartition(returns(read{Outcome: protocol.Finished, DetectorKnows: true, Wake: []string{"merged"}}))
	require.Equal(t, []string{"StreamPartition", "wake orders/partition/merged"}, s.commands)
}
