package spanner

import (
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// Spanner's documented limits for a commit. Its emulator ignores them.
const (
	maxCommitCells = 80_000
	maxCommitBytes = 100 << 20
	// maxInterleaving is the deepest that tables can be nested.
	maxInterleaving = 7
)

var versionColumns = []string{"digest", "version", "deleted_at"}

// A batch is the mutations of one commit.
//
// Spanner checks foreign keys and unique indexes at the end of a commit, but
// interleaving at each mutation. So parents are written before their children,
// and deleted after them. All deletes come last, or one could cascade to a row
// that the same commit points at another parent.
type batch struct {
	tables map[string]*catalog.Table
	// depths counts each table's ancestors among the batch's tables.
	depths map[string]int
	// mayHaveChildren is true if a table can gain children at any moment.
	mayHaveChildren bool

	writes, deletes [maxInterleaving + 1][]*spanner.Mutation
	versions        []*spanner.Mutation
	cells, bytes    int
}

func newBatch(tables map[string]*catalog.Table, mayHaveChildren bool) *batch {
	b := &batch{tables: tables, depths: make(map[string]int, len(tables)), mayHaveChildren: mayHaveChildren}
	byStored := make(map[string]*catalog.Table, len(tables))
	for _, table := range tables {
		byStored[table.Stored] = table
	}
	for name, table := range tables {
		for parent := byStored[table.Parent]; parent != nil &&
			b.depths[name] < maxInterleaving; parent = byStored[parent.Parent] {
			b.depths[name]++
		}
	}
	return b
}

// add is told whether the row exists only for a write that [isUpdate].
func (b *batch) add(row *replica.Row, digest replica.Digest, write replica.Write, exists bool) error {
	table, depth := b.tables[row.Target], b.depths[row.Target]
	key, err := encodeKey(table, row.Key)
	switch {
	case write.Deletes() && sink.IsBadChange(err): // the target cannot have that key
		return nil
	case err != nil:
		return row.Blame(err)
	case write.Action == replica.Delete:
		b.deletes[depth] = append(b.deletes[depth], spanner.Delete(table.Stored, keyOf(key)))
		b.cells++
	case write.Action != replica.SoftDelete || exists:
		mutation, err := b.mutate(table, row, key, write)
		if err != nil {
			return err
		}
		b.writes[depth] = append(b.writes[depth], mutation)
	}
	version := []any{digest[:], write.Version.String(), spanner.NullTime{Time: time.Now(), Valid: write.Deletes()}}
	b.versions = append(b.versions, spanner.InsertOrUpdate(schema.VersionsTable, versionColumns, version))
	b.cells += len(versionColumns)
	return nil
}

func (b *batch) mutate(
	table *catalog.Table, row *replica.Row, key []*structpb.Value, write replica.Write,
) (*spanner.Mutation, error) {
	var names []string
	var values []any
	set := func(column *catalog.Column, value *structpb.Value) {
		// An update finds its row by the whole key, generated parts included.
		if !column.Generated || column.Key && isUpdate(write) {
			names = append(names, column.Name)
			values = append(values, spanner.GenericColumnValue{Value: value})
			b.cells++
		}
	}
	for i, name := range table.KeyOrder {
		set(table.Column(name), key[i])
	}
	for _, cell := range write.Cells {
		column, err := table.Place(cell.Column)
		if err != nil {
			return nil, row.BlameCell(cell, err)
		}
		value, size, err := encode(table, column, cell)
		if err != nil {
			return nil, row.BlameCell(cell, err)
		}
		b.bytes += size
		set(column, value)
	}
	if isUpdate(write) {
		return spanner.Update(table.Stored, names, values), nil
	}
	if write.Resets && len(table.Couplings) == 0 && !b.mayHaveChildren {
		return spanner.Replace(table.Stored, names, values), nil
	}
	// Replace would delete the row's children, and the values of the target's own columns.
	// No mutation sets a column to its default, but a new row takes that by itself.
	for i := range table.Columns {
		column := &table.Columns[i]
		empties := write.Resets && !column.Defaulted || table.Among(write.Clears, column)
		if empties && column.Nullable && !slices.Contains(names, column.Name) {
			set(column, structpb.NewNullValue())
		}
	}
	return spanner.InsertOrUpdate(table.Stored, names, values), nil
}

func (b *batch) buffer(tx *spanner.ReadWriteTransaction) error {
	if b.cells > maxCommitCells || b.bytes > maxCommitBytes {
		return errOverLimit
	}
	slices.Reverse(b.deletes[:])
	return tx.BufferWrite(slices.Concat(slices.Concat(b.writes[:]...), slices.Concat(b.deletes[:]...), b.versions))
}
