package protocol

import (
	"encoding/json"
	"time"

	"github.com/tideline-cdc/tideline"
)

// A Ref leads a child workflow's activities to the pipeline's current settings.
// It has no epoch, so a child that outlives a restart serves the new execution.
type Ref struct {
	Pipeline string            `json:"pipeline"`
	Metadata string            `json:"metadata"`
	Failover tideline.Duration `json:"failover"`
}

// A Term is one detector's ownership of a pipeline.
type Term struct {
	Ref
	Epoch int64  `json:"epoch"`
	Owner string `json:"owner"`
}

// A Key stands for a row, by a salted hash.
type Key struct {
	Table string `json:"table"`
	Hash  string `json:"hash"`
}

// BeginInput is the input of BeginEpoch.
type BeginInput struct {
	Pipeline string          `json:"pipeline"`
	Owner    string          `json:"owner"`
	File     json.RawMessage `json:"file"`
}

// Began is the result of BeginEpoch.
type Began struct {
	Term           Term              `json:"term"`
	ResumeDuration tideline.Duration `json:"resumeDuration"`
	Cursor         time.Time         `json:"cursor,omitzero"`
	Warnings       []string          `json:"warnings,omitempty"`
}

// Survey is the result of FetchWatermark.
type Survey struct {
	Status Status `json:"status"`
	// Done is true if nothing is left to read or deliver.
	Done bool `json:"done,omitempty"`
	// Publish is true if the stored watermark is behind, and Prune if there are
	// rows to remove. Suspects is true if some work may lack its workflow, and
	// AllClaimed if no partition is new. They spare a quiet round the activities
	// that would do nothing.
	Publish    bool `json:"publish,omitempty"`
	Prune      bool `json:"prune,omitempty"`
	Suspects   bool `json:"suspects,omitempty"`
	AllClaimed bool `json:"allClaimed,omitempty"`
}

// PublishInput is the input of PublishWatermark.
type PublishInput struct {
	Term      Term      `json:"term"`
	Watermark time.Time `json:"watermark"`
	Prune     bool      `json:"prune,omitempty"`
}

// FetchInput is the input of FetchPartitions.
type FetchInput struct {
	Term  Term      `json:"term"`
	After time.Time `json:"after,omitzero"`
	// Budget bounds the groups returned.
	Budget int `json:"budget"`
}

// A Group is partitions that share a CreatedAt.
type Group struct {
	CreatedAt time.Time `json:"createdAt"`
	// Partitions is set only in histories of earlier releases, where each had a workflow.
	Partitions []string `json:"partitions"`
	// Shards lists those that are to read them, and are not at work.
	Shards []int64 `json:"shards,omitempty"`
	Size   int     `json:"size"`
}

// GroupInput is the input of MarkScheduled and ClaimGroup.
type GroupInput struct {
	Term  Term  `json:"term"`
	Group Group `json:"group"`
}

// OrphanInput is the input of FindOrphans.
type OrphanInput struct {
	Term   Term `json:"term"`
	Budget int  `json:"budget"`
	// All checks everything, not only what looks neglected.
	All bool `json:"all,omitempty"`
}

// Orphans is work that has no running workflow.
type Orphans struct {
	Partitions []string `json:"partitions,omitempty"`
	Shards     []int64  `json:"shards,omitempty"`
	Keys       []Key    `json:"keys,omitempty"`
	// More is true if the budget left some unchecked.
	More bool `json:"more,omitempty"`
}

// StateInput is the input of SetPipelineState.
type StateInput struct {
	Term  Term  `json:"term"`
	State State `json:"state"`
}

// Summary is the result of a DetectPartitions that completed.
type Summary struct {
	Pipeline    string    `json:"pipeline"`
	Watermark   time.Time `json:"watermark"`
	Partitions  int64     `json:"partitions"`
	Changes     int64     `json:"changes"`
	DeadLetters int64     `json:"deadLetters"`
}

// PartitionInput is the input of ReadPartition and StreamPartition.
type PartitionInput struct {
	Ref
	Partition string `json:"partition"`
}

// ShardInput is the input of ReadShard and DrainQueues, and of their activities.
type ShardInput struct {
	Ref
	Shard int64 `json:"shard"`
	// Excuse is that of the worker that was offered the activity just before, if it gave one.
	Excuse *Excuse `json:"excuse,omitempty"`
}

// An Excuse is why one worker cannot serve a pipeline.
type Excuse struct {
	Worker string `json:"worker"`
	Reason string `json:"reason"`
}

func (e *Excuse) Error() string { return e.Reason }

// An Outcome is why an activity of a child workflow returned.
type Outcome string

const (
	// Finished means that the partition has ended, or the queue is empty.
	Finished Outcome = "finished"
	// Again means that there is more to do at once.
	Again Outcome = "again"
	// Waiting means that nothing can be done yet.
	Waiting Outcome = "waiting"
	// Blocked means that something failed; try again later.
	Blocked Outcome = "blocked"
	// Halted means that the pipeline is paused or stopped.
	Halted Outcome = "halted"
)

// PartitionResult is the result and the status of ReadPartition, ReadShard and
// DrainQueues, and the result of their activities.
type PartitionResult struct {
	Outcome Outcome `json:"outcome"`
	// Detail says what is waited for, or what is wrong and what to do.
	Detail string `json:"detail,omitempty"`

	// The rest is set only in histories of ReadPartition.
	Watermark     time.Time `json:"watermark,omitzero"`
	Changes       int64     `json:"changes"`
	Wake          []string  `json:"wake,omitempty"`
	DetectorKnows bool      `json:"follows,omitempty"`
}

// KeyInput is the input of SequenceKey.
type KeyInput struct {
	Ref
	Key Key `json:"key"`

	// The rest carries the state of a key over continue-as-new.
	Last KeyResult `json:"last,omitzero"`
	// NotBefore is when the sink's Retry-After ends.
	NotBefore time.Time `json:"notBefore,omitzero"`
	// Skipping is true from a skip signal until a change has been skipped, or
	// the key has turned out to be healthy.
	Skipping bool `json:"skipping,omitempty"`
}

// ApplyInput is the input of ApplyQueue.
type ApplyInput struct {
	Ref
	Key Key `json:"key"`
	// Skip is the head to move to the dead letters. Naming it keeps a retried
	// activity from skipping a second change.
	Skip int64 `json:"skip,omitempty"`
	// Idle only checks that the pipeline runs: the sink has asked for a pause.
	Idle bool `json:"idle,omitempty"`
	// Ordered is true if an operator asked for this attempt.
	Ordered bool `json:"ordered,omitempty"`
}

// ClassTable is the class of a failure that is the whole table's.
const ClassTable tideline.ErrorClass = "table"

// KeyResult is the result of ApplyQueue and of SequenceKey, and SequenceKey's status.
type KeyResult struct {
	Outcome Outcome `json:"outcome"`
	// Applied counts changes written to the sink.
	Applied int64 `json:"applied"`

	// The rest describes the change that blocks the key.
	Detail string              `json:"detail,omitempty"`
	Class  tideline.ErrorClass `json:"class,omitempty"`
	// Held is true once the key or its table is blamed, and not an outage.
	Held       bool              `json:"held,omitempty"`
	Head       int64             `json:"head,omitempty"`
	Queued     int64             `json:"queued,omitempty"`
	Oldest     time.Time         `json:"oldest,omitzero"`
	Failures   int64             `json:"failures,omitempty"`
	RetryAfter tideline.Duration `json:"retryAfter,omitempty"`
	// Pause is how long the writer would have the key wait before its next try.
	Pause tideline.Duration `json:"pause,omitempty"`
}
