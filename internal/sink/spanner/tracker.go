package spanner

import (
	"context"
	"errors"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

func progressDDL(dialect schema.Dialect) string {
	if dialect == schema.PostgreSQL {
		return "CREATE TABLE " + schema.ProgressTable +
			" (pipeline varchar PRIMARY KEY, complete_through timestamptz, mark bigint NOT NULL)"
	}
	return "CREATE TABLE " + schema.ProgressTable +
		" (pipeline STRING(MAX) NOT NULL, complete_through TIMESTAMP, mark INT64 NOT NULL) PRIMARY KEY (pipeline)"
}

// Beat implements [sink.Tracker].
func (s *Sink) Beat(ctx context.Context, least int64, through time.Time) (int64, error) {
	d := s.database
	c, err := d.connect(ctx)
	if err != nil {
		return 0, d.ClassifyCheck(err)
	}
	found, err := c.beat(ctx, s.env.Pipeline, least, through)
	if spanner.ErrCode(err) != codes.NotFound {
		return found, d.Classify(err)
	}
	if d.fixed {
		return 0, sink.NeedsOperator(
			nil,
			"sink.fixedSchema is set, so make its table yourself: %s",
			progressDDL(c.dialect),
		)
	}
	if err := d.change(ctx, progressDDL(c.dialect)); err != nil && !errors.Is(err, catalog.ErrRace) {
		return 0, err
	}
	found, err = c.beat(ctx, s.env.Pipeline, least, through)
	if spanner.ErrCode(err) == codes.NotFound {
		return 0, sink.Transient(err, "table %s is not made yet", schema.ProgressTable)
	}
	return found, d.Classify(err)
}

func (c *connection) beat(
	ctx context.Context,
	pipeline string,
	least int64,
	through time.Time,
) (found int64, err error) {
	err = c.Transact(ctx, func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
		found = 0
		err := txn.Read(ctx, schema.ProgressTable, spanner.Key{pipeline}, []string{"mark"}).
			Do(func(row *spanner.Row) error { return row.Columns(&found) })
		if err != nil {
			return err
		}
		stamp := spanner.NullTime{Time: through, Valid: !through.IsZero() && found >= least}
		return txn.BufferWrite([]*spanner.Mutation{spanner.InsertOrUpdate(schema.ProgressTable,
			[]string{"pipeline", "complete_through", "mark"}, []any{pipeline, stamp, found + 1})})
	})
	return found, err
}

// Storage implements [sink.Tracker]. Spanner shows no identity of a table but its name.
func (*Sink) Storage(context.Context, string) (string, error) { return "", errors.ErrUnsupported }

// Has implements [sink.Tracker].
func (s *Sink) Has(ctx context.Context, table, column string) (bool, error) {
	return s.catalog.Has(ctx, s.rename.Target(table), column)
}
