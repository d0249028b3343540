package session

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/keyqueue"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
)

// A Call asks for the [Connection] of one term of a pipeline.
type Call struct {
	Pipeline *metadata.Pipeline
	Store    *metadata.Store
	// TaskQueue is the detector's.
	TaskQueue string
	// Notes returns the pipeline's notes, as they were a moment ago.
	Notes func() metadata.Notes
	// Lifetime ends with the worker. Work that outlasts the call runs under it.
	Lifetime context.Context
}

// A Connection is a session's way to its source and its sink.
type Connection struct {
	Source Source
	Stream *changestream.Client
	Guard  Guard
	// OpenSink is called when the sink is first needed, and again if it fails.
	OpenSink func(context.Context, sink.Hooks) (tideline.Sink, error)
	// IsReplica is true if the sink keeps a version of each row.
	IsReplica bool
	// Attend, if not nil, runs beside the session. Its context ends with that.
	Attend func(context.Context)
	// Close is called last, once the stream and the sink are closed.
	Close func()
}

// A Refusal is why this worker cannot connect to a pipeline that another may serve.
type Refusal struct{ Reason error }

func (r *Refusal) Error() string { return r.Reason.Error() }

// A Source is the part of [source.Database] that the engine uses. Rows come shaped.
type Source interface {
	keyqueue.Source
	Shape() *shape.Shape
	Decide(ctx context.Context, changes []tideline.Change, replica bool) ([]tideline.Change, error)
	Now(ctx context.Context) (time.Time, error)
	TablesAt(ctx context.Context, at time.Time, name string) ([]schema.Table, error)
	Chunks(ctx context.Context, table schema.Table, at time.Time) ([]source.Chunk, error)
	ReadChunk(ctx context.Context, chunk source.Chunk, visit source.Visit) error
	Page(ctx context.Context, table schema.Table, after tideline.Key, limit int, at time.Time, visit source.Visit) error
}

// A Guard keeps back what the filters and masks may no longer cover.
type Guard interface {
	// Check returns a [tideline.SinkError] if a record with the columns may not be delivered.
	Check(ctx context.Context, table string, columns []tideline.Column, committed time.Time) error
}
