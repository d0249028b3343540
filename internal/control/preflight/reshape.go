package preflight

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/engine"
	"github.com/tideline-cdc/tideline/internal/engine/lane"
	"github.com/tideline-cdc/tideline/internal/replica/reshape"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file is the part of a start that makes new filters and masks apply to what is stored already.

// prepareShape comes before the new term. It returns how long the last term's
// workers may still deliver in another shape once that has begun.
func (in *Inspection) prepareShape(
	ctx context.Context, store *metadata.Store, name string,
) (overlap time.Duration, err error) {
	last, err := store.Pipeline(ctx, name)
	if errors.Is(err, metadata.ErrNotFound) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	// Another key is no fault of the file, and the worker that gets the next attempt may have the right one.
	if err := reshape.CheckKey(ctx, store, last, in.Settings.Source, in.Source.Shape()); err != nil {
		return 0, err
	}
	if err := in.checkHashedKeys(ctx, store, last); err != nil {
		return 0, err
	}
	differs, err := reshape.Prepare(ctx, store, last, in.Settings.Source)
	if differs && last.State == metadata.Running { // its detector was terminated, and waited for nobody
		overlap = engine.OrderDelay + lane.DrainTimeout
	}
	return overlap, err
}

// checkHashedKeys refuses new settings for stored changes whose key is hashed, or is to be. A queue
// goes by its key, so the row's later changes would pass it, and nothing could read the row again.
func (in *Inspection) checkHashedKeys(ctx context.Context, store *metadata.Store, last *metadata.Pipeline) error {
	was, now := last.Settings.Source, in.Settings.Source
	earlier := shape.New(was, nil)
	var changed []string
	for name, table := range in.Baseline.Tables {
		isHashed := earlier.HashesKey(name, table.Key) || in.Source.Shape().HashesKey(name, table.Key)
		if isHashed && (reshape.Differs(name, was, now) || was.MaskSecret != now.MaskSecret) {
			changed = append(changed, name)
		}
	}
	if changed == nil {
		return nil
	}
	keys, keysErr := store.Keys(ctx, last.Pipeline)
	letters, lettersErr := store.DeadLetters(ctx, last.Pipeline)
	for _, table := range changed {
		if slices.ContainsFunc(keys, func(key metadata.Key) bool { return key.Table == table }) ||
			slices.ContainsFunc(letters, func(letter metadata.DeadLetter) bool { return letter.Table == table }) {
			return invalid("source.mask.%s: a key column is hashed, so the table's masks and filters can change only "+
				"while none of its changes is queued or a dead letter; deliver or remove those under the old settings",
				table)
		}
	}
	return errors.Join(keysErr, lettersErr)
}

// applyShape returns once nothing that the settings keep back is in the metadata
// database or on its way to the sink, and a replica is being rid of it.
func (in *Inspection) applyShape(
	ctx context.Context, store *metadata.Store, p *metadata.Pipeline, overlap time.Duration,
) error {
	if err := wait.Sleep(ctx, overlap); err != nil {
		return err
	}
	if err := reshape.Ensure(ctx, store, p, in.Source); err != nil {
		return err
	}
	return reshape.Refill(ctx, store, p, func(tables []string) (time.Time, error) {
		now, err := in.Source.Now(ctx)
		if err != nil {
			return now, err
		}
		return now, in.backfill(ctx, store, p, tables, now)
	})
}

func (in *Inspection) backfill(
	ctx context.Context, store *metadata.Store, p *metadata.Pipeline, names []string, now time.Time,
) error {
	tables, err := in.Source.TablesAt(ctx, now, "")
	if err != nil {
		return err
	}
	tables = slices.DeleteFunc(tables, func(t schema.Table) bool { return !schema.Among(names, t.Name) })
	return snapshot.OrderBackfill(ctx, store, p, tables, now)
}
