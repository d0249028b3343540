package bigtable

import (
	"context"
	"slices"

	"cloud.google.com/go/bigtable"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// EraseDeleted implements [sink.Replica].
func (s *Sink) EraseDeleted(ctx context.Context, table schema.Table, columns []string) error {
	leftOut, err := s.rules.LeftOut(ctx, table)
	if err != nil || len(columns)+len(leftOut) == 0 {
		return err
	}
	erasure := bigtable.NewMutation()
	for _, name := range slices.Concat(columns, leftOut) {
		erasure.DeleteCellsInColumn(dataFamily, name)
	}
	// The row may have been inserted anew since it was read.
	ifMarked := bigtable.NewCondMutation(deletedMark, erasure, nil)
	for from, end := s.bounds(table); ; {
		var keys []string
		err := s.table.ReadRows(ctx, bigtable.NewRange(from, end), func(row bigtable.Row) bool {
			keys = append(keys, row.Key())
			return true
		}, bigtable.RowFilter(deletedMark), bigtable.LimitRows(replica.KeysPerPage))
		if err != nil && status.Code(err) != codes.NotFound {
			return s.resource.ClassifyCheck(err)
		}
		var calls errgroup.Group
		calls.SetLimit(maxCalls)
		for _, key := range keys {
			calls.Go(func() error { return s.table.Apply(ctx, key, ifMarked) })
		}
		if err := calls.Wait(); err != nil || len(keys) < replica.KeysPerPage {
			return s.classify(err)
		}
		from = keys[len(keys)-1] + "\x00"
	}
}
