package cli

import (
	"context"
	"errors"

	"github.com/tideline-cdc/tideline/internal/replica/reshape"
	"github.com/tideline-cdc/tideline/internal/source"
)

// keyDifference stands among a plan's differences for a new mask key.
const keyDifference = "mask key"

// planRotation finds out whether this shell has another mask key than the stored
// pipeline. A shell with none changes nothing.
func (ap *applier) planRotation(ctx context.Context) (err error) {
	p := ap.stored
	if p.survey == nil {
		return nil
	}
	ap.rotation, err = reshape.PlanRotation(ctx, p.store,
		p.survey.Pipeline, ap.in.Settings.Source, ap.in.Source.Shape())
	if _, keyless := errors.AsType[reshape.KeyError](err); keyless {
		return nil
	}
	return p.explain(err)
}

// rotate takes a step of the change of the mask key, if there is one.
func (ap *applier) rotate(ctx context.Context, step func(*reshape.Rotation, context.Context) error) error {
	if ap.rotation == nil {
		return nil
	}
	ctx, cancel := ap.bounded(ctx)
	defer cancel()
	return ap.stored.explain(step(ap.rotation, ctx))
}

// checkMaskKey refuses a command whose shell has another mask key than the pipeline.
// One that has none fails only if it comes to hash.
func (a *app) checkMaskKey(ctx context.Context, p *pipeline, db *source.Database) error {
	if !db.Shape().Hashes() {
		return nil
	}
	if _, keyless := db.Shape().Key(); keyless != nil {
		return nil
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	stored := p.survey.Pipeline
	err := reshape.CheckKey(ctx, p.store, stored, stored.Settings.Source, db.Shape())
	if refusal, refused := errors.AsType[reshape.KeyError](err); refused {
		return failf(exitBadInput, "%w", refusal)
	}
	return p.explain(err)
}
