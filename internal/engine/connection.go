package engine

import (
	"context"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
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

// A Connection is a pipeline's way to its source and its sink.
type Connection struct {
	Stream stream.Source
	Source snapshot.Source
	// Shape filters and masks a record's changes, or keeps them back with a
	// [tideline.SinkError]. Decide has the last word on those of each write.
	Shape  func(context.Context, []rowcodec.Change) ([]rowcodec.Change, error)
	Decide func(context.Context, []tideline.Change) ([]tideline.Change, error)
	// OpenSink is called when the sink is first needed, and again if it fails.
	OpenSink func(context.Context, sink.Hooks) (tideline.Sink, error)
	// KeepsRows is true if the sink keeps a version of each row.
	KeepsRows bool
	// Attend, if not nil, runs for as long as the worker takes part in the term.
	Attend func(context.Context)
	// Keep, if not nil, keeps a replica right until its context ends. One worker at a time runs it.
	Keep func(ctx context.Context, hooks sink.Hooks, wakeDetector func()) error
	// Close is called last, once the stream and the sink are closed.
	Close func()
}
