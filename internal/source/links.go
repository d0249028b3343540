package source

import (
	"context"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// Links implements [sink.Source].
func (d *Database) Links(ctx context.Context) ([]schema.Link, error) {
	dialect, err := d.getDialect(ctx)
	if err != nil {
		return nil, err
	}
	return d.db.Links(ctx, dialect, "")
}
