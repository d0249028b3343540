// Package keeper keeps a replica right with no operator. It is the activity of a
// pipeline's AuditReplica workflow, so a pipeline has one keeper at a time.
//
// What the replica is owed is listed in the [drift.Baseline]: a copy of a table, a
// comparison, or both. The keeper adds the damage that it finds in the target, orders the
// copies and makes the comparisons. Only finished work removes an entry.
//
// It does only what the stream would have done, and drops nothing. All that it stores is
// a hint or a result, so two keepers that overlap only repeat work.
package keeper

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/replica/verify"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// lookInterval is how often the keeper looks at the target's tables, and at what is owed.
	lookInterval = 10 * time.Second
	// callTimeout ends what a client would retry for ever. The look after a long one is
	// still in time for [metadata.Upkeep.IsAlive].
	callTimeout = 20 * time.Second
	// partingTimeout bounds the last beat and the last save.
	partingTimeout = 3 * time.Second
)

// Config is what a keeper works with, for one term.
type Config struct {
	Pipeline *metadata.Pipeline
	Store    *metadata.Store
	// Source reads at low priority, and shapes rows as the pipeline does.
	Source       verify.Source
	Target       sink.Replica
	WakeDetector func()
	Logger       *slog.Logger
}

type keeper struct {
	Config
	name string
	// tracker is nil if the target keeps no mark.
	tracker sink.Tracker
	// schema and turn are the looks' own. turn is where the next one begins among the tables.
	schema schemaWatch
	turn   int
	// beating is held during a beat, and guards the next two. isRestored is true from the
	// sign of a restore until that is stored. refusedAt is when the target last refused a beat.
	beating    *semaphore.Weighted
	isRestored bool
	refusedAt  time.Time
	// looked has a value after each look.
	looked chan struct{}

	mu     sync.Mutex
	state  state
	saved  string
	upkeep metadata.Upkeep
	// unmarked says why the target's mark cannot be kept, and unaudited why the last comparison failed.
	unmarked, unaudited string
	// tables and baseline are as of the last look.
	tables   []schema.Table
	baseline drift.Baseline
}

// Run keeps the replica until ctx ends.
func Run(ctx context.Context, config Config) error {
	k := &keeper{
		Config: config, name: config.Pipeline.Pipeline,
		beating: semaphore.NewWeighted(1), looked: make(chan struct{}, 1),
	}
	k.tracker, _ = config.Target.(sink.Tracker)
	if err := k.load(ctx); err != nil {
		return err
	}
	var helpers sync.WaitGroup
	helpers.Go(func() { k.keepAuditing(ctx) })
	k.look(ctx)
	helpers.Go(func() { k.keepBeating(ctx) })
	for wait.Sleep(ctx, lookInterval) == nil {
		k.look(ctx)
	}
	helpers.Wait()

	parting, cancel := context.WithTimeout(context.WithoutCancel(ctx), partingTimeout)
	defer cancel()
	// The last mark is what shows a restore while the pipeline is stopped.
	k.logFailure("store the replica's last mark", errors.Join(k.beat(parting), k.save(parting)))
	return ctx.Err()
}

// logFailure leaves out a sink's own words, which may quote rows.
func (k *keeper) logFailure(what string, err error) {
	if _, ofSink := errors.AsType[*tideline.SinkError](err); ofSink {
		k.Logger.Debug("cannot "+what, "cause", sink.Classify(err).Hint)
	} else if err != nil {
		k.Logger.Debug("cannot "+what, "error", err)
	}
}

// look goes on after a failure, which shows as a look that is overdue.
func (k *keeper) look(ctx context.Context) {
	looking, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	began := time.Now()
	err := k.refresh(looking)
	if err == nil {
		err = errors.Join(k.followSchema(looking), k.beat(looking), k.findDamage(looking), k.orderCopies(looking))
	}
	k.logFailure("look after the replica", err)
	k.mu.Lock()
	k.upkeep.Trouble = ""
	if err == nil {
		k.upkeep.LookedAt = began
	} else {
		k.upkeep.Trouble = sink.Classify(err).Hint
	}
	k.mu.Unlock()

	saving, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	k.logFailure("store what is known of the replica", k.save(saving))
	wait.Nudge(k.looked)
}

// refresh reads the baseline, and the source's tables if those have changed.
func (k *keeper) refresh(ctx context.Context) error {
	stored, err := drift.Load(ctx, k.Store, k.name)
	if err != nil {
		return err
	}
	tables := k.tables
	if tables == nil || formOf(stored.Baseline) != formOf(k.baseline) {
		tables, err = k.Source.TablesAt(ctx, time.Time{}, "")
		if err != nil {
			return sink.Transient(err, "cannot read the source's schema")
		}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.tables = tables
	k.baseline = stored.Baseline
	k.state.keepOnly(tables)
	return nil
}

// orderCopies begins a backfill of each table that is owed one, and has none under way.
func (k *keeper) orderCopies(ctx context.Context) error {
	if k.Pipeline.Settings.Backfills == tideline.BackfillsManual {
		return nil
	}
	// In this order, or a backfill that ends between the two reads would be made again.
	_, notes, err := k.Store.PipelineWithNotes(ctx, k.name)
	if err != nil || notes.Source.OwedTables == 0 {
		return err
	}
	stored, err := drift.Load(ctx, k.Store, k.name)
	if err != nil {
		return err
	}
	due := slices.DeleteFunc(slices.Clone(k.tables), func(t schema.Table) bool {
		return !stored.Tables[t.Name].Need.Exists() || !notes.Backfills[t.Name].IsZero() ||
			schema.Among(notes.Source.Refused, t.Name)
	})
	if len(due) == 0 {
		return nil
	}
	now, err := k.Source.Now(ctx)
	if err != nil {
		return err
	}
	if err := snapshot.OrderBackfill(ctx, k.Store, k.Pipeline, due, now); err != nil {
		return err
	}
	k.Logger.Info("a backfill has begun", "tables", len(due), "first", due[0].Name)
	k.WakeDetector()
	return nil
}
