package bigtable

import (
	"context"
	"slices"

	"cloud.google.com/go/bigtable"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// Bigtable's documented limits. Its emulator ignores them.
const (
	maxKeyBytes       = 4 << 10
	maxQualifierBytes = 16 << 10
	maxCellBytes      = 100 << 20
	maxRowBytes       = 256 << 20
)

var (
	versions = bigtable.FamilyFilter(liveFamily + "|" + deletedFamily)
	// anyData passes one cell, without its value, if the row exists.
	anyData = bigtable.ChainFilters(bigtable.FamilyFilter(dataFamily), bigtable.CellsPerRowLimitFilter(1), bigtable.StripValueFilter())
)

func prefix(target string) string { return replica.Escape(target) + replica.Separator }

// Write implements [tideline.Sink].
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	return s.classify(replica.Apply(ctx, s.env.Source, s.rename, changes, s.attempt))
}

func (s *Sink) attempt(ctx context.Context, rows []*replica.Row) ([]*replica.Row, error) {
	keyOf := func(row *replica.Row) string { return prefix(row.Target) + row.Path }
	rows = slices.DeleteFunc(rows, func(row *replica.Row) bool { return row.EndsDeleted() && len(keyOf(row)) > maxKeyBytes })
	keys := make([]string, len(rows))
	for i, row := range rows {
		if keys[i] = keyOf(row); len(keys[i]) > maxKeyBytes {
			return nil, sink.BadChange(nil, "a key of table %q is over Bigtable's 4 KiB for a row key", row.Table)
		}
	}
	if err := s.prepare(ctx); err != nil {
		return nil, err
	}
	stored, err := s.read(ctx, keys, bigtable.InterleaveFilters(versions, anyData))
	if err != nil {
		return nil, err
	}
	done := make([]bool, len(rows))
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(maxCalls)
	for i, row := range rows {
		calls.Go(func() (err error) {
			done[i], err = s.writeRow(ctx, keys[i], row, stored[keys[i]])
			return err
		})
	}
	var left []*replica.Row
	err = calls.Wait()
	for i, row := range rows {
		if !done[i] {
			left = append(left, row)
		}
	}
	return left, err
}

// writeRow writes the row only if its version is still the one in stored.
func (s *Sink) writeRow(ctx context.Context, key string, row *replica.Row, stored bigtable.Row) (done bool, err error) {
	version, cell, err := versionIn(stored)
	if err != nil {
		return false, err
	}
	write := row.Fold(version)
	if row.Missing = write.Lacks(len(stored[dataFamily]) > 0); row.Missing || write.Action == replica.Skip {
		return !row.Missing, nil
	}
	mutation, err := mutate(row, write)
	if err != nil {
		return false, err
	}
	guarded := bigtable.NewCondMutation(versions, nil, mutation)
	if cell != nil {
		unchanged := bigtable.ChainFilters(versions, bigtable.ValueRangeFilter(cell, slices.Concat(cell, []byte{0})))
		guarded = bigtable.NewCondMutation(unchanged, mutation, nil)
	}
	select {
	case s.calls <- struct{}{}:
		defer func() { <-s.calls }()
	case <-ctx.Done():
		return false, ctx.Err()
	}
	var matched bool
	err = s.table.Apply(ctx, key, guarded, bigtable.GetCondMutationResult(&matched))
	return matched == (cell != nil), err
}

// mutate clears before it sets, so that nothing depends on cell timestamps.
func mutate(row *replica.Row, write replica.Write) (*bigtable.Mutation, error) {
	mutation := bigtable.NewMutation()
	mutation.DeleteCellsInColumn(liveFamily, versionColumn)
	mutation.DeleteCellsInColumn(deletedFamily, versionColumn)
	if write.Action != replica.Patch {
		mutation.DeleteCellsInFamily(dataFamily)
	}
	family, cells := liveFamily, write.Cells
	switch write.Action {
	case replica.Delete:
		family = deletedFamily
	case replica.Replace:
		// An empty qualifier keeps a row whose columns are all NULL in existence.
		mutation.Set(dataFamily, "", bigtable.ServerTime, nil)
		cells = slices.Concat(row.Key, cells)
	}
	mutation.Set(family, versionColumn, bigtable.ServerTime, []byte(write.Version.String()))
	total := 0
	for _, cell := range cells {
		value, err := encode(row.Table, cell)
		if err != nil {
			return nil, err
		}
		if total += len(value); total > maxRowBytes {
			return nil, sink.BadChange(nil, "a row of table %q is over Bigtable's 256 MiB", row.Table)
		}
		if write.Action == replica.Patch {
			mutation.DeleteCellsInColumn(dataFamily, cell.Name)
		}
		if !replica.IsNull(cell.Value) {
			mutation.Set(dataFamily, cell.Name, bigtable.ServerTime, value)
		}
	}
	return mutation, nil
}
