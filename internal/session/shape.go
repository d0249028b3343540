package session

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/reshape"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// refusalInterval is how often a worker says again that it lacks a pipeline's
// mask key. Status forgets what a worker has not repeated.
const refusalInterval = 3 * time.Second

// ensureShape keeps a worker out of a pipeline that it would shape wrongly. It can
// take longer than an activity waits for a session, so it goes on without one.
func (p *Pool) ensureShape(store *metadata.Store, pipeline *metadata.Pipeline, db *source.Database) error {
	err := reshape.Ensure(p.ctx, store, pipeline, db)
	if _, refused := errors.AsType[reshape.KeyError](err); refused {
		p.opening.DoChan(fmt.Sprint(pipeline.Term), func() (any, error) {
			p.Logger.Warn("this worker cannot serve the pipeline", "pipeline", pipeline.Pipeline, "error", err)
			p.reportRefusal(store, pipeline)
			return nil, nil
		})
	}
	return err
}

// reportRefusal keeps status saying so until the worker has the key, or the term is over.
func (p *Pool) reportRefusal(store *metadata.Store, pipeline *metadata.Pipeline) {
	since := time.Now()
	for {
		ctx, cancel := context.WithTimeout(p.ctx, openTimeout)
		over := p.noteRefusal(ctx, store, pipeline, since)
		cancel()
		if over || wait.Sleep(p.ctx, refusalInterval) != nil {
			return
		}
	}
}

func (p *Pool) noteRefusal(ctx context.Context, store *metadata.Store, pipeline *metadata.Pipeline, since time.Time) (over bool) {
	now, err := store.Pipeline(ctx, pipeline.Pipeline)
	if err != nil {
		return errors.Is(err, metadata.ErrNotFound)
	} else if now.Term != pipeline.Term || now.State != metadata.Running {
		return true
	}
	settings := pipeline.Settings.Source
	anew := shape.New(settings, func() (string, error) { return sink.Secret(settings.MaskSecret) })
	refusal, refused := errors.AsType[reshape.KeyError](reshape.CheckKey(ctx, store, pipeline, settings, anew))
	// The entry under the worker's own name is its writer's.
	entry := p.Worker + " mask key"
	_ = store.UpdateNotes(ctx, pipeline.Term, func(n *metadata.Notes) { // the next turn tries again, or the entry grows old
		delete(n.Sinks, entry)
		if !refused {
			return
		}
		if n.Sinks == nil {
			n.Sinks = make(map[string]metadata.Trouble)
		}
		hint := fmt.Sprintf("worker %s delivers nothing: %s", p.Worker, refusal)
		n.Sinks[entry] = metadata.Trouble{Problem: metadata.Problem{Hint: hint}, Since: since, At: time.Now()}
	})
	return !refused
}
