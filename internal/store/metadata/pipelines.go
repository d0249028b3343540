package metadata

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// PipelineState is what a pipeline's detector last said of it. A detector that
// is terminated says nothing, so Running needs confirming with Temporal.
type PipelineState string

// The states of a pipeline.
const (
	Running   PipelineState = "RUNNING"
	Paused    PipelineState = "PAUSED"
	Stopped   PipelineState = "STOPPED"
	Completed PipelineState = "COMPLETED"
)

// A Term is one execution's ownership of a pipeline. Writes made under an
// earlier term are refused.
type Term struct {
	Pipeline string `json:"pipeline"`
	Epoch    int64  `json:"epoch"`
	// Owner is the first run ID of the detector. It keeps a term unique even
	// if the pipeline is deleted and its epochs begin again.
	Owner string `json:"owner"`
}

// A Definition is a pipeline's settings with what was learned at its start.
type Definition struct {
	Settings tideline.Pipeline `json:"settings"`
	// Identity names the stream and the sink, which a pipeline cannot change.
	Identity string      `json:"identity"`
	Form     stream.Form `json:"form"`
	// Emulated is true if Google's emulator serves the stream.
	Emulated  bool              `json:"emulated"`
	Retention tideline.Duration `json:"retention"`
	// Omits is true if the stream's options leave some changes out.
	Omits bool `json:"omits,omitempty"`
	// End is the settings' end as a fixed time, or zero.
	End time.Time `json:"end,omitzero"`
	// UngatedBefore is set by [Store.Begin]. Under `sequencing: transaction` partitions wait at no
	// gate, so a position before this time does not show that what came before it was delivered.
	UngatedBefore time.Time `json:"ungatedBefore,omitzero"`
}

// A Pipeline is a pipeline's stored state.
type Pipeline struct {
	Term
	Definition
	State PipelineState
	Salt  []byte
	// Cursor is the CreatedAt of the last group of partitions claimed.
	Cursor    time.Time
	Watermark time.Time
	// ReadSpan is the span read from the current root partition. It ends before
	// Definition.End if the end was moved later while it was being read.
	ReadSpan stream.Span
	// SnapshotAt is zero for a pipeline that began without a snapshot.
	SnapshotAt time.Time
	// RemovedPartitions and RemovedChanges count the finished partitions that a
	// survey no longer reads, and their changes.
	RemovedPartitions, RemovedChanges int64
	DeadLetters                       int64
}

// KeyHash names a row without revealing it. The salt keeps a reader of
// workflow IDs from testing guesses.
func (p *Pipeline) KeyHash(row rowcodec.RowID) string {
	mac := hmac.New(sha256.New, p.Salt)
	mac.Write([]byte(row))
	return hex.EncodeToString(mac.Sum(nil)[:16])
}

type pipelineRow struct {
	Term
	State                                          PipelineState
	Definition                                     string
	Salt                                           []byte
	ClaimCursor, EndTimestamp, SnapshotTimestamp   sql.NullTime
	Watermark, StartTimestamp                      time.Time
	RemovedPartitions, RemovedChanges, DeadLetters int64
}

func (r pipelineRow) pipeline() (*Pipeline, error) {
	p := &Pipeline{
		Term: r.Term, State: r.State, Salt: r.Salt, Cursor: r.ClaimCursor.Time, Watermark: r.Watermark,
		ReadSpan: stream.Span{Start: r.StartTimestamp, End: r.EndTimestamp.Time}, SnapshotAt: r.SnapshotTimestamp.Time,
		RemovedPartitions: r.RemovedPartitions, RemovedChanges: r.RemovedChanges, DeadLetters: r.DeadLetters,
	}
	if err := json.Unmarshal([]byte(r.Definition), &p.Definition); err != nil {
		return nil, fmt.Errorf("stored settings of pipeline %q: %w", r.Pipeline, err)
	}
	return p, nil
}

func readPipeline(ctx context.Context, txn rowstore.Reader, name string) (*Pipeline, error) {
	row, err := one[pipelineRow](ctx, txn, pipelinesTable, rowstore.Key{name})
	if err != nil {
		return nil, err
	}
	return row.pipeline()
}

func writePipeline(txn rowstore.Txn, p *Pipeline) error {
	definition, err := json.Marshal(p.Definition)
	if err != nil {
		return err
	}
	return txn.Write(rowstore.Upsert(pipelinesTable, cells{
		"Pipeline": p.Pipeline, "Epoch": p.Epoch, "Owner": p.Owner, "State": p.State,
		"Definition": string(definition), "Salt": p.Salt, "ClaimCursor": nullable(p.Cursor), "Watermark": p.Watermark,
		"StartTimestamp":    p.ReadSpan.Start,
		"EndTimestamp":      nullable(p.ReadSpan.End),
		"SnapshotTimestamp": nullable(p.SnapshotAt),
		"RemovedPartitions": p.RemovedPartitions, "RemovedChanges": p.RemovedChanges, "DeadLetters": p.DeadLetters,
	}))
}

