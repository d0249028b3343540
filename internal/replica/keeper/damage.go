package keeper

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// This file notices a table that was emptied, dropped or replaced behind the pipeline's back.

const (
	// tablesALook bounds a look's reads. More tables take turns.
	tablesALook = 50
	// witnessesATable are enough that some are seldom written between two looks.
	witnessesATable = 8
)

const (
	emptied  = "it was emptied, dropped or restored in the replica"
	replaced = "it was replaced or rewritten in the replica"
)

// A witness is a row that the target had, with its version. The pipeline removes a row
// only with a later version, and never moves a version back.
type witness struct {
	Key     tideline.Key `json:"key"`
	Version time.Time    `json:"version"`
}

func (k *keeper) findDamage(ctx context.Context) error {
	var failures []error
	for range min(len(k.tables), tablesALook) {
		k.turn = (k.turn + 1) % len(k.tables)
		err := k.examine(ctx, k.tables[k.turn])
		if ctx.Err() != nil {
			return err
		}
		// What needs an operator also holds the table, which shows.
		if err != nil && sink.Classify(err).Class == tideline.Transient {
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}

func (k *keeper) examine(ctx context.Context, source schema.Table) error {
	form := k.baseline.Tables[source.Name].Form
	place := fmt.Sprint(form.Rename, "/", form.Naming, "/", source.KeyColumns())
	k.mu.Lock()
	t := k.state.Tables[source.Name]
	if t.Place != place {
		t.Place = place
		t.Storage = ""
		t.Witnesses = nil
	}
	lastStorage, witnesses := t.Storage, t.Witnesses
	k.mu.Unlock()

	storage, err := k.storageOf(ctx, source.Name)
	if err != nil {
		return err
	}
	source.Columns = source.KeyColumns()
	witnesses, allLost, err := k.callWitnesses(ctx, source, witnesses)
	if err != nil {
		return err
	}
	switch {
	case allLost:
		k.Logger.Warn("a table of the replica has lost its rows, and is copied again", "table", source.Name)
		err = k.owe(ctx, func(b *drift.Baseline, now time.Time) { b.OweCopy(source.Name, emptied, now) })
	case lastStorage != "" && storage != lastStorage:
		k.Logger.Info("a table of the replica was replaced or rewritten, and is compared", "table", source.Name)
		err = k.owe(ctx, func(b *drift.Baseline, now time.Time) { b.OweComparison(source.Name, replaced, now) })
	}
	if err != nil {
		return err
	}
	k.schema.isDue = k.schema.isDue || lastStorage != "" && storage == ""
	if len(witnesses) < witnessesATable {
		witnesses, err = k.findWitnesses(ctx, source, witnesses)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	t.Storage, t.Witnesses = storage, witnesses
	return err
}

func (k *keeper) storageOf(ctx context.Context, table string) (string, error) {
	if k.tracker == nil {
		return "", nil
	}
	storage, err := k.tracker.Storage(ctx, table)
	if errors.Is(err, errors.ErrUnsupported) {
		return "", nil
	}
	return storage, err
}

// callWitnesses returns those that the target still has. allLost is true if it has lost
// every one that the pipeline has not written since. The loss of a few is the audit's to find.
func (k *keeper) callWitnesses(
	ctx context.Context, table schema.Table, witnesses []witness,
) (present []witness, allLost bool, err error) {
	if len(witnesses) == 0 {
		return nil, false, nil
	}
	keys := make([]tideline.Key, len(witnesses))
	for i, w := range witnesses {
		keys[i] = w.Key
	}
	rows, err := k.Target.Lookup(ctx, table, keys)
	if err != nil {
		return nil, false, err
	}
	var intact, lost int
	for i, row := range rows {
		switch order := row.Version.Compare(witnesses[i].Version); {
		case order < 0, order == 0 && !row.Found:
			lost++
			continue
		case order == 0:
			intact++
		}
		if row.Found {
			present = append(present, witness{keys[i], row.Version})
		}
	}
	return present, lost > 0 && intact == 0, nil
}

// findWitnesses adds to the present ones from the table's first rows.
func (k *keeper) findWitnesses(ctx context.Context, table schema.Table, present []witness) ([]witness, error) {
	var keys []tideline.Key
	for key, err := range k.Target.Keys(ctx, table) {
		if _, isStray := errors.AsType[*sink.StrayRow](err); isStray {
			continue
		} else if err != nil {
			return present, err
		}
		if !slices.ContainsFunc(present, func(w witness) bool { return w.Key.String() == key.String() }) {
			keys = append(keys, key)
		}
		if len(present)+len(keys) == witnessesATable {
			break
		}
	}
	if len(keys) == 0 {
		return present, nil
	}
	rows, err := k.Target.Lookup(ctx, table, keys)
	if err != nil {
		return present, err
	}
	for i, row := range rows {
		if row.Found && !row.Version.IsZero() {
			present = append(present, witness{keys[i], row.Version})
		}
	}
	return present, nil
}
