// Package protocol is all that passes through Temporal: names, IDs and payloads.
// None of it may hold a key or a value, and all of it is in recorded histories,
// so fields may be added but not renamed.
package protocol

import (
	"strconv"
	"strings"
)

// Workflow types.
const (
	DetectPartitions = "DetectPartitions"
	ReadPartition    = "ReadPartition"
	ReadShard        = "ReadShard"
	DrainQueues      = "DrainQueues"
	SequenceKey      = "SequenceKey"
	AuditReplica     = "AuditReplica"
)

// Activity types.
const (
	BeginEpoch       = "BeginEpoch"
	FetchWatermark   = "FetchWatermark"
	PublishWatermark = "PublishWatermark"
	FetchPartitions  = "FetchPartitions"
	MarkScheduled    = "MarkScheduled"
	ClaimGroup       = "ClaimGroup"
	FindOrphans      = "FindOrphans"
	CompletePipeline = "CompletePipeline"
	SetPipelineState = "SetPipelineState"
	StreamPartition  = "StreamPartition"
	StreamShard      = "StreamShard"
	ApplyQueues      = "ApplyQueues"
	FetchLastOrder   = "FetchLastOrder"
	ApplyQueue       = "ApplyQueue"
	KeepReplica      = "KeepReplica"
)

// Signals and queries.
const (
	// SignalWake ends any workflow's wait early.
	SignalWake = "wake"
	// SignalPause and SignalResume are for DetectPartitions.
	SignalPause  = "pause"
	SignalResume = "resume"
	// SignalAdmit gives ReadShard or DrainQueues the keys that need a workflow.
	SignalAdmit = "admit"
	// SignalRetry and SignalSkip are for SequenceKey.
	SignalRetry = "retry"
	SignalSkip  = "skip"

	// QueryStatus is answered by every workflow.
	QueryStatus = "status"
)

// Types of the application errors that end a DetectPartitions execution.
const (
	ErrorInvalidPipeline = "InvalidPipeline"
	ErrorSuperseded      = "Superseded"
)

// ErrorWriteFailed is the type of the error of an ApplyQueue whose write failed.
// Its details are the [KeyResult].
const ErrorWriteFailed = "WriteFailed"

// ErrorExcused is the type of the error of an activity that its worker cannot do, and
// another may. Its details are the [Excuse].
const ErrorExcused = "Excused"

// MostOffers is how often in a row a workflow offers such an activity, before it takes
// the excuse for a failure.
const MostOffers = 6

// MemoMetadata is the detector's memo that names its metadata database, so
// that the CLI needs only a pipeline's name.
const MemoMetadata = "metadata"

// MemoWarnings lists what the start's checks found doubtful, if anything.
const MemoWarnings = "warnings"

// DefaultTaskQueue is the task queue of workflows and short activities.
const DefaultTaskQueue = "tideline"

// ReadQueue names the task queue of the ReadPartition workflows of earlier releases.
func ReadQueue(taskQueue string) string { return taskQueue + "-reads" }

// ShardQueue names the task queue of shards and of the drainer. They never
// end, and would otherwise take every slot from the short activities.
func ShardQueue(taskQueue string) string { return taskQueue + "-shards" }

// RetryQueue names the task queue of keys' retries, so that the detector never
// queues behind them.
func RetryQueue(taskQueue string) string { return taskQueue + "-retries" }

// DefaultShards is the default of the setting, and stands for a pipeline that was stored without it.
const DefaultShards = 8

// DrainerShard is the shard number that stands for DrainQueues, which is leased
// and supervised as a shard is.
const DrainerShard = -1

// AuditShard stands for AuditReplica, which is supervised as a shard is, and has no lease.
const AuditShard = -2

// ShardWorkflowID names a shard's ReadShard workflow, or the pipeline's DrainQueues or AuditReplica.
func ShardWorkflowID(pipeline string, shard int64) string {
	switch shard {
	case DrainerShard:
		return pipeline + "/queues"
	case AuditShard:
		return pipeline + "/audit"
	default:
		return pipeline + "/shard/" + strconv.FormatInt(shard, 10)
	}
}

// PartitionWorkflowID names a partition's ReadPartition workflow.
func PartitionWorkflowID(pipeline, partitionID string) string {
	return pipeline + "/partition/" + partitionID
}

// KeyWorkflowID names a key's SequenceKey workflow. It does not name the
// partition, so a queue outlives splits and merges.
func KeyWorkflowID(pipeline string, key Key) string {
	// Some of Temporal's SQL stores cut IDs at 255 bytes. The hash covers the
	// table's whole name.
	const maxTable = 100
	return pipeline + "/key/" + strings.ToValidUTF8(key.Table[:min(len(key.Table), maxTable)], "") + "/" + key.Hash
}
