package workflows

import (
	"time"

	"go.temporal.io/sdk/workflow"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

// This file has what only runs and histories of earlier releases need.

// A release is the version of the detector that began a run. The next round is always of the present one.
type release = workflow.Version

const (
	// In the first release, a round was one pass and its timer.
	firstRelease = workflow.DefaultVersion
	// In the second, it went on until its history had roundEvents or roundBytes.
	secondRelease release = 1
	present       release = 2

	roundEvents = 12_000
	roundBytes  = 8 << 20
)

func releaseOf(ctx workflow.Context) release {
	return workflow.GetVersion(ctx, "long-rounds", firstRelease, present)
}

func earlierHistoryIsLong(ctx workflow.Context, r release) bool {
	if r == firstRelease {
		return historyIsLong(ctx)
	}
	info := workflow.GetInfo(ctx)
	return info.GetCurrentHistoryLength() >= roundEvents || info.GetCurrentHistorySize() >= roundBytes
}

// readPartition read one partition. Its activity now hands that to a shard, and it completes.
func readPartition(ctx workflow.Context, in protocol.PartitionInput) (protocol.PartitionResult, error) {
	p := &reader{
		Ref:          in.Ref,
		workflowType: protocol.ReadPartition,
		activity:     protocol.StreamPartition,
		input:        in,
		busy:         "Reading",
		options: workflow.ActivityOptions{
			Summary: "Stream partition " + in.Partition, HeartbeatTimeout: time.Duration(in.Failover),
			TaskQueue: protocol.ReadQueue(workflow.GetInfo(ctx).TaskQueueName),
		},
	}
	p.finish = func() {
		var successors []child
		if !p.last.DetectorKnows {
			successors = append(successors, child{id: p.Pipeline})
		}
		wake(ctx, append(successors, partitionChildren(p.Ref, p.last.Wake)...))
		drain(p.wake)
	}
	return p.serve(ctx)
}

func partitionChildren(ref protocol.Ref, ids []string) (children []child) {
	for _, id := range ids {
		input := protocol.PartitionInput{Ref: ref, Partition: id}
		workflowID := protocol.PartitionWorkflowID(ref.Pipeline, id)
		children = append(children, child{workflowID, "Read partition " + id, protocol.ReadPartition, input})
	}
	return children
}
