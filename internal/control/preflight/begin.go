// Package preflight checks a pipeline's settings against its source and its sink,
// before it starts. The detector and `tideline check` share it.
package preflight

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/control/launcher"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// Google's clients retry an unreachable server until their deadline.
const (
	inspectTimeout   = 20 * time.Second
	sinkCheckTimeout = 10 * time.Second
)

// An OpenStore returns the client of a metadata database, creating the database
// if it is missing.
type OpenStore func(ctx context.Context, database string) (*metadata.Store, error)

// Began is a pipeline in its new epoch, with the [Inspection]'s warnings.
type Began struct {
	*metadata.Pipeline
	Warnings []string
}

// Begin checks a pipeline file and takes the pipeline's next epoch. A fault of
// the pipeline is an [InvalidError].
func Begin(
	ctx context.Context, w launcher.Temporal, input protocol.BeginInput, sinks Sinks, openStore OpenStore,
) (*Began, error) {
	if err := pipelinefile.ValidateName(input.Pipeline); err != nil {
		return nil, invalid("the workflow ID is the pipeline's name: %v", err)
	}
	settings, err := pipelinefile.Parse(input.File)
	if err != nil {
		return nil, invalid("%v", err)
	}
	in, err := within(ctx, func(ctx context.Context) (*Inspection, error) { return Inspect(ctx, settings) })
	if err != nil {
		return nil, err
	}
	defer in.Source.Close()
	if err := in.CheckMaskKey(); err != nil {
		return nil, err
	}
	store, err := openStore(ctx, settings.Metadata.Database)
	if err != nil {
		return nil, Explain("metadata.database", settings.Metadata.Database, err)
	}
	origin, err := within(ctx, func(ctx context.Context) (metadata.Origin, error) {
		return in.Plan(ctx, store, input.Pipeline)
	})
	if err != nil {
		return nil, err
	}
	// Only now is it known which new columns are withheld, and so need no place in the sink.
	if err := checkSink(ctx, input.Pipeline, in, sinks); err != nil {
		return nil, err
	}
	in.oweLeftovers(ctx, input.Pipeline, sinks)
	var overlap time.Duration
	began, err := within(ctx, func(ctx context.Context) (_ *Began, err error) {
		overlap, err = in.prepareShape(ctx, store, input.Pipeline)
		if err != nil {
			return nil, err
		}
		// The checks take time. An execution that was ended meanwhile must not
		// take the epoch from the one that replaced it.
		if live, err := w.Owns(ctx, metadata.Term{Pipeline: input.Pipeline, Owner: input.Owner}); err != nil || !live {
			return nil, cmp.Or(err, metadata.ErrSuperseded)
		}
		p, err := store.Begin(ctx, input.Pipeline, input.Owner, in.Definition, origin)
		if errors.Is(err, metadata.ErrNameTaken) {
			return nil, invalid("%v", err)
		}
		if err == nil {
			err = in.Earlier.Replace(ctx, store, p.Term, in.Baseline, func(n *metadata.Notes) { n.Sinks = nil })
		}
		return &Began{p, in.Warnings}, Explain("metadata.database", settings.Metadata.Database, err)
	})
	if err != nil {
		return nil, err
	}
	return began, in.applyShape(ctx, store, began.Pipeline, overlap)
}

func within[T any](ctx context.Context, fn func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	return fn(ctx)
}

// Plan checks that the named pipeline can resume, or if it is new, says where it begins.
func (in *Inspection) Plan(ctx context.Context, store *metadata.Store, name string) (metadata.Origin, error) {
	stored, err := store.Survey(ctx, name)
	switch {
	case errors.Is(err, metadata.ErrNotFound):
		return in.Origin(ctx)
	case err != nil:
		return metadata.Origin{}, Explain("metadata.database", in.Settings.Metadata.Database, err)
	default:
		if err := in.Recall(ctx, store, name); err != nil {
			return metadata.Origin{}, err
		}
		// The origin is used only if the pipeline is deleted this very moment.
		return metadata.Origin{Start: in.Now}, in.Resume(ctx, stored)
	}
}

// checkSink lets a pipeline start during an outage of its sink, as it would go
// on running through one.
func checkSink(ctx context.Context, name string, in *Inspection, sinks Sinks) error {
	ctx, cancel := context.WithTimeout(ctx, sinkCheckTimeout)
	defer cancel()
	err := sinks.Check(ctx, name, in.Settings, in.Source)
	if err == nil {
		return nil
	}
	if classed := sink.Classify(err); classed.Class != tideline.Transient {
		return invalid("sink: %s", classed.Hint)
	}
	return nil
}
