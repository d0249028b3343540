// Package connect gives the engine's sessions their real source, stream and sink.
// Before it does, it brings what is stored into the pipeline's present shape, and
// sets up the guards that keep masked and excluded data back.
package connect

import (
	"context"
	"log/slog"

	"golang.org/x/sync/singleflight"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/changestream"
	"github.com/tideline-cdc/tideline/internal/drift"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/preflight"
	"github.com/tideline-cdc/tideline/internal/session"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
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
	session.Call
	db        *source.Database
	isReplica bool
}

// Connect is [session.Config.Connect].
func (c *Connector) Connect(ctx context.Context, call session.Call) (session.Connection, error) {
	p := call.Pipeline
	baseline, err := drift.Load(ctx, call.Store, p.Pipeline)
	if err != nil {
		return session.Connection{}, err
	}
	db, err := source.Open(ctx, p.Settings.Source)
	if err != nil {
		return session.Connection{}, err
	}
	driver, _ := builtin.Find(p.Settings.Sink)
	l := &link{Connector: c, Call: call, db: db, isReplica: driver.Replica}
	err = l.ensureShape()
	if err == nil {
		err = baseline.Withhold(db, p.Settings.Source)
	}
	if err != nil {
		db.Close()
		return session.Connection{}, err
	}
	if l.isReplica {
		drift.RecordEarlyCopies(db, call.Store, p.Term)
	}
	notes := func() metadata.SourceNotes { return call.Notes().Source }
	return session.Connection{
		Source:    db,
		Stream:    changestream.NewClient(db.Shape().Widen(db.Config()), p.Form),
		Guard:     drift.NewGuard(db, p.Settings, baseline.Baseline, notes),
		OpenSink:  l.openSink,
		IsReplica: l.isReplica,
		Attend:    l.keepErasing,
		Close:     db.Close,
	}, nil
}

func (l *link) openSink(ctx context.Context, hooks sink.Hooks) (tideline.Sink, error) {
	return l.SinksOn(l.TaskQueue).Open(ctx, l.Pipeline.Pipeline, l.Pipeline.Settings, l.db, hooks)
}
