package connect

import (
	"context"
	"errors"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
)

// rows is the [snapshot.Source] of a database. It gives errors the names by which a snapshot knows them.
type rows struct{ *source.Database }

func (r rows) TablesAt(ctx context.Context, at time.Time, name string) ([]schema.Table, error) {
	tables, err := r.Database.TablesAt(ctx, at, name)
	return tables, explain(err)
}

func (r rows) Chunks(ctx context.Context, table schema.Table, at time.Time) ([]schema.Chunk, error) {
	chunks, err := r.Database.Chunks(ctx, table, at)
	return chunks, explain(err)
}

func (r rows) ReadChunk(ctx context.Context, chunk schema.Chunk, visit snapshot.Visit) error {
	if chunk.Removals { // it is a backfill's, and no stream waits for it
		ctx = source.Unhurried(ctx)
	}
	err := r.Database.ReadChunk(ctx, chunk, visit)
	if source.IsTooOld(err) || spanner.ErrCode(err) == codes.NotFound {
		return errors.Join(schema.ErrChunkLost, err)
	}
	return explain(err)
}

// explain leaves Spanner's own words of its error, which status may quote.
func explain(err error) error {
	_, fromSpanner := err.(*spanner.Error) //nolint:errorlint,staticcheck // one that is wrapped has been explained
	switch {
	case source.IsTooOld(err):
		return errors.Join(sink.ErrTooOld, err)
	case fromSpanner:
		return errors.New(spanner.ErrDesc(err))
	default:
		return err
	}
}
