package protocol

import (
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
)

// State is a pipeline's state as an operator sees it.
type State string

// The states.
const (
	Starting  State = "starting"
	Running   State = "running"
	Paused    State = "paused"
	Stopped   State = "stopped"
	Completed State = "completed"
)

// Status answers the detector's status query. Its lists are cut to a few
// entries, so its size does not grow with the pipeline.
type Status struct {
	Pipeline   string              `json:"pipeline"`
	State      State               `json:"state"`
	Sequencing tideline.Sequencing `json:"sequencing,omitempty"`
	// Way is set while a pipeline runs under `sequencing: auto`, and WayReason says why it goes that way.
	Way       Way    `json:"way,omitempty"`
	WayReason string `json:"wayReason,omitempty"`
	Epoch     int64  `json:"epoch,omitempty"`
	// Healthy is true if the pipeline is completed, or is running and moving with
	// no problem and no held key.
	Healthy bool `json:"healthy"`
	// Pending is a state that an operator has asked for, and that has yet to come.
	Pending State `json:"pending,omitempty"`
	// At is when this was read, on Spanner's clock.
	At time.Time `json:"at,omitzero"`

	// Every change committed before Watermark is in the sink or a dead letter.
	Watermark time.Time         `json:"watermark,omitzero"`
	Lag       tideline.Duration `json:"lag"`
	// RetentionLeft is how long until the stream drops what is still unread.
	// It is absent if nothing is.
	RetentionLeft *tideline.Duration `json:"retentionLeft,omitempty"`
	// Changes counts those handed to the sink or a queue. Rate is how many the
	// sink takes in a second.
	Changes int64   `json:"changes"`
	Rate    float64 `json:"rate"`
	// CatchUp is how long a pipeline that is behind needs at its present pace. It
	// is absent if the pipeline is not behind, or is not gaining.
	CatchUp *tideline.Duration `json:"catchUp,omitempty"`
	// Consistent is set for a replica, and under `sequencing: transaction`. It is true
	// if nothing is known to be wrong or owed. Under `transaction` the sink then holds
	// a state that the source had, at the watermark or later.
	Consistent *bool `json:"consistent,omitempty"`
	// OwedTables counts those of a replica that wait for a backfill or a comparison, and Owed has the first few.
	OwedTables int    `json:"owedTables,omitempty"`
	Owed       []Debt `json:"owed,omitempty"`
	// Audits has a few of a replica's tables: those with differences first, and then those longest unproved.
	Audits []TableAudit `json:"audits,omitempty"`

	Partitions PartitionCounts `json:"partitions"`
	// Shards counts those that are at work.
	Shards   int             `json:"shards,omitempty"`
	Snapshot []TableProgress `json:"snapshot,omitempty"`

	QueuedKeys    int       `json:"queuedKeys"`
	QueuedChanges int64     `json:"queuedChanges"`
	QueuedBytes   int64     `json:"queuedBytes"`
	HeldKeys      int       `json:"heldKeys"`
	Held          []HeldKey `json:"held,omitempty"`
	// HeldTables are not counted among the held keys, nor are their keys.
	HeldTables  []HeldTable `json:"heldTables,omitempty"`
	DeadLetters int64       `json:"deadLetters"`

	// Problems says what else stops or threatens progress, and what to do. Causes
	// has the same in the same order, each with its kind.
	Problems []string `json:"problems,omitempty"`
	Causes   []Cause  `json:"causes,omitempty"`
	// Notices are worth knowing, and do not make the pipeline unhealthy.
	Notices []string `json:"notices,omitempty"`
}

// A Way is how healthy changes travel.
type Way string

// The ways.
const (
	ByWorkflows Way = "workflows"
	InBulk      Way = "bulk"
)

// DescribeSequencing returns the setting, and under `auto` which way it goes and why.
func (s *Status) DescribeSequencing() string {
	switch s.Way {
	case ByWorkflows:
		return string(s.Sequencing) + ", with a workflow for each changed row, as " + s.WayReason
	case InBulk:
		return string(s.Sequencing) + ", in bulk, as " + s.WayReason
	default:
		return string(s.Sequencing)
	}
}

// A Kind is a sort of problem. Kinds are labels of metrics, so they are few.
type Kind string

// The kinds.
const (
	KindStalled     Kind = "stalled"
	KindNoWorker    Kind = "noWorker"
	KindSink        Kind = "sink"
	KindTransaction Kind = "transaction"
	KindHeldTable   Kind = "heldTable"
	KindFailingKeys Kind = "failingKeys"
	KindLimit       Kind = "limit"
	KindBacklog     Kind = "backlog"
	KindPartition   Kind = "partition"
	KindRetention   Kind = "retention"
	KindSource      Kind = "source"
	KindBackfill    Kind = "backfill"
	KindAudit       Kind = "audit"
	KindMetadata    Kind = "metadata"
	KindDetector    Kind = "detector"
	KindSkipped     Kind = "skipped"
	KindPending     Kind = "pending"
)

// A Cause is one problem.
type Cause struct {
	Kind Kind   `json:"kind"`
	Text string `json:"text"`
	// Since is when it was first seen, if that is known.
	Since time.Time `json:"since,omitzero"`
}

// Add lists a problem, unless it is listed, and judges the pipeline again.
func (s *Status) Add(cause Cause) {
	if !slices.Contains(s.Problems, cause.Text) {
		s.Problems = append(slices.Clip(s.Problems), cause.Text)
		s.Causes = append(slices.Clip(s.Causes), cause)
	}
	s.Judge()
}

// Judge sets Healthy. It is the one verdict, wherever that is shown.
func (s *Status) Judge() {
	s.Healthy = (s.State == Running || s.State == Completed) && len(s.Problems) == 0 && s.HeldKeys == 0
}

// A HeldTable is a table of which the sink takes nothing.
type HeldTable struct {
	Table  string    `json:"table"`
	Queued int64     `json:"queued"`
	Oldest time.Time `json:"oldest"`
	Hint   string    `json:"hint"`
}

// PartitionCounts counts the stream's partitions by state.
type PartitionCounts struct {
	Waiting  int   `json:"waiting"`
	Running  int   `json:"running"`
	Finished int64 `json:"finished"`
}

// TableProgress is how far the snapshot of one table has come.
type TableProgress struct {
	Table      string `json:"table"`
	Rows       int64  `json:"rows"`
	Chunks     int    `json:"chunks"`
	ChunksDone int    `json:"chunksDone"`
}

// A HeldKey is a key whose oldest change the sink does not take.
type HeldKey struct {
	WorkflowID string    `json:"workflowId"`
	Table      string    `json:"table"`
	Queued     int64     `json:"queued"`
	Oldest     time.Time `json:"oldest"`
	Hint       string    `json:"hint"`
}
