package bigtable

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"cloud.google.com/go/bigtable"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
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
	anyData = bigtable.ChainFilters(bigtable.FamilyFilter(dataFamily),
		bigtable.CellsPerRowLimitFilter(1), bigtable.StripValueFilter())
	// deletedMark passes the cell that marks the row as deleted, if it has one.
	deletedMark = bigtable.ChainFilters(bigtable.FamilyFilter(dataFamily),
		bigtable.ColumnFilter(replica.DeletedAt.Name), bigtable.StripValueFilter())
	presence = bigtable.InterleaveFilters(anyData, deletedMark)
)

// exists reports whether a row has data, and is not marked as deleted.
func (s *Sink) exists(row bigtable.Row) bool {
	isMark := func(cell bigtable.ReadItem) bool { return cell.Column == dataFamily+":"+replica.DeletedAt.Name }
	return len(row[dataFamily]) > 0 && (!s.softDelete || !slices.ContainsFunc(row[dataFamily], isMark))
}

func prefix(target string) string { return replica.Escape(target) + replica.Separator }

// Write implements [tideline.Sink].
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	return s.classify(cloud.UntilExhausted(ctx, func(ctx context.Context) error {
		return s.rules.Apply(ctx, changes, s.attempt)
	}))
}

func (s *Sink) attempt(ctx context.Context, rows []*replica.Row) ([]*replica.Row, error) {
	keyOf := func(row *replica.Row) string { return prefix(row.Target) + row.Path }
	rows = slices.DeleteFunc(rows, func(row *replica.Row) bool {
		return row.EndsDeleted() && len(keyOf(row)) > maxKeyBytes
	})
	keys := make([]string, len(rows))
	var refused sink.Refusals
	for i, row := range rows {
		keys[i] = keyOf(row)
		if len(keys[i]) > maxKeyBytes {
			refused.Keep(
				row.Blame(sink.BadChange(nil, "a key of table %q is over Bigtable's 4 KiB for a row key", row.Table)))
		}
	}
	if err := cmp.Or(refused.Err(), s.prepare(ctx)); err != nil {
		return nil, err
	}
	stored, err := s.read(ctx, keys, bigtable.InterleaveFilters(versions, presence))
	if err != nil {
		return nil, s.resource.ClassifyCheck(s.classify(err))
	}
	done, errs := make([]bool, len(rows)), make([]error, len(rows))
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(maxCalls)
	for i, row := range rows {
		calls.Go(func() error {
			done[i], errs[i] = s.writeRow(ctx, keys[i], row, stored[keys[i]])
			if sink.IsBadChange(errs[i]) {
				return nil
			}
			return errs[i]
		})
	}
	if err := calls.Wait(); err != nil {
		return nil, err
	}
	var left []*replica.Row
	for i, row := range rows {
		if !done[i] {
			left = append(left, row)
		}
	}
	return left, errors.Join(errs...)
}

// writeRow writes the row only if its version is still the one in stored.
func (s *Sink) writeRow(ctx context.Context, key string, row *replica.Row, stored bigtable.Row) (done bool, err error) {
	version, cell, err := versionIn(stored)
	if err != nil {
		return false, row.Blame(err)
	}
	write := row.Fold(version)
	row.Missing = write.Lacks(s.exists(stored))
	if row.Missing || write.Action == replica.Skip {
		return !row.Missing, nil
	}
	if write.Action == replica.SoftDelete && !s.exists(stored) {
		write.Cells = nil
	}
	if write.Action == replica.Replace && len(stored[dataFamily]) == 0 {
		write.Resets = true // there is nothing to keep, and this takes half the mutations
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
	return matched == (cell != nil), row.Blame(s.classify(err))
}

// mutate clears before it sets, so that nothing depends on cell timestamps.
func mutate(row *replica.Row, write replica.Write) (*bigtable.Mutation, error) {
	mutation := bigtable.NewMutation()
	mutation.DeleteCellsInColumn(liveFamily, versionColumn)
	mutation.DeleteCellsInColumn(deletedFamily, versionColumn)
	whole := write.Resets || write.Action == replica.Delete
	if whole {
		mutation.DeleteCellsInFamily(dataFamily)
	}
	for _, name := range write.Clears {
		mutation.DeleteCellsInColumn(dataFamily, name)
	}
	family, cells := liveFamily, write.Cells
	switch write.Action {
	case replica.Delete, replica.SoftDelete:
		family = deletedFamily
	case replica.Replace:
		// An empty qualifier keeps a row whose columns are all NULL in existence.
		if !whole {
			mutation.DeleteCellsInColumn(dataFamily, "")
		}
		mutation.Set(dataFamily, "", bigtable.ServerTime, nil)
		cells = slices.Concat(row.Key, cells)
	}
	mutation.Set(family, versionColumn, bigtable.ServerTime, []byte(write.Version.String()))
	total := 0
	for _, cell := range cells {
		value, err := encode(row.Table, cell)
		if err != nil {
			return nil, row.BlameCell(cell, err)
		}
		total += len(value)
		if total > maxRowBytes {
			return nil, row.Blame(sink.BadChange(nil, "a row of table %q is over Bigtable's 256 MiB", row.Table))
		}
		if !whole {
			mutation.DeleteCellsInColumn(dataFamily, cell.Name)
		}
		if !replica.IsNull(cell.Value) {
			mutation.Set(dataFamily, cell.Name, bigtable.ServerTime, value)
		}
	}
	return mutation, nil
}
