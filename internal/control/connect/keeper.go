package connect

import (
	"context"
	"errors"
	"io"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/replica/keeper"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
)

// keep runs the replica's keeper, on clients of its own, so that it takes nothing from the stream's.
func (l *link) keep(ctx context.Context, hooks sink.Hooks, wakeDetector func()) error {
	p := l.Pipeline
	baseline, err := drift.Load(ctx, l.Store, p.Pipeline)
	if err != nil {
		return err
	}
	config := p.Settings.Source
	config.Priority = tideline.PriorityLow
	db, err := source.Open(ctx, config)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := baseline.Withhold(db, config); err != nil {
		return err
	}
	opened, err := l.SinksOn(l.TaskQueue).Open(ctx, p.Pipeline, p.Settings, db, hooks)
	if err != nil {
		return errors.New(sink.Classify(err).Hint) // a sink's own words may quote a secret
	}
	if closer, ok := opened.(io.Closer); ok {
		defer closer.Close()
	}
	target, ok := opened.(sink.Replica)
	if !ok { // a user's own sink, under a replica's name
		<-ctx.Done()
		return ctx.Err()
	}
	return keeper.Run(ctx, keeper.Config{
		Pipeline: p, Store: l.Store, Source: db, Target: target,
		WakeDetector: wakeDetector, Logger: l.Logger.With("pipeline", p.Pipeline),
	})
}
