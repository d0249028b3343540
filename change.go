package tideline

import (
	"fmt"
	"strconv"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// An Op is what happened to a row.
type Op string

// The operations. An insert replaces whatever row the key had.
const (
	Insert Op = "insert"
	Update Op = "update"
	Delete Op = "delete"
)

// A Change is what one transaction did to one row.
type Change struct {
	// ID is the same each time this change is delivered.
	ID string
	// Table has its schema in front, if that is not the default one.
	Table string
	Op    Op
	Key   Key
	// New holds non-key columns after the change; it is nil for a delete.
	New Values
	// Old holds non-key columns before it, if the stream captures any.
	Old Values
	// Partial is true when New holds only the columns that were written.
	Partial bool
	// FilledAt is zero unless source.wholeRows could no longer read the row as of its commit.
	// The columns that the update did not write are then from this later time.
	FilledAt time.Time
	// Snapshot is true when the row was read from its table, not from the
	// stream. CommitTime is then the time of the read.
	Snapshot    bool
	CommitTime  time.Time
	Transaction Transaction
	// Columns has the type of every column in Key, New and Old. It is shared
	// between changes.
	Columns []Column
	// Capture is the value_capture_type that the stream had at the commit. It
	// is empty for a row that was read from its table. [Change.AppendJSON] leaves it out.
	Capture string
}

// A Transaction is the origin of a change.
type Transaction struct {
	ID  string `json:"id"`
	Tag string `json:"tag"`
	// Sequence orders the records of one transaction, and has gaps.
	Sequence string `json:"sequence"`
	// System is true for Spanner's own transactions, such as TTL deletes.
	System bool `json:"system"`
	// Records and Partitions are Spanner's counts of the transaction's records,
	// and of the partitions that hold them, before any filter. A record is the
	// changes that share a Sequence. Both are zero for a row of a snapshot.
	Records    int `json:"records"`
	Partitions int `json:"partitions"`
	// LastInPartition is true for the changes of the transaction's last record
	// in one partition. A filter may have removed that record.
	LastInPartition bool `json:"lastInPartition"`
	// Last marks the change that ends the transaction. Only
	// [SequencingTransaction] sets it.
	Last bool `json:"last,omitempty"`
}

// AppendJSON appends the change's JSON, which is one line, to b.
func (c *Change) AppendJSON(b []byte) []byte {
	b = appendString(append(b, `{"id":`...), c.ID)
	b = appendString(append(b, `,"table":`...), c.Table)
	b = appendString(append(b, `,"op":`...), string(c.Op))
	b = c.Key.appendJSON(append(b, `,"key":`...))
	b = appendOrNull(append(b, `,"new":`...), c.New)
	b = appendOrNull(append(b, `,"old":`...), c.Old)
	b = strconv.AppendBool(append(b, `,"partial":`...), c.Partial)
	if !c.FilledAt.IsZero() {
		b = appendSortableTime(append(b, `,"filledAt":`...), c.FilledAt)
	}
	b = strconv.AppendBool(append(b, `,"snapshot":`...), c.Snapshot)
	b = appendSortableTime(append(b, `,"commitTime":`...), c.CommitTime)
	b = appendString(append(b, `,"transaction":{"id":`...), c.Transaction.ID)
	b = appendString(append(b, `,"tag":`...), c.Transaction.Tag)
	b = appendString(append(b, `,"sequence":`...), c.Transaction.Sequence)
	b = strconv.AppendBool(append(b, `,"system":`...), c.Transaction.System)
	b = strconv.AppendInt(append(b, `,"records":`...), int64(c.Transaction.Records), 10)
	b = strconv.AppendInt(append(b, `,"partitions":`...), int64(c.Transaction.Partitions), 10)
	b = strconv.AppendBool(append(b, `,"lastInPartition":`...), c.Transaction.LastInPartition)
	if c.Transaction.Last {
		b = append(b, `,"last":true`...)
	}
	b = append(b, `},"types":{`...)
	for i, column := range c.Columns {
		if i > 0 {
			b = append(b, ',')
		}
		b = appendString(append(appendString(b, column.Name), ':'), string(column.Type))
	}
	return append(b, "}}"...)
}

// appendSortableTime always writes UTC and nine fractional digits, so that
// text order is time order.
func appendSortableTime(b []byte, t time.Time) []byte {
	b = t.UTC().AppendFormat(append(b, '"'), time.RFC3339)
	point := len(b) - 1
	// The leading 1 pads the fraction with zeros, and then becomes the point.
	b = strconv.AppendInt(b[:point], int64(1e9+t.Nanosecond()), 10)
	b[point] = '.'
	return append(b, 'Z', '"')
}

// MarshalJSON implements [json.Marshaler].
func (c Change) MarshalJSON() ([]byte, error) { return c.AppendJSON(nil), nil }

// asEncodingJSON takes what encoding/json does, in half the time.
var asEncodingJSON = json.JoinOptions(json.MatchCaseInsensitiveNames(true),
	jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))

// UnmarshalJSON implements [json.Unmarshaler]. It ignores unknown fields,
// since later releases may add some.
func (c *Change) UnmarshalJSON(data []byte) error {
	var wire struct {
		ID          string      `json:"id"`
		Table       string      `json:"table"`
		Op          Op          `json:"op"`
		Key         Values      `json:"key"`
		New         Values      `json:"new"`
		Old         Values      `json:"old"`
		Partial     bool        `json:"partial"`
		FilledAt    time.Time   `json:"filledAt"`
		Snapshot    bool        `json:"snapshot"`
		CommitTime  time.Time   `json:"commitTime"`
		Transaction Transaction `json:"transaction"`
		Types       Values      `json:"types"`
		Capture     string      `json:"capture"` // only where Tideline has stored the change
	}
	if err := json.Unmarshal(data, &wire, asEncodingJSON); err != nil {
		return err
	}
	*c = Change{
		ID: wire.ID, Table: wire.Table, Op: wire.Op, New: wire.New, Old: wire.Old,
		Partial: wire.Partial, FilledAt: wire.FilledAt, Snapshot: wire.Snapshot,
		CommitTime: wire.CommitTime, Transaction: wire.Transaction, Capture: wire.Capture,
	}
	types := make(map[string]Type)
	for name, text := range wire.Types.All() {
		column := Column{Name: name}
		if err := json.Unmarshal(text, &column.Type, asEncodingJSON); err != nil {
			return fmt.Errorf("type of column %q: %w", name, err)
		}
		c.Columns = append(c.Columns, column)
		types[name] = column.Type
	}
	for name, value := range wire.Key.All() {
		c.Key = append(c.Key, KeyPart{Column{name, types[name]}, value})
	}
	return nil
}
