package source

import (
	"context"
	"fmt"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/spannerdb"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// Chunks cuts a table into chunks with one of Spanner's partitioned reads.
func (d *Database) Chunks(ctx context.Context, table schema.Table, at time.Time) ([]schema.Chunk, error) {
	// A client of its own gives the transaction a session of its own, which
	// outlives the client. On a shared one, Google's emulator would end the
	// transaction as soon as a newer one was used.
	db, err := spannerdb.Open(ctx, d.config.Database, d.config.Role)
	if err != nil {
		return nil, err
	}
	defer db.Close()
	txn, err := db.BatchReadOnlyTransaction(ctx, spanner.ReadTimestamp(at))
	if err != nil {
		return nil, err
	}
	defer txn.Close()
	partitions, err := txn.PartitionReadWithOptions(ctx, table.Name, spanner.AllKeys(), columnsToRead(table),
		spanner.PartitionOptions{}, spanner.ReadOptions{RequestTag: requestTag})
	if err != nil {
		return nil, err
	}
	id, err := txn.ID.MarshalBinary()
	if err != nil {
		return nil, err
	}
	chunks := make([]schema.Chunk, len(partitions))
	for i, partition := range partitions {
		chunks[i] = schema.Chunk{Table: table, At: at, Transaction: id}
		chunks[i].Partition, err = partition.MarshalBinary()
		if err != nil {
			return nil, err
		}
	}
	return chunks, nil
}

// ReadChunk reads a chunk from its beginning.
func (d *Database) ReadChunk(ctx context.Context, chunk schema.Chunk, visit Visit) error {
	var id spanner.BatchReadOnlyTransactionID
	if err := id.UnmarshalBinary(chunk.Transaction); err != nil {
		return fmt.Errorf("stored snapshot transaction: %w", err)
	}
	var partition spanner.Partition
	if err := partition.UnmarshalBinary(chunk.Partition); err != nil {
		return fmt.Errorf("stored snapshot chunk: %w", err)
	}
	if err := d.admit(ctx, chunk.Table, chunk.At); err != nil {
		return err
	}
	txn := d.db.BatchReadOnlyTransactionFromID(id)
	defer txn.Close()
	return visitRows(txn.Execute(ctx, &partition), chunk.Table, func() (time.Time, error) { return chunk.At, nil },
		shaped(d.shape.Copy, func(row rowcodec.Change) error {
			if row.Op == tideline.Delete && !chunk.Removals {
				return nil
			}
			return visit(row)
		}))
}

// IsTooOld reports whether a read failed because its timestamp is older than
// the database's version retention. Only the text tells this apart.
func IsTooOld(err error) bool {
	if spanner.ErrCode(err) != codes.FailedPrecondition {
		return false
	}
	text := err.Error()
	return strings.Contains(text, "timestamp staleness") ||
		strings.Contains(text, "too old") || strings.Contains(text, "version GC")
}
