package simulation

import (
	"context"
	"errors"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const chunksATable = 3

// A modelSource has the rows that the timeline leaves, for snapshots.
type modelSource struct {
	*worker
	shape *shape.Shape
}

var errNoReplica = errors.New("only a replica has rows read by key or walked, and this world has none")

func (s modelSource) Now(ctx context.Context) (time.Time, error) {
	return time.Now(), s.link.pass(ctx, toSource)
}

func (s modelSource) TablesAt(ctx context.Context, _ time.Time, name string) ([]schema.Table, error) {
	return []schema.Table{tableNamed(name)}, s.link.pass(ctx, toSource)
}

func (s modelSource) Chunks(ctx context.Context, table schema.Table, at time.Time) ([]schema.Chunk, error) {
	return chunksOf(table, at), s.link.pass(ctx, toSource)
}

func chunksOf(table schema.Table, at time.Time) (chunks []schema.Chunk) {
	for i := range chunksATable {
		chunks = append(chunks, schema.Chunk{Table: table, At: at, Partition: []byte{byte(i)}})
	}
	return chunks
}

func (s modelSource) ReadChunk(ctx context.Context, chunk schema.Chunk, visit snapshot.Visit) error {
	for _, m := range s.world.stream.rowsAt(chunk.Table.Name, chunk.At) {
		if m.row.id%chunksATable != int(chunk.Partition[0]) {
			continue
		}
		row := m.change()
		row.Snapshot = true
		if err := errors.Join(s.shape.Read(&row), s.link.pass(ctx, toSource)); err != nil {
			return err
		}
		if row.Op == tideline.Delete { // it does not match the filter
			continue
		}
		if err := visit(row); err != nil {
			return err
		}
	}
	return nil
}

func (modelSource) ReadRows(context.Context, string, []tideline.Key) ([]tideline.Change, error) {
	return nil, errNoReplica
}

func (modelSource) Page(context.Context, schema.Table, tideline.Key, int, time.Time, snapshot.Visit) error {
	return errNoReplica
}

// fixedSchema is the reviewer of a source whose schema never changes.
type fixedSchema struct{}

func (fixedSchema) Review(context.Context, *metadata.Store, string) error { return nil }
func (fixedSchema) Close()                                                {}
