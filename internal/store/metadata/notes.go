package metadata

import (
	"context"
	"database/sql"
	"encoding/json"
	"maps"
	"time"

	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

// Notes are what workers and operators tell each other of a pipeline. Nothing
// is lost with them.
type Notes struct {
	// ResumedAt is when the pipeline last started, or changed its state.
	ResumedAt time.Time `json:"-"`
	Pulse     Pulse     `json:"pulse,omitzero"`
	// Sinks says, by worker, how its writes fail.
	Sinks map[string]Trouble `json:"sinks,omitempty"`
	// Excuses says, by worker, why it last would not take a shard.
	Excuses map[string]Excuse `json:"excuses,omitempty"`
	// Findings are the ways in which the source has moved away from the settings or the replica.
	Findings []Finding   `json:"findings,omitempty"`
	Source   SourceNotes `json:"source,omitzero"`
	Upkeep   Upkeep      `json:"upkeep,omitzero"`
	// Backfills has, by table, the time from which one that is under way reads.
	Backfills map[string]time.Time `json:"backfills,omitempty"`
	// ReadAhead is the latest time of the source at which a row has reached a
	// transactional replica out of its turn.
	ReadAhead time.Time `json:"readAhead,omitzero"`
	// Skip says whether an earlier release has left changes unread.
	Skip Skip `json:"skip,omitzero"`
	// Bulk says why a pipeline under `sequencing: auto` last had to go in bulk.
	Bulk Bulk `json:"bulk,omitzero"`
	// Sent is the last watermark that has gone to the sink.
	Sent SentWatermark `json:"sent,omitzero"`
	// TooLate is when source.wholeRows last found that the source had forgotten a commit.
	TooLate time.Time `json:"tooLate,omitzero"`
	// ReviewedAt is when a worker last took its turn to look at the source's schema.
	ReviewedAt time.Time `json:"reviewedAt,omitzero"`

	// RetryAt is when an operator last ordered all that is held to be tried again.
	RetryAt time.Time `json:"retryAt,omitzero"`
	// Ruling is the operator's last order on a transaction that stops the line.
	Ruling Ruling `json:"ruling,omitzero"`
}

// A SentWatermark is the state of sink.watermarks.
type SentWatermark struct {
	// TurnAt is when a worker last took its turn to send one, and Hint why that failed.
	TurnAt time.Time `json:"turnAt"`
	Hint   string    `json:"hint,omitempty"`
	// Through is the last one that the sink has taken.
	Through time.Time `json:"through,omitzero"`
}

// SetTrouble replaces the entry of Sinks under a name. One with no Hint removes it.
func (n *Notes) SetTrouble(name string, trouble Trouble) {
	delete(n.Sinks, name)
	if trouble.Hint == "" {
		return
	}
	if n.Sinks == nil {
		n.Sinks = make(map[string]Trouble)
	}
	n.Sinks[name] = trouble
}

// ExcusedFor is how long a worker that has given an excuse is offered no shard.
const ExcusedFor = time.Minute

// An Excuse is why a worker would not take a shard.
type Excuse struct {
	Reason string    `json:"reason"`
	At     time.Time `json:"at"`
}

// Stands reports whether the excuse is still news at a time. That outlasts
// [ExcusedFor], so that the next offer can renew it.
func (e Excuse) Stands(at time.Time) bool { return at.Sub(e.At) < ExcusedFor+ExcusedFor/4 }

// AddExcuse also forgets those that no longer stand.
func (n *Notes) AddExcuse(worker, reason string, at time.Time) {
	if n.Excuses == nil {
		n.Excuses = make(map[string]Excuse)
	}
	maps.DeleteFunc(n.Excuses, func(_ string, e Excuse) bool { return !e.Stands(at) })
	n.Excuses[worker] = Excuse{Reason: clip(reason), At: at}
}

// A Pulse is what only several surveys in a row can tell. A worker takes it
// every few seconds, so an old one means that no worker is left.
type Pulse struct {
	At time.Time `json:"at"`
	// MovedAt is when Position or Progress, which counts the work done
	// at that position, was first seen to be what it is.
	Position time.Time `json:"position,omitzero"`
	Progress int64     `json:"progress,omitempty"`
	MovedAt  time.Time `json:"movedAt,omitzero"`
	// Delivered counts the changes in the sink. DeliveredAt is when it was last
	// seen to grow, or nothing was queued.
	Delivered   int64     `json:"delivered,omitempty"`
	DeliveredAt time.Time `json:"deliveredAt,omitzero"`
	// Rate is in changes a second, and Pace in seconds of the stream a second.
	Watermark time.Time `json:"watermark,omitzero"`
	Rate      float64   `json:"rate,omitempty"`
	Pace      float64   `json:"pace,omitempty"`
	// Since has the time at which each kind of problem that lasts was first seen.
	Since map[string]time.Time `json:"since,omitempty"`
}

// CalmAfter is how long a pipeline must be quiet before it leaves bulk again.
const CalmAfter = time.Minute

// A Bulk is a sign that the stream is more than Temporal should carry.
type Bulk struct {
	Reason string `json:"reason"`
	// At is when a worker last saw it.
	At time.Time `json:"at"`
}

// Lasts reports whether the pipeline still goes in bulk at a time.
func (b Bulk) Lasts(at time.Time) bool { return at.Sub(b.At) < CalmAfter }

// A Trouble is how a worker's writes fail.
type Trouble struct {
	Problem
	Since time.Time `json:"since"`
	// Transaction is the ID of the one that stops the line, if any does.
	Transaction string `json:"transaction,omitempty"`
	// Slowed is true if writes do succeed, as fast as the sink allows.
	Slowed bool `json:"slowed,omitempty"`
	// At is when the worker last said so.
	At time.Time `json:"at"`
}

// MakingTables is the hint of a slowed [Trouble] while a snapshot waits for that.
const MakingTables = "the sink is making the tables that it lacks; the snapshot begins once it has them"

// A Finding is one way in which the source has moved.
type Finding struct {
	// Backfill names the table that needs one, if that is the cure.
	Backfill string `json:"backfill,omitempty"`
	Text     string `json:"text"`
}

// A Ruling lets a transaction that the sink refuses go another way.
type Ruling struct {
	Transaction string `json:"transaction"`
	// Split applies it in parts. Otherwise it goes to the dead letters.
	Split bool `json:"split,omitempty"`
}

type notesRow struct {
	Notes     sql.NullString
	ResumedAt sql.NullTime
}

func (r notesRow) notes() (n Notes) {
	_ = json.Unmarshal([]byte(r.Notes.String), &n) // none, or damaged ones, are taken anew
	n.ResumedAt = r.ResumedAt.Time
	return n
}

// PipelineWithNotes returns a pipeline with its notes, or [ErrNotFound].
func (s *Store) PipelineWithNotes(ctx context.Context, name string) (*Pipeline, Notes, error) {
	row, err := one[struct {
		pipelineRow
		notesRow
	}](ctx, s.db.Snapshot(), pipelinesTable, rowstore.Key{name})
	if err != nil {
		return nil, Notes{}, err
	}
	p, err := row.pipeline()
	return p, row.notes(), err
}

// UpdateNotes changes the notes. change may be called more than once.
func (s *Store) UpdateNotes(ctx context.Context, term Term, change func(*Notes)) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		return updateNotes(ctx, txn, term.Pipeline, change)
	})
}

func updateNotes(ctx context.Context, txn rowstore.Txn, pipeline string, change func(*Notes)) error {
	row, err := one[notesRow](ctx, forUpdate{txn}, pipelinesTable, rowstore.Key{pipeline})
	if err != nil {
		return err
	}
	notes := row.notes()
	change(&notes)
	for worker, trouble := range notes.Sinks {
		trouble.Problem = Problem{clip(trouble.Hint), clip(trouble.Error)}
		notes.Sinks[worker] = trouble
	}
	text, err := json.Marshal(notes)
	if err != nil {
		return err
	}
	return txn.Write(updatePipeline(pipeline, cells{"Notes": string(text)}))
}

// NoteReadAhead records that a row from that time of the source goes to the replica out of its turn.
func (s *Store) NoteReadAhead(ctx context.Context, term Term, at time.Time) error {
	return s.UpdateNotes(ctx, term, func(n *Notes) {
		if at.After(n.ReadAhead) {
			n.ReadAhead = at
		}
	})
}
