package metadata

import "slices"

const (
	schemaTable      = "TidelineSchema"
	pipelinesTable   = "TidelinePipelines"
	partitionsTable  = "TidelinePartitions"
	keysTable        = "TidelineKeys"
	queueTable       = "TidelineQueue"
	deadLettersTable = "TidelineDeadLetters"
	shardsTable      = "TidelineShards"
	keyListsTable    = "TidelineKeyLists"
	factsTable       = "TidelineFacts"

	partitionsByShard = "TidelinePartitionsByShard"
)

// SchemaVersion is the version of the tables and of everything stored in them.
const SchemaVersion = 2

// DDL returns the statements that create the tables, or bring those of an
// earlier version up to date. The version table comes last, so that its presence
// means that all those of version 1 exist.
func DDL() []string {
	return slices.Concat(version1, version2, []string{`CREATE TABLE IF NOT EXISTS TidelineSchema (
  Version INT64 NOT NULL
) PRIMARY KEY (Version)`})
}

// UpgradeDDL returns the statements that tables of version 1 lack.
func UpgradeDDL() []string { return slices.Clone(version2) }

var version1 = []string{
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
}

// version2 only adds. Its last statement makes the facts table, so that table's
// presence means that all of them have run.
var version2 = []string{
	`ALTER TABLE TidelinePipelines ADD COLUMN IF NOT EXISTS ` +
		`ResumedAt TIMESTAMP OPTIONS (allow_commit_timestamp = true)`,
	`ALTER TABLE TidelinePipelines ADD COLUMN IF NOT EXISTS Notes STRING(MAX)`,
	`ALTER TABLE TidelinePartitions ADD COLUMN IF NOT EXISTS Shard INT64`,
	`ALTER TABLE TidelinePartitions ADD COLUMN IF NOT EXISTS EndedAt TIMESTAMP`,
	`ALTER TABLE TidelineKeys ADD COLUMN IF NOT EXISTS Newest TIMESTAMP`,
	`ALTER TABLE TidelineKeys ADD COLUMN IF NOT EXISTS Dip TIMESTAMP`,
	`ALTER TABLE TidelineKeys ADD COLUMN IF NOT EXISTS DipEnd INT64`,
	`ALTER TABLE TidelineKeys ADD COLUMN IF NOT EXISTS ClaimedBy STRING(MAX)`,
	`ALTER TABLE TidelineKeys ADD COLUMN IF NOT EXISTS ClaimedUntil TIMESTAMP`,
	`CREATE INDEX IF NOT EXISTS TidelinePartitionsByShard ON TidelinePartitions (Pipeline, Shard, EndedAt)`,
	`CREATE TABLE IF NOT EXISTS TidelineShards (
  Pipeline STRING(MAX) NOT NULL,
  Shard INT64 NOT NULL,
  Layout INT64 NOT NULL,
  Lease INT64 NOT NULL,
  Worker STRING(MAX) NOT NULL,
  CheckpointAt TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp = true),
  Floor TIMESTAMP,
  Applied TIMESTAMP,
  Partitions INT64 NOT NULL,
  Gated INT64 NOT NULL,
  Changes INT64 NOT NULL,
  Laggard STRING(MAX) NOT NULL,
  LaggardChanges INT64 NOT NULL,
  LaggardWaitsFor STRING(MAX) NOT NULL,
  Troubled INT64 NOT NULL,
  TroubledPartition STRING(MAX) NOT NULL,
  Hint STRING(MAX) NOT NULL,
  Error STRING(MAX) NOT NULL
) PRIMARY KEY (Pipeline, Shard)`,
	`CREATE TABLE IF NOT EXISTS TidelineKeyLists (
  Pipeline STRING(MAX) NOT NULL,
  List INT64 NOT NULL,
  KeyHashes ARRAY<STRING(MAX)>
) PRIMARY KEY (Pipeline, List)`,
	`CREATE TABLE IF NOT EXISTS TidelineFacts (
  Pipeline STRING(MAX) NOT NULL,
  Name STRING(MAX) NOT NULL,
  Value STRING(MAX) NOT NULL
) PRIMARY KEY (Pipeline, Name)`,
}
