// Package protocol is all that passes through Temporal: names, IDs and payloads.
// None of it may hold a key or a value, and all of it is in recorded histories,
// so fields may be added but not renamed.
package protocol

// Workflow types.
const (
	DetectPartitions = "DetectPartitions"
	ReadPartition    = "ReadPartition"
	SequenceKey      = "SequenceKey"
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
	ApplyQueue       = "ApplyQueue"
)

// Signals and queries.
const (
	// SignalWake ends any workflow's wait early.
	SignalWake = "wake"
	// SignalPause and SignalResume are for DetectPartitions.
	SignalPause  = "pause"
	SignalResume = "resume"
	// SignalAdmit gives ReadPartition the keys that need a workflow.
	SignalAdmit = "admit"
	// SignalRetry and SignalSkip are for SequenceKey.
	SignalRetry = "retry"
	SignalSkip  = "skip"

	// QueryStatus is answered by all three workflows.
	QueryStatus = "status"
)

// Types of the application errors that end a DetectPartitions execution.
const (
	ErrorInvalidPipeline = "InvalidPipeline"
	ErrorSuperseded      = "Superseded"
)

// MemoMetadata is the detector's memo that names its metadata database, so
// that the CLI needs only a pipeline's name.
const MemoMetadata = "metadata"

// MemoWarnings lists what the start's checks found doubtful, if anything.
const MemoWarnings = "warnings"

// DefaultTaskQueue is the task queue of workflows and short activities.
const DefaultTaskQueue = "tideline"

// ReadQueue names the task queue of partition reads, which never end and would
// otherwise take every slot from the short activities.
func ReadQueue(taskQueue string) string { return taskQueue + "-reads" }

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
	return pipeline + "/key/" + key.Table[:min(len(key.Table), maxTable)] + "/" + key.Hash
}
