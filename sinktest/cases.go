package sinktest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/samples"
)

// A testCase writes, and its trial then requires all that was written.
type testCase struct {
	name  string
	write func(context.Context, *trial) error
}

var cases = []testCase{
	{"order", keepsOrder},
	{"repeats", takesRepeats},
	{"concurrent keys", takesConcurrentKeys},
	{"a cancelled write", heedsItsContext},
	{"every type", takesEveryType},
}

func (c testCase) try(ctx context.Context, target Target, patience time.Duration) error {
	if target.Sink == nil || target.Read == nil {
		return errors.New("a Target needs Sink and Read")
	}
	t := &trial{Target: target, patience: patience}
	if err := c.write(ctx, t); err != nil {
		return err
	}
	return t.requireAll(ctx)
}

type user struct {
	ID         int64 `spanner:"Id"`
	Name, City string
}

// life returns a row's changes: it is inserted, updated, deleted, inserted again and
// updated, as far as there are steps. No two have the same values.
func life(id int64, steps int) (changes []tideline.Change) {
	const deleteStep = 4
	row := func(step int) user { return user{id, "Ann", fmt.Sprint("city ", step)} }
	for step := range steps {
		switch step {
		case 0, deleteStep + 1:
			changes = append(changes, Insert("Users", row(step)))
		case deleteStep:
			changes = append(changes, Delete("Users", row(step-1)))
		default:
			changes = append(changes, Update("Users", row(step-1), row(step)))
		}
	}
	return changes
}

func keepsOrder(ctx context.Context, t *trial) error {
	const rows, longest, stepsAWrite = 6, 9, 3
	writes := make([][]tideline.Change, longest)
	for id := range rows {
		for step, change := range life(int64(id), longest-id) {
			writes[step] = append(writes[step], change)
		}
	}
	for steps := range slices.Chunk(writes, stepsAWrite) {
		if err := t.write(ctx, slices.Concat(steps...)); err != nil {
			return err
		}
	}
	return nil
}

func takesRepeats(ctx context.Context, t *trial) error {
	kept, deleted := life(1, 8), life(2, 5)
	for _, changes := range [][]tideline.Change{
		kept[:2], kept[:2], kept[1:6], slices.Concat(kept, deleted), deleted[2:],
	} {
		if err := t.write(ctx, changes); err != nil {
			return err
		}
	}
	return nil
}

func takesConcurrentKeys(ctx context.Context, t *trial) error {
	var rows errgroup.Group
	for id := range int64(16) {
		rows.Go(func() error {
			for changes := range slices.Chunk(life(id, 3), 2) {
				if err := t.write(ctx, changes); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return rows.Wait()
}

func heedsItsContext(ctx context.Context, t *trial) error {
	for id, after := range []time.Duration{0, time.Millisecond} {
		changes := life(int64(id), 3)
		ending, cancel := context.WithTimeout(ctx, after)
		returned := make(chan error, 1)
		go func() { returned <- t.Sink.Write(ending, slices.Clone(changes)) }()
		select {
		case err := <-returned:
			cancel()
			if err == nil { // it has promised them, and they are not sent again
				t.note(changes)
			} else if err := t.write(ctx, changes); err != nil {
				return fmt.Errorf("after a cancelled write: %w", err)
			}
		case <-time.After(t.patience):
			cancel()
			return fmt.Errorf("the write has not returned %s after its context ended", t.patience)
		}
	}
	return nil
}

func takesEveryType(ctx context.Context, t *trial) error {
	isRefused := func(of tideline.Type) bool { return t.Refuses != nil && t.Refuses(of) }
	columns := slices.DeleteFunc(samples.Columns(), func(c tideline.Column) bool {
		element, _ := c.Type.Element()
		return isRefused(c.Type) || element != "" && isRefused(element)
	})
	var changes []tideline.Change
	for row := range samples.Rows {
		change := Insert("Types", struct {
			ID int `spanner:"Id"`
		}{row})
		change.Columns = slices.Concat(change.Columns, columns)
		change.New = samples.Row(columns, row)
		changes = append(changes, change)
	}
	return t.write(ctx, changes)
}
