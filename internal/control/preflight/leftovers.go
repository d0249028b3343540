package preflight

import (
	"context"
	"io"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

const hadRows = "the replica had rows before the snapshot"

// oweLeftovers has each table of a new replica that is not empty compared after its
// snapshot. An earlier pipeline of this name may have written rows that the source has
// deleted since. A table that cannot be read counts as not empty.
func (in *Inspection) oweLeftovers(ctx context.Context, name string, sinks Sinks) {
	if !in.Baseline.Replica || !in.Settings.Source.Snapshot || !in.Earlier.Through.IsZero() {
		return
	}
	isEmpty := in.emptyTables(ctx, name, sinks)
	for table := range in.Baseline.Tables {
		if !isEmpty[table] {
			in.Baseline.OweComparison(table, hadRows, in.Now)
		}
	}
}

func (in *Inspection) emptyTables(ctx context.Context, name string, sinks Sinks) map[string]bool {
	ctx, cancel := context.WithTimeout(ctx, sinkCheckTimeout)
	defer cancel()
	tables, err := in.Source.Tables(ctx)
	if err != nil {
		return nil
	}
	opened, err := sinks.Open(ctx, name, in.Settings, in.Source, sink.Hooks{})
	if err != nil {
		return nil
	}
	if closer, ok := opened.(io.Closer); ok {
		defer closer.Close()
	}
	target, isReplica := opened.(sink.Replica)
	isEmpty := make(map[string]bool)
	for _, table := range tables {
		isEmpty[table.Name] = !isReplica || hasNoRow(ctx, target, table)
	}
	return isEmpty
}

func hasNoRow(ctx context.Context, target sink.Replica, table schema.Table) bool {
	for range target.Keys(ctx, table) {
		return false
	}
	return true
}
