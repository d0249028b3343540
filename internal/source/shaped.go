package source

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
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

// shaped takes [shape.Shape.Read] or [shape.Shape.Copy].
func shaped(apply func(*rowcodec.Change) error, visit Visit) Visit {
	return func(row rowcodec.Change) error {
		if err := apply(&row); err != nil {
			return err
		}
		return visit(row)
	}
}

// Decide is [shape.Shape.Decide], with this database as the history.
func (d *Database) Decide(ctx context.Context, changes []tideline.Change, replica bool) ([]tideline.Change, error) {
	return d.shape.Decide(ctx, changes, replica, d.History)
}
