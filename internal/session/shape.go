package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/reshape"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is a worker's part in keeping to a pipeline's masks and filters.

// repeatInterval is how often a worker looks again at what it could not do. Status
// forgets what a worker has not repeated.
const repeatInterval = 3 * time.Second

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
		if over || wait.Sleep(p.ctx, repeatInterval) != nil {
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
	hint := ""
	if refused {
		hint = fmt.Sprintf("worker %s delivers nothing: %s", p.Worker, refusal)
	}
	p.say(ctx, store, pipeline.Term, "mask key", hint, since)
	return !refused
}

// say has status show a hint for a while, or if that is empty, no longer.
func (p *Pool) say(ctx context.Context, store *metadata.Store, term metadata.Term, subject, hint string, since time.Time) {
	entry := p.Worker + " " + subject // the one under the worker's name alone is its writer's
	// After a failure the caller's next turn says it again, or the entry grows old.
	_ = store.UpdateNotes(ctx, term, func(n *metadata.Notes) {
		delete(n.Sinks, entry)
		if hint == "" {
			return
		}
		if n.Sinks == nil {
			n.Sinks = make(map[string]metadata.Trouble)
		}
		n.Sinks[entry] = metadata.Trouble{Problem: metadata.Problem{Hint: hint}, Since: since, At: time.Now()}
	})
}

// keepErasing rids a replica's marked rows of what the settings have come to keep back.
func (p *Pool) keepErasing(s *Session) {
	if !s.IsReplica || !s.Pipeline.Settings.Sink.SoftDelete {
		return
	}
	var failingSince time.Time
	erase := func(table string, columns []string) error {
		err := p.erase(s, table, columns)
		if err != nil && s.ctx.Err() == nil {
			failingSince = cmp.Or(failingSince, time.Now())
			hint := fmt.Sprintf("the deleted rows of table %s still hold values that are now masked or excluded: %s", table, sink.Classify(err).Hint)
			p.say(s.ctx, s.Store, s.Pipeline.Term, "erasing", hint, failingSince)
		}
		return err
	}
	for early := true; ; {
		done, err := reshape.EraseMarked(s.ctx, s.Store, s.Pipeline, early, erase)
		if done || wait.Sleep(s.ctx, repeatInterval) != nil {
			return
		}
		early = early && err != nil
	}
}

// erase opens a sink of its own, since it can take far longer than sink.timeout.
func (p *Pool) erase(s *Session, name string, columns []string) error {
	tables, err := s.Source.Tables(s.ctx)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(tables, func(t schema.Table) bool { return strings.EqualFold(t.Name, name) })
	if i < 0 {
		return nil
	}
	// The settings may spell a column in another letter case.
	columns = slices.DeleteFunc(tables[i].ColumnNames(), func(column string) bool { return !schema.Among(columns, column) })
	opened, err := p.OpenSink(s.ctx, s, sink.Hooks{})
	if err != nil {
		return err
	}
	if closer, ok := opened.(io.Closer); ok {
		defer closer.Close()
	}
	replica, ok := opened.(sink.Replica)
	if !ok { // a user's own sink, under a replica's name
		return nil
	}
	return replica.EraseDeleted(s.ctx, tables[i], columns)
}
