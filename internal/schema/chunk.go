package schema

import (
	"errors"
	"time"
)

// A Chunk is a part of a table at one timestamp, which any process can read.
// It is stored, and may encode keys.
type Chunk struct {
	Table       Table     `json:"table"`
	At          time.Time `json:"at"`
	Transaction []byte    `json:"transaction"`
	Partition   []byte    `json:"partition"`
	// Removals has the rows that source.where leaves out read as deletes, for a
	// replica that may hold them. Otherwise they are passed over.
	Removals bool `json:"removals,omitempty"`
}

// These are wrapped by the errors of reads of a table's rows.
var (
	// ErrNoTable says that the table is no longer delivered.
	ErrNoTable = errors.New("the stream does not watch the table")
	// ErrChunkLost says that a chunk can never be read again, so that its table must be cut anew.
	ErrChunkLost = errors.New("the chunk is too old, or its session is gone")
)
