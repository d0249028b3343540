// Package connect gives the engine a pipeline's real source, stream and sink.
// Before it does, it brings what is stored into the pipeline's present shape, and
// sets up the guards that keep masked and excluded data back.
package connect

import (
	"context"
	"log/slog"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
)

// A Connector is one worker's.
type Connector struct {
	// Worker is the worker's identity in Temporal.
	Worker string
	// SinksOn returns the sinks of the pipelines of a task queue.
	SinksOn func(taskQueue string) preflight.Sinks
	Logger  *slog.Logger

	// reporting has one goroutine for each term that the worker cannot serve.
	reporting singleflight.Group
}

// A link is one connection.
type link struct {
	*Connector
	engine.Call
	db                   *source.Database
	isReplica, keepsRows bool
	// tooLate lets one write in a while note that the source has forgotten a commit.
	tooLate rate.Sometimes
}

// Connect is [engine.Config.Connect].
func (c *Connector) Connect(ctx context.Context, call engine.Call) (engine.Connection, error) {
	p := call.Pipeline
	if err := builtin.RequireLinked(p.Settings.Sink.Type); err != nil {
		return engine.Connection{}, err
	}
	baseline, err := drift.Load(ctx, call.Store, p.Pipeline)
	if err != nil {
		return engine.Connection{}, err
	}
	db, err := source.Open(ctx, p.Settings.Source)
	if err != nil {
		return engine.Connection{}, err
	}
	driver, _ := builtin.ByType(p.Settings.Sink.Type)
	l := &link{Connector: c, Call: call, db: db, isReplica: driver.Replica}
	l.keepsRows = driver.KeepsRows(p.Settings.Sink)
	l.tooLate.Interval = time.Minute
	err = l.ensureShape()
	if err == nil {
		err = baseline.Withhold(db, p.Settings.Source)
	}
	if err != nil {
		db.Close()
		return engine.Connection{}, err
	}
	if l.isReplica {
		drift.RecordEarlyCopies(db, call.Store, p.Term)
	}
	notes := func() metadata.SourceNotes { return call.Notes().Source }
	guard := drift.NewGuard(db, p.Settings, baseline.Baseline, notes)
	connection := engine.Connection{
		Stream: wire.NewClient(db.Shape().Widen(db.Config()), p.Form),
		Source: rows{db},
		Shape: func(ctx context.Context, changes []rowcodec.Change) ([]rowcodec.Change, error) {
			first := &changes[0]
			if err := guard.Check(ctx, first.Table, first.Columns, first.CommitTime); err != nil {
				return nil, err
			}
			return db.Shape().Apply(changes, l.keepsRows)
		},
		Decide:    l.decide,
		OpenSink:  l.openSink,
		KeepsRows: l.keepsRows,
		Attend:    l.keepErasing,
		Close:     db.Close,
	}
	if l.isReplica {
		connection.Keep = l.keep
	}
	return connection, nil
}

func (l *link) openSink(ctx context.Context, hooks sink.Hooks) (tideline.Sink, error) {
	return l.SinksOn(l.TaskQueue).Open(ctx, l.Pipeline.Pipeline, l.Pipeline.Settings, l.db, hooks)
}
