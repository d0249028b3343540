package spanner

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// An erasure empties columns in the marked rows of one table. Partitioned DML
// would do as much, but the emulator refuses its quoted names in the PostgreSQL dialect.
type erasure struct {
	*connection
	table   *catalog.Table
	mark    *catalog.Column
	columns []*catalog.Column
}

// EraseDeleted implements [sink.Replica].
func (s *Sink) EraseDeleted(ctx context.Context, table schema.Table, columns []string) error {
	leftOut, err := s.rules.LeftOut(ctx, table)
	if err != nil {
		return err
	}
	var e erasure
	e.table, err = s.catalog.Describe(ctx, s.rename.Target(table.Name))
	if e.table == nil {
		return err
	}
	e.mark, e.columns = e.table.Erasable(slices.Concat(columns, leftOut))
	if len(e.columns) == 0 {
		return nil
	}
	e.connection, err = s.database.connect(ctx)
	if err == nil {
		err = e.run(ctx)
	}
	return s.database.classifyCommit(err)
}

func (e erasure) run(ctx context.Context) error {
	var selected, unerased []string
	for _, name := range append(slices.Clone(e.table.KeyOrder), e.mark.Name) {
		selected = append(selected, e.quote(name))
	}
	for _, column := range e.columns {
		unerased = append(unerased, e.quote(column.Name)+" IS NOT NULL")
	}
	query := fmt.Sprintf("SELECT %s FROM %s WHERE %s IS NOT NULL AND (%s)",
		strings.Join(selected, ", "), e.quote(e.table.Stored), e.quote(e.mark.Name), strings.Join(unerased, " OR "))
	perCommit := min(splitCells/(len(selected)+len(e.columns)), splitBytes/maxKeyBytes)
	var keys []spanner.Key
	err := e.Single().Query(ctx, spanner.NewStatement(query)).Do(func(row *spanner.Row) error {
		key := make([]*structpb.Value, len(e.table.KeyOrder))
		for i := range key {
			key[i] = row.ColumnValue(i)
		}
		keys = append(keys, keyOf(key))
		if len(keys) < perCommit {
			return nil
		}
		err := e.commit(ctx, keys)
		keys = nil
		return err
	})
	if err != nil || len(keys) == 0 {
		return err
	}
	return e.commit(ctx, keys)
}

// commit reads the marks again, since a row may have been inserted anew.
func (e erasure) commit(ctx context.Context, keys []spanner.Key) error {
	read := append(slices.Clone(e.table.KeyOrder), e.mark.Name)
	written := slices.Clone(e.table.KeyOrder)
	for _, column := range e.columns {
		written = append(written, column.Name)
	}
	return e.Transact(ctx, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return tx.Read(ctx, e.table.Stored, spanner.KeySetFromKeys(keys...), read).Do(func(row *spanner.Row) error {
			if row.ColumnValue(len(read)-1).GetStringValue() == "" {
				return nil
			}
			values := make([]any, len(written))
			for i := range values {
				values[i] = spanner.GenericColumnValue{Value: structpb.NewNullValue()}
			}
			for i := range e.table.KeyOrder {
				values[i] = spanner.GenericColumnValue{Value: row.ColumnValue(i)}
			}
			return tx.BufferWrite([]*spanner.Mutation{spanner.Update(e.table.Stored, written, values)})
		})
	})
}