// updatePipeline writes only the given cells. Spanner locks cells, so this
// does not conflict with readers' checks of the epoch.
func updatePipeline(name string, changed cells) rowstore.Mutation {
	changed["Pipeline"] = name
	return rowstore.Update(pipelinesTable, changed)
}

// Pipeline returns a pipeline, or [ErrNotFound].
func (s *Store) Pipeline(ctx context.Context, name string) (*Pipeline, error) {
	return readPipeline(ctx, s.db.Snapshot(), name)
}

// Pipelines returns all the database's pipelines, by name.
func (s *Store) Pipelines(ctx context.Context) (pipelines []*Pipeline, err error) {
	err = each(ctx, s.db.Snapshot(), pipelinesTable, rowstore.Prefix{}, 0, func(row pipelineRow) error {
		p, err := row.pipeline()
		pipelines = append(pipelines, p)
		return err
	})
	return pipelines, err
}

// CountActive counts the database's pipelines that are running or paused.
func (s *Store) CountActive(ctx context.Context) (n int, err error) {
	err = each(ctx, s.db.Snapshot(), pipelinesTable, rowstore.Prefix{},
		0, func(row struct{ State PipelineState }) error {
			if row.State == Running || row.State == Paused {
				n++
			}
			return nil
		})
	return n, err
}

// fenced runs fn in a transaction that commits only while the term lasts.
func (s *Store) fenced(ctx context.Context, term Term, fn func(context.Context, rowstore.Txn) error) error {
	return s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) error {
		if err := checkTerm(ctx, txn, term); err != nil {
			return err
		}
		return fn(ctx, txn)
	})
}

// inSpan is fenced for a reader's commit, which also relies on the read span that p
// has. A term can have several spans. A reader that still had the one before would
// take each new partition to lie past its end, and finish it unread.
func (s *Store) inSpan(ctx context.Context, p *Pipeline, fn func(context.Context, rowstore.Txn) error) error {
	type row struct {
		Term
		StartTimestamp time.Time
		EndTimestamp   sql.NullTime
	}
	return s.db.Transact(ctx, func(ctx context.Context, txn rowstore.Txn) error {
		current, err := one[row](ctx, txn, pipelinesTable, rowstore.Key{p.Pipeline})
		switch {
		case errors.Is(err, ErrNotFound):
			return ErrSuperseded
		case err != nil:
			return err
		case current.Term != p.Term:
			return ErrSuperseded
		case !current.StartTimestamp.Equal(p.ReadSpan.Start), !current.EndTimestamp.Time.Equal(p.ReadSpan.End):
			return ErrSuperseded
		default:
			return fn(ctx, txn)
		}
	})
}

func checkTerm(ctx context.Context, txn rowstore.Reader, term Term) error {
	current, err := one[Term](ctx, txn, pipelinesTable, rowstore.Key{term.Pipeline})
	if errors.Is(err, ErrNotFound) || err == nil && current != term {
		return ErrSuperseded
	}
	return err
}

// SetState records that the pipeline runs, is paused or has stopped.
func (s *Store) SetState(ctx context.Context, term Term, state PipelineState) error {
	return s.fenced(ctx, term, func(_ context.Context, txn rowstore.Txn) error {
		return txn.Write(updatePipeline(term.Pipeline, cells{"State": state, "ResumedAt": rowstore.CommitTimestamp}))
	})
}

// Claim moves the cursor forward to a group's CreatedAt. It may be repeated.
func (s *Store) Claim(ctx context.Context, term Term, createdAt time.Time) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		row, err := one[struct{ ClaimCursor sql.NullTime }](ctx, txn, pipelinesTable, rowstore.Key{term.Pipeline})
		if err != nil || !createdAt.After(row.ClaimCursor.Time) {
			return err
		}
		return txn.Write(updatePipeline(term.Pipeline, cells{"ClaimCursor": createdAt}))
	})
}

// Publish moves the pipeline's watermark forward. An older one changes nothing.
func (s *Store) Publish(ctx context.Context, term Term, watermark time.Time) error {
	return s.fenced(ctx, term, func(ctx context.Context, txn rowstore.Txn) error {
		row, err := one[struct{ Watermark time.Time }](ctx, txn, pipelinesTable, rowstore.Key{term.Pipeline})
		if err != nil || !watermark.After(row.Watermark) {
			return err
		}
		return txn.Write(updatePipeline(term.Pipeline, cells{"Watermark": watermark}))
	})
}
