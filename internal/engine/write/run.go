package write

import (
	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// What one write to the sink carries, unless a single change is larger.
const (
	MaxChanges = 1000
	MaxBytes   = 4 << 20
)

// An Origin is where a run's changes come from, which decides how long the
// writer goes on trying them.
type Origin uint8

const (
	// FromStream runs are tried until they are delivered or blamed.
	FromStream Origin = iota
	// FromTableQueue runs are too, and wait in the writer while their table is held.
	FromTableQueue
	// FromKeyQueue runs come back once they have failed alone.
	FromKeyQueue
	// FromHeldKey runs do too. They have slots of their own, and their failures
	// say nothing of the sink.
	FromHeldKey
	// FromTransactions runs are whole transactions, of any keys, and are cut only between
	// two. They come back once their first has failed alone, or the sink is failing.
	FromTransactions
	// FromSplitTransaction runs are the same, but may be cut anywhere.
	FromSplitTransaction
)

// A Verdict is what became of a run. A refusal concerns its first
// change that was not delivered.
type Verdict uint8

const (
	// Delivered runs are in the sink.
	Delivered Verdict = iota + 1
	// PartlyDelivered runs of transactions come back so that their progress is recorded.
	PartlyDelivered
	// KeyRefused blames the key.
	KeyRefused
	// ChangeRefused blames the change, which is to become a dead letter.
	ChangeRefused
	// TableRefused blames the table.
	TableRefused
	// Failed blames nothing yet.
	Failed
	// Suspected blames nothing either, but the key should wait in its queue so
	// that others can show whether the sink works.
	Suspected
)

// A Run is consecutive changes of one key, or else of whole transactions. A key has at
// most one in the writer.
type Run struct {
	Row     rowcodec.RowID
	Changes []*rowcodec.Change
	Origin  Origin
	// Ticket is the client's own, to find the run again.
	Ticket int
	// Failures counts the times in a row that the run has failed alone.
	Failures int

	// Sent counts the leading changes that are in the sink.
	Sent    int
	Verdict Verdict
	Failure *Failure

	client *Client
	// sending counts the changes in the present write, and most bounds that if not zero.
	sending, most int
	throttles     int
	record        record
	// undelivered counts the runs of its last failed write that have not gone through since.
	undelivered *int
}

func (r *Run) table() string { return r.Changes[0].Table }

func (r *Run) isStored() bool { return r.Origin == FromKeyQueue || r.Origin == FromHeldKey }

func (r *Run) isOfTransactions() bool {
	return r.Origin == FromTransactions || r.Origin == FromSplitTransaction
}

// A Failure is a write that failed.
type Failure struct {
	*tideline.SinkError
	// TimedOut is true if the write ran into sink.timeout.
	TimedOut bool
	// refused has the errors that name a bad change, by its ID.
	refused map[string]*tideline.SinkError
}

// Problem returns the failure as it is stored.
func (f *Failure) Problem() metadata.Problem { return metadata.Problem{Hint: f.Hint, Error: f.Error()} }

// Names reports whether the sink has named the change as one that it refuses.
func (f *Failure) Names(changeID string) bool { return f.refused[changeID] != nil }
