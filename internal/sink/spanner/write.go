package spanner

import (
	"context"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// Spanner allows 80,000 cells and 100 MiB in a commit, and counts index
// entries against both. These leave room for indexes.
const (
	maxCommitCells = 20_000
	maxCommitBytes = 16 << 20
)

var versionColumns = []string{"digest", "version", "deleted_at"}

// Write implements [tideline.Sink].
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	return replica.Apply(ctx, s.env.Source, s.rename, changes, func(ctx context.Context, rows []*replica.Row) ([]*replica.Row, error) {
		err := s.writeRows(ctx, rows)
		if status.Code(err) == codes.NotFound { // perhaps a table or column was dropped
			s.catalog.Forget()
			err = s.writeRows(ctx, rows)
		}
		return slices.DeleteFunc(rows, func(row *replica.Row) bool { return !row.Missing }), s.database.classifyCommit(err)
	})
}

func (s *Sink) writeRows(ctx context.Context, rows []*replica.Row) error {
	tables, err := s.catalog.Ready(ctx, rows)
	if err != nil {
		return err
	}
	c, err := s.database.connect(ctx)
	if err != nil {
		return err
	}
	cells := func(row *replica.Row) int { return len(tables[row.Target].Columns) + len(versionColumns) }
	for _, bySize := range replica.Split(rows, maxCommitBytes, (*replica.Row).Size) {
		for _, run := range replica.Split(bySize, maxCommitCells, cells) {
			err := c.Transact(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
				return s.buffer(ctx, tx, tables, run)
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// buffer adds the rows' mutations to tx, but for those that it marks as missing.
func (s *Sink) buffer(ctx context.Context, tx *spanner.ReadWriteTransaction, tables map[string]*catalog.Table, rows []*replica.Row) error {
	digests := make([]replica.Digest, len(rows))
	for i, row := range rows {
		digests[i] = replica.DigestOf(s.env.Pipeline, row.Target, row.Path)
	}
	stored, err := readVersions(ctx, tx, digests)
	if err != nil {
		return err
	}
	writes := make([]replica.Write, len(rows))
	patched := make(map[string][]tideline.Key)
	for i, row := range rows {
		if writes[i] = row.Fold(stored[digests[i]]); writes[i].Action == replica.Patch {
			patched[row.Target] = append(patched[row.Target], row.Key)
		}
	}
	present := make(map[string]map[string]*spanner.Row)
	for name, keys := range patched {
		if present[name], err = readRows(ctx, tx, tables[name], keys, nil); err != nil {
			return err
		}
	}
	var mutations []*spanner.Mutation
	for i, row := range rows {
		write := writes[i]
		if row.Missing = write.Lacks(present[row.Target][row.Path] != nil); row.Missing || write.Action == replica.Skip {
			continue
		}
		mutation, err := mutate(tables[row.Target], row.Key, write)
		if write.Action == replica.Delete && sink.IsBadChange(err) { // the target cannot have that key
			continue
		} else if err != nil {
			return err
		}
		deletedAt := spanner.NullTime{Time: time.Now(), Valid: write.Action == replica.Delete}
		version := []any{digests[i][:], write.Version.String(), deletedAt}
		mutations = append(mutations, mutation, spanner.InsertOrUpdate(schema.VersionsTable, versionColumns, version))
	}
	return tx.BufferWrite(mutations)
}

func mutate(table *catalog.Table, key tideline.Key, write replica.Write) (*spanner.Mutation, error) {
	keyValues, err := encodeKey(table, key)
	if err != nil {
		return nil, err
	}
	if write.Action == replica.Delete {
		return spanner.Delete(table.Stored, keyOf(keyValues)), nil
	}
	var names []string
	var values []any
	set := func(column *catalog.Column, value *structpb.Value) {
		// An update finds its row by the whole key, generated parts included.
		if !column.Generated || column.Key && write.Action == replica.Patch {
			names, values = append(names, column.Name), append(values, spanner.GenericColumnValue{Value: value})
		}
	}
	for i, name := range table.KeyOrder {
		set(table.Column(name), keyValues[i])
	}
	for _, cell := range write.Cells {
		column, err := table.Place(cell.Column)
		if err != nil {
			return nil, err
		}
		value, _, err := encode(table, column, cell)
		if err != nil {
			return nil, err
		}
		set(column, value)
	}
	if write.Action == replica.Patch {
		return spanner.Update(table.Stored, names, values), nil
	}
	if len(table.Couplings) == 0 {
		return spanner.Replace(table.Stored, names, values), nil
	}
	// Replace would delete the row's interleaved children.
	for i, column := range table.Columns {
		if column.Nullable && !slices.Contains(names, column.Name) {
			set(&table.Columns[i], structpb.NewNullValue())
		}
	}
	return spanner.InsertOrUpdate(table.Stored, names, values), nil
}
