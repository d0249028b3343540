package metadata

import (
	"context"
	"errors"
	"fmt"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

const (
	schemaTable      = "TidelineSchema"
	pipelinesTable   = "TidelinePipelines"
	partitionsTable  = "TidelinePartitions"
	keysTable        = "TidelineKeys"
	queueTable       = "TidelineQueue"
	deadLettersTable = "TidelineDeadLetters"
)

// schemaVersion is the version of the tables and of everything stored in them.
const schemaVersion = 1

// DDL returns the statements that create the tables. The version table comes
// last, so that its presence means that all the others exist.
func DDL() []string {
	return []string{
		`CREATE TABLE IF NOT EXISTS TidelinePipelines (
  Pipeline STRING(MAX) NOT NULL,
  Epoch INT64 NOT NULL,
  Owner STRING(MAX) NOT NULL,
  State STRING(MAX) NOT NULL,
  Definition STRING(MAX) NOT NULL,
  Salt BYTES(MAX) NOT NULL,
  ClaimCursor TIMESTAMP,
  Watermark TIMESTAMP NOT NULL,
  StartTimestamp TIMESTAMP NOT NULL,
  EndTimestamp TIMESTAMP,
  SnapshotTimestamp TIMESTAMP,
  RemovedPartitions INT64 NOT NULL,
  RemovedChanges INT64 NOT NULL,
  DeadLetters INT64 NOT NULL
) PRIMARY KEY (Pipeline)`,
		`CREATE TABLE IF NOT EXISTS TidelinePartitions (
  Pipeline STRING(MAX) NOT NULL,
  PartitionId STRING(MAX) NOT NULL,
  PartitionToken STRING(MAX),
  ParentTokens ARRAY<STRING(MAX)>,
  StartTimestamp TIMESTAMP NOT NULL,
  EndTimestamp TIMESTAMP,
  HeartbeatMillis INT64 NOT NULL,
  State STRING(MAX) NOT NULL,
  Watermark TIMESTAMP NOT NULL,
  CreatedAt TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp = true),
  ScheduledAt TIMESTAMP OPTIONS (allow_commit_timestamp = true),
  RunningAt TIMESTAMP OPTIONS (allow_commit_timestamp = true),
  FinishedAt TIMESTAMP OPTIONS (allow_commit_timestamp = true),
  CheckpointAt TIMESTAMP OPTIONS (allow_commit_timestamp = true),
  Seen BYTES(MAX),
  MovedTo ARRAY<STRING(MAX)>,
  Lease INT64 NOT NULL,
  Changes INT64 NOT NULL,
  SnapshotTable STRING(MAX) NOT NULL,
  SnapshotTask BYTES(MAX),
  Hint STRING(MAX) NOT NULL,
  Error STRING(MAX) NOT NULL
) PRIMARY KEY (Pipeline, PartitionId)`,
		`CREATE TABLE IF NOT EXISTS TidelineKeys (
  Pipeline STRING(MAX) NOT NULL,
  KeyHash STRING(MAX) NOT NULL,
  TableName STRING(MAX) NOT NULL,
  KeyJson STRING(MAX) NOT NULL,
  PartitionId STRING(MAX) NOT NULL,
  Head INT64 NOT NULL,
  Tail INT64 NOT NULL,
  QueuedBytes INT64 NOT NULL,
  Oldest TIMESTAMP NOT NULL,
  VisitedAt TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp = true),
  Held BOOL NOT NULL,
  Failures INT64 NOT NULL,
  FailedAt TIMESTAMP,
  ErrorClass STRING(MAX) NOT NULL,
  Hint STRING(MAX) NOT NULL,
  Error STRING(MAX) NOT NULL
) PRIMARY KEY (Pipeline, KeyHash)`,
		`CREATE TABLE IF NOT EXISTS TidelineQueue (
  Pipeline STRING(MAX) NOT NULL,
  KeyHash STRING(MAX) NOT NULL,
  Seq INT64 NOT NULL,
  Piece INT64 NOT NULL,
  Pieces INT64 NOT NULL,
  CommitTimestamp TIMESTAMP NOT NULL,
  Repair BOOL NOT NULL,
  Data BYTES(MAX) NOT NULL
) PRIMARY KEY (Pipeline, KeyHash, Seq, Piece)`,
		`CREATE TABLE IF NOT EXISTS TidelineDeadLetters (
  Pipeline STRING(MAX) NOT NULL,
  ChangeId STRING(MAX) NOT NULL,
  Piece INT64 NOT NULL,
  TableName STRING(MAX) NOT NULL,
  KeyJson STRING(MAX) NOT NULL,
  CommitTimestamp TIMESTAMP NOT NULL,
  Reason STRING(MAX) NOT NULL,
  Error STRING(MAX) NOT NULL,
  CreatedAt TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp = true),
  Data BYTES(MAX) NOT NULL
) PRIMARY KEY (Pipeline, ChangeId, Piece)`,
		`CREATE TABLE IF NOT EXISTS TidelineSchema (
  Version INT64 NOT NULL
) PRIMARY KEY (Version)`,
	}
}

// ErrNoSchema reports that the database or its tables do not exist yet.
var ErrNoSchema = errors.New("the metadata database or its tables do not exist")

// ErrIncompatible reports a database that this build must not use.
var ErrIncompatible = errors.New("cannot be used for metadata")

// CheckSchema reports whether the tables exist in a version that this build
// knows. It changes nothing.
func (s *Store) CheckSchema(ctx context.Context) error {
	_, err := s.version(ctx)
	return err
}

// version returns 0 for tables that exist but were never used.
func (s *Store) version(ctx context.Context) (version int64, err error) {
	err = s.db.Single().Read(ctx, schemaTable, spanner.AllKeys(), []string{"Version"}).Do(func(row *spanner.Row) error {
		return row.Columns(&version) // the last is the greatest
	})
	switch {
	case spanner.ErrCode(err) == codes.NotFound:
		return 0, ErrNoSchema
	case version > schemaVersion:
		return 0, fmt.Errorf("%s %w by this build: its schema has version %d, and this build knows %d; upgrade Tideline",
			s.db.DatabaseName(), ErrIncompatible, version, schemaVersion)
	default:
		return version, err
	}
}

// OpenOrCreate is [Open] for a database that may not exist or have its tables
// yet. It is safe to run twice at once, and after a crash at any point.
func OpenOrCreate(ctx context.Context, database string) (*Store, error) {
	s, err := openOrCreate(ctx, database)
	// On the service, another process's creation takes a while, and shows as these.
	if code := spanner.ErrCode(err); code == codes.FailedPrecondition || code == codes.AlreadyExists {
		spannerdb.AwaitCreation(ctx, database)
		return openOrCreate(ctx, database)
	}
	return s, err
}

func openOrCreate(ctx context.Context, database string) (*Store, error) {
	s, err := openExisting(ctx, database)
	if !errors.Is(err, ErrNoSchema) {
		return s, err
	}
	created := create(ctx, database)
	// Another process may have won a race to create them.
	if s, err = openExisting(ctx, database); errors.Is(err, ErrNoSchema) && created != nil {
		return nil, created
	}
	return s, err
}

func openExisting(ctx context.Context, database string) (*Store, error) {
	s, err := Open(ctx, database)
	if err != nil {
		return nil, err
	}
	version, err := s.version(ctx)
	if err == nil && version == 0 {
		err = s.db.Transact(ctx, func(_ context.Context, txn *spanner.ReadWriteTransaction) error {
			return write(txn, spanner.InsertOrUpdate(schemaTable, []string{"Version"}, []any{schemaVersion}))
		})
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func create(ctx context.Context, database string) error {
	db, err := spannerdb.Open(ctx, database, "")
	if err != nil {
		return err
	}
	defer db.Close()
	dialect, err := db.Dialect(ctx)
	switch {
	case spanner.ErrCode(err) == codes.NotFound:
		return spannerdb.Create(ctx, database, DDL())
	case err != nil:
		return err
	case dialect != spannerdb.GoogleSQL:
		return fmt.Errorf("%s %w: it must be a GoogleSQL database", database, ErrIncompatible)
	default:
		return spannerdb.UpdateDDL(ctx, database, DDL())
	}
}
