package stream

import (
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// Kind says which fields of a Record are set.
type Kind uint8

const (
	// Data has ID, Transaction and Changes.
	Data Kind = iota + 1
	// Heartbeat closes everything through Time.
	Heartbeat
	// Children has the Partitions that replace this one at Time.
	Children
	// PartitionStart has Partitions that begin at Time, while this one goes on.
	PartitionStart
	// PartitionEnd is a partition's last record.
	PartitionEnd
	// Move has MoveIn and MoveOut.
	Move
)

// A Record is one record of any of the stream's wire forms.
type Record struct {
	Kind Kind
	Time time.Time

	ID          position.RecordID
	Transaction tideline.Transaction
	// Changes is empty if the pipeline does not deliver the table.
	Changes []rowcodec.Change

	Partitions []Partition
	// MoveIn and MoveOut are tokens of the partitions that keys come from and go to.
	MoveIn, MoveOut []string
}

// A Partition is an announced partition.
type Partition struct {
	Token   string
	Parents []string
}
