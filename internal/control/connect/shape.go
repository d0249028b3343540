package connect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/reshape"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is a worker's part in keeping to a pipeline's masks and filters.

// repeatInterval is how often a worker looks again at what it could not do. Status
// forgets what a worker has not repeated.
const repeatInterval = 3 * time.Second

// callTimeout ends what Spanner's client would retry for ever.
const callTimeout = 20 * time.Second

// ensureShape keeps a worker out of a pipeline that it would shape wrongly. It can
// take longer than an activity waits for a connection, so it goes on without one.
func (l *link) ensureShape() error {
	err := reshape.Ensure(l.Lifetime, l.Store, l.Pipeline, l.db)
	if _, refused := errors.AsType[reshape.KeyError](err); refused {
		l.reporting.DoChan(fmt.Sprint(l.Pipeline.Term), func() (any, error) {
			l.Logger.Warn("this worker cannot serve the pipeline", "pipeline", l.Pipeline.Pipeline, "error", err)
			l.reportRefusal()
			return nil, nil
		})
	}
	return err
}

// reportRefusal keeps status saying so until the worker has the key, or the term is over.
func (l *link) reportRefusal() {
	since := time.Now()
	for {
		ctx, cancel := context.WithTimeout(l.Lifetime, callTimeout)
		over := l.noteRefusal(ctx, since)
		cancel()
		if over || wait.Sleep(l.Lifetime, repeatInterval) != nil {
			return
		}
	}
}

func (l *link) noteRefusal(ctx context.Context, since time.Time) (over bool) {
	now, err := l.Store.Pipeline(ctx, l.Pipeline.Pipeline)
	if err != nil {
		return errors.Is(err, metadata.ErrNotFound)
	} else if now.Term != l.Pipeline.Term || now.State != metadata.Running {
		return true
	}
	settings := l.Pipeline.Settings.Source
	anew := shape.New(settings, func() (string, error) { return sink.Secret(settings.MaskSecret) })
	refusal, refused := errors.AsType[reshape.KeyError](reshape.CheckKey(ctx, l.Store, l.Pipeline, settings, anew))
	hint := ""
	if refused {
		hint = fmt.Sprintf("worker %s delivers nothing: %s", l.Worker, refusal)
	}
	l.say(ctx, "mask key", hint, since)
	return !refused
}

// decide is [engine.Connection.Decide].
func (l *link) decide(ctx context.Context, changes []tideline.Change) ([]tideline.Change, error) {
	decided, err := l.db.Decide(ctx, changes, l.keepsRows)
	if l.keepsRows || !l.db.Shape().HasMissed(decided) {
		return decided, err
	}
	l.tooLate.Do(func() {
		// The changes are marked whether or not this succeeds.
		_ = l.Store.UpdateNotes(ctx, l.Pipeline.Term, func(n *metadata.Notes) { n.TooLate = time.Now() })
	})
	return decided, err
}

// say has status show a hint for a while, or if that is empty, no longer.
func (l *link) say(ctx context.Context, subject, hint string, since time.Time) {
	entry := l.Worker + " " + subject // the one under the worker's name alone is its writer's
	// After a failure the caller's next turn says it again, or the entry grows old.
	_ = l.Store.UpdateNotes(ctx, l.Pipeline.Term, func(n *metadata.Notes) {
		n.SetTrouble(entry, metadata.Trouble{Problem: metadata.Problem{Hint: hint}, Since: since, At: time.Now()})
	})
}

// keepErasing rids a replica's marked rows of what the settings have come to keep back.
func (l *link) keepErasing(ctx context.Context) {
	if !l.isReplica || !l.Pipeline.Settings.Sink.SoftDelete {
		return
	}
	var failingSince time.Time
	erase := func(table string, columns []string) error {
		err := l.erase(ctx, table, columns)
		if err != nil && ctx.Err() == nil {
			failingSince = cmp.Or(failingSince, time.Now())
			hint := fmt.Sprintf("the deleted rows of table %s still hold values that are now masked or excluded: %s",
				table, sink.Classify(err).Hint)
			l.say(ctx, "erasing", hint, failingSince)
		}
		return err
	}
	for early := true; ; {
		done, err := reshape.EraseMarked(ctx, l.Store, l.Pipeline, early, erase)
		if done || wait.Sleep(ctx, repeatInterval) != nil {
			return
		}
		early = early && err != nil
	}
}

// erase opens a sink of its own, since it can take far longer than sink.timeout.
func (l *link) erase(ctx context.Context, name string, columns []string) error {
	tables, err := l.db.Tables(ctx)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(tables, func(t schema.Table) bool { return strings.EqualFold(t.Name, name) })
	if i < 0 {
		return nil
	}
	// The settings may spell a column in another letter case.
	columns = slices.DeleteFunc(tables[i].ColumnNames(), func(column string) bool {
		return !schema.Among(columns, column)
	})
	opened, err := l.openSink(ctx, sink.Hooks{})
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
	return replica.EraseDeleted(ctx, tables[i], columns)
}
