package source

import (
	"context"
	"errors"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// ReadRowsAt implements [sink.Source].
func (d *Database) ReadRowsAt(
	ctx context.Context, name string, keys []tideline.Key, at time.Time,
) ([]tideline.Change, error) {
	rows, err := d.readRowsAt(ctx, name, keys, at.UTC())
	if IsTooOld(err) {
		return nil, errors.Join(sink.ErrTooOld, err)
	}
	return rows, err
}

// readRowsAt tries the table as it is now first: that is cached, and reading a
// past schema takes several queries.
func (d *Database) readRowsAt(
	ctx context.Context, name string, keys []tideline.Key, at time.Time,
) ([]tideline.Change, error) {
	table, _, err := d.currentTable(ctx, name)
	if err == nil {
		rows, err := d.decided(ctx, table, keys, at)
		if spanner.ErrCode(err) != codes.NotFound { // which a column that was added since gives
			return rows, err
		}
	} else if !errors.Is(err, schema.ErrNoTable) {
		return nil, err
	}
	tables, err := d.TablesAt(ctx, at, name)
	if err != nil {
		return nil, err
	}
	if len(tables) == 0 { // a read of the present finds the table, or says why not
		return nil, errors.Join(sink.ErrTooOld, schema.ErrNoTable)
	}
	return d.decided(ctx, tables[0], keys, at)
}
