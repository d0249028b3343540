package source

import (
	"context"
	"time"

	"github.com/tideline-cdc/tideline/internal/schema"
)

// Origin describes the change stream as it is now.
func (d *Database) Origin(ctx context.Context) (schema.Origin, error) {
	stream, err := d.Stream(ctx)
	if err != nil {
		return schema.Origin{}, err
	}
	c, err := d.readCatalog(ctx, time.Time{}, "")
	if err != nil {
		return schema.Origin{}, err
	}
	origin := schema.Origin{
		Database: d.config.Database, Stream: stream.Name, Capture: string(stream.Capture),
		Watched: c.watched, NotNull: make(map[string][]string),
	}
	for table := range c.watched {
		if c.whole[table] {
			origin.Watched[table] = c.columns[table]
		}
	}
	isFilled := d.config.WholeRows != nil && *d.config.WholeRows
	if !stream.Capture.HasNewRow() && !isFilled {
		origin.WholeRowsDDL = stream.CaptureNewRow()
	}
	required, err := texts(c.snapshot.Query(ctx, statement(c.dialect,
		"SELECT table_schema, table_name, column_name FROM information_schema.columns WHERE is_nullable = 'NO' AND "+
			userSchemas)))
	for _, row := range required {
		table := c.tableName(row[0], row[1])
		origin.NotNull[table] = append(origin.NotNull[table], row[2])
	}
	return origin, err
}
