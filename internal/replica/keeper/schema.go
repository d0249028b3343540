package keeper

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file has the target follow the source's schema before any write needs that.

const (
	// schemaInterval is how often the target's schema is looked at while the source's stays as it is.
	schemaInterval = 5 * time.Minute
	// mostLeftovers keeps a status short.
	mostLeftovers = 10
)

// A form tells one schema of the source from the next.
type form struct {
	changed int64
	types   uint32
}

func formOf(b drift.Baseline) form { return form{b.Changed.UnixNano(), b.Types} }

type schemaWatch struct {
	// followed is the form that the target was brought to, at a time.
	followed form
	at       time.Time
	// isDue is true while the target is known to lack something.
	isDue bool
}

func (k *keeper) followSchema(ctx context.Context) error {
	w := &k.schema
	isNew := w.isDue || w.at.IsZero() || w.followed != formOf(k.baseline)
	if !isNew && time.Since(w.at) < schemaInterval {
		return nil
	}
	var misfit string
	if isNew {
		// Only a start has checked the target against the schema that it met.
		err := k.prepare(ctx, w.isDue || !w.at.IsZero())
		if err != nil && sink.Classify(err).Class == tideline.Transient {
			return err
		} else if err != nil {
			misfit = sink.Classify(err).Hint
		}
	}
	notices, err := k.describeLeftovers(ctx)
	if err != nil {
		return err
	}
	*w = schemaWatch{followed: formOf(k.baseline), at: time.Now(), isDue: misfit != ""}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.upkeep.Misfit, k.upkeep.Notices = misfit, notices
	return nil
}

// prepare makes what the target lacks. With check, it also says what an operator must do.
func (k *keeper) prepare(ctx context.Context, check bool) error {
	if preparer, ok := k.Target.(sink.Preparer); ok {
		if err := preparer.Prepare(ctx); err != nil {
			return err
		}
	}
	if checker, ok := k.Target.(sink.Checker); ok && check {
		return checker.Check(ctx)
	}
	return nil
}

// describeLeftovers lists what the pipeline once delivered, and the target still has.
func (k *keeper) describeLeftovers(ctx context.Context) (notices []string, err error) {
	var names []string
	for _, former := range k.baseline.Former() {
		has := true
		if k.tracker != nil {
			has, err = k.tracker.Has(ctx, former.Table, former.Column)
		}
		switch {
		case errors.Is(err, errors.ErrUnsupported), err == nil && has:
			names = append(names, former.String())
		case err != nil && sink.Classify(err).Class == tideline.Transient:
			return nil, err
		}
		if len(names) == mostLeftovers {
			break
		}
	}
	if len(names) == 0 {
		return nil, nil
	}
	return []string{fmt.Sprintf("the replica keeps what the stream no longer brings: %s; Tideline drops nothing",
		strings.Join(names, ", "))}, nil
}
