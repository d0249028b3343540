package source

import (
	"context"
	"errors"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// Shape returns the pipeline's row filters and masks, which every read here honours.
func (d *Database) Shape() *shape.Shape { return d.shape }

// Config returns the settings by which the database is read.
func (d *Database) Config() tideline.Source { return d.config }

// SetColumns replaces the settings' column filters. Nothing else may be using the database.
func (d *Database) SetColumns(columns map[string]tideline.Filter) {
	d.config.Columns = columns
	if d.shape != nil {
		d.shape = shape.New(d.config, d.shape.Key)
	}
	clear(d.tables)
}

// A Screen comes before a read of a table's rows at a time, and can refuse it.
type Screen func(ctx context.Context, table schema.Table, at time.Time) error

// AddScreen has every later read of rows pass the screen first. Nothing else may
// be using the database.
func (d *Database) AddScreen(screen Screen) { d.screens = append(d.screens, screen) }

func (d *Database) admit(ctx context.Context, table schema.Table, at time.Time) error {
	if at.IsZero() {
		at = time.Now()
	}
	for _, screen := range d.screens {
		if err := screen(ctx, table, at); err != nil {
			return err
		}
	}
	return nil
}

func (d *Database) shaped(visit Visit) Visit {
	if d.shape == nil {
		return visit
	}
	return func(row rowcodec.Change) error {
		if err := d.shape.Read(&row.Change); err != nil {
			return err
		}
		return visit(row)
	}
}

// Decide is [shape.Shape.Decide], with this database as the history.
func (d *Database) Decide(ctx context.Context, changes []tideline.Change, replica bool) ([]tideline.Change, error) {
	return d.shape.Decide(ctx, changes, replica, d.history)
}

// history implements [shape.History].
func (d *Database) history(ctx context.Context, c *tideline.Change, at time.Time) (row tideline.Change, err error) {
	table, _, err := d.currentTable(ctx, c.Table)
	if err == nil {
		row, err = d.unshapedRow(ctx, table, c.Key, at)
		if spanner.ErrCode(err) == codes.NotFound {
			row, err = d.rowBeforeColumns(ctx, table, c.Key, at)
		}
	}
	_, classed := errors.AsType[*tideline.SinkError](err)
	switch {
	case err == nil, classed, errors.Is(err, schema.ErrNoTable):
		return row, err
	case IsTooOld(err):
		return row, shape.ErrForgotten
	case spanner.ErrCode(err) == codes.PermissionDenied:
		return row, sink.NeedsOperator(err, "source.where must read a row of table %q; grant SELECT on it", c.Table)
	default:
		return row, sink.Transient(err, "source.where must read a row of table %q, and that failed", c.Table)
	}
}

func (d *Database) unshapedRow(
	ctx context.Context, table schema.Table, key tideline.Key, at time.Time,
) (tideline.Change, error) {
	row := tideline.Change{Op: tideline.Delete}
	parts, err := apiKey(table, key)
	if err == nil {
		_, err = d.read(ctx, table, parts, 0, at, func(c rowcodec.Change) error {
			row = c.Change
			return nil
		})
	}
	return row, err
}

// rowBeforeColumns reads a row at a time when its table lacked some of today's
// columns. Those that the filter reads are NULL, as they were once added.
func (d *Database) rowBeforeColumns(
	ctx context.Context, today schema.Table, key tideline.Key, at time.Time,
) (tideline.Change, error) {
	tables, err := d.TablesAt(ctx, at, today.Name)
	if err != nil {
		return tideline.Change{}, err
	} else if len(tables) == 0 {
		return tideline.Change{}, schema.ErrNoTable
	}
	row, err := d.unshapedRow(ctx, tables[0], key, at)
	if err != nil || row.Op == tideline.Delete {
		return row, err
	}
	values := make(map[string]jsontext.Value)
	for _, column := range today.Reads {
		if !slices.Contains(columnsToRead(tables[0]), column.Name) {
			row.Columns = append(slices.Clip(row.Columns), column)
			values[column.Name] = jsontext.Value("null")
		}
	}
	for name, value := range row.New.All() {
		values[name] = jsontext.Value(value)
	}
	row.New, err = json.Marshal(values, json.Deterministic(true))
	return row, err
}
