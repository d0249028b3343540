package protocol

import (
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
	Epoch      int64               `json:"epoch,omitempty"`
	// At is when this was read, on Spanner's clock.
	At time.Time `json:"at,omitzero"`

	// Every change committed before Watermark is in the sink or a dead letter.
	Watermark time.Time         `json:"watermark,omitzero"`
	Lag       tideline.Duration `json:"lag"`
	// RetentionLeft is how long until the stream drops what is still unread.
	// It is absent if nothing is.
	RetentionLeft *tideline.Duration `json:"retentionLeft,omitempty"`
	// Changes counts those handed to the sink or a queue; Rate is per second.
	Changes int64   `json:"changes"`
	Rate    float64 `json:"rate"`

	Partitions PartitionCounts `json:"partitions"`
	Snapshot   []TableProgress `json:"snapshot,omitempty"`

	QueuedKeys    int       `json:"queuedKeys"`
	QueuedChanges int64     `json:"queuedChanges"`
	QueuedBytes   int64     `json:"queuedBytes"`
	HeldKeys      int       `json:"heldKeys"`
	Held          []HeldKey `json:"held,omitempty"`
	DeadLetters   int64     `json:"deadLetters"`

	// Problems says what else stops or threatens progress, and what to do.
	Problems []string `json:"problems,omitempty"`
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
