package cli

import (
	"context"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// findRow reads the values of --key as the key of the one --table.
func (a *app) findRow(
	ctx context.Context, db *source.Database, config tideline.Source, key []string,
) (rowcodec.RowID, error) {
	if len(config.Tables.Include) != 1 {
		return "", failf(exitBadInput, "--key: name its table with one --table")
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	tables, err := db.Tables(ctx)
	if err != nil {
		return "", explainSource(config, err)
	}
	table, err := tableNamed(tables, config.Tables.Include[0])
	if err != nil {
		return "", err
	}
	row, err := parseRow(table, key)
	if err != nil {
		return "", failf(exitBadInput, "--key: %w", err)
	}
	return row.Row, nil
}
