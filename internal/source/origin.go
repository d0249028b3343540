package source

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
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

// An UnwatchedError names a table that the stream does not watch, and those that it does.
type UnwatchedError struct {
	Table   string
	Watched []string
}

func (e *UnwatchedError) Error() string { return fmt.Sprintf("it does not watch a table %q", e.Table) }

// RequireWatched returns an [UnwatchedError] for the first of the tables that the stream does not watch.
func (d *Database) RequireWatched(ctx context.Context, tables []string) error {
	if len(tables) == 0 {
		return nil
	}
	origin, err := d.Origin(ctx)
	if _, hidden := errors.AsType[*HiddenSchemaError](err); hidden {
		return nil // a role may read a stream and yet see none of its tables
	} else if err != nil {
		return err
	}
	watched := slices.Sorted(maps.Keys(origin.Watched))
	for _, name := range tables {
		if !slices.ContainsFunc(watched, func(table string) bool { return strings.EqualFold(table, name) }) {
			return &UnwatchedError{name, watched}
		}
	}
	return nil
}
