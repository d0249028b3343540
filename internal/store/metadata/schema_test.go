package metadata_test

import (
	"regexp"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

func createDatabase(t *testing.T, dialect schema.Dialect, ddl ...string) string {
	onlyOnSpanner(t)
	database, err := emulator.CreateDatabase(t.Context(), newName(), dialect, ddl...)
	require.NoError(t, err)
	return database
}

// firstUse touches every table.
func firstUse(t *testing.T, database string) error {
	s, err := spannerstore.OpenOrCreate(t.Context(), database)
	if err != nil {
		return err
	}
	defer s.Close()
	return s.Delete(t.Context(), "absent")
}

func TestWorkersThatRaceToCreateTheStoreAllSucceed(t *testing.T) {
	for name, database := range map[string]string{
		"no database": emulator.Instance + "/databases/" + newName(),
		"no tables":   createDatabase(t, schema.GoogleSQL),
	} {
		t.Run(name, func(t *testing.T) {
			var workers errgroup.Group
			for range 6 {
				workers.Go(func() error { return firstUse(t, database) })
			}
			require.NoError(t, workers.Wait())
		})
	}
}

func TestCreationGoesOnAfterACrashAtAnyPoint(t *testing.T) {
	for done := range len(metadata.DDL()) + 1 {
		require.NoError(t, firstUse(t, createDatabase(t, schema.GoogleSQL, metadata.DDL()[:done]...)),
			"after %d tables", done)
	}
}

func TestANewerSchemaIsRefused(t *testing.T) {
	onlyOnSpanner(t)
	database := emulator.Instance + "/databases/" + newName()
	require.NoError(t, firstUse(t, database))
	db, err := emulator.Client(t.Context(), database)
	require.NoError(t, err)
	defer db.Close()
	_, err = db.Single().ReadRow(t.Context(), "TidelineSchema", spanner.Key{2}, []string{"Version"})
	require.NoError(t, err, "the first use records the version")
	_, err = db.Apply(t.Context(), []*spanner.Mutation{spanner.Insert("TidelineSchema", []string{"Version"}, []any{3})})
	require.NoError(t, err)

	err = firstUse(t, database)

	require.ErrorIs(t, err, metadata.ErrIncompatible)
	require.ErrorContains(t, err, "upgrade Tideline")
}

func TestAPostgreSQLDatabaseIsRefused(t *testing.T) {
	require.ErrorIs(t, firstUse(t, createDatabase(t, schema.PostgreSQL)), metadata.ErrIncompatible)
}

func TestNoMetadataTableIsEverDelivered(t *testing.T) {
	for _, statement := range metadata.DDL() {
		table := regexp.MustCompile(`(?:TABLE IF NOT EXISTS|ALTER TABLE| ON) (\w+)`).FindStringSubmatch(statement)[1]
		require.False(t, schema.Selection{}.Table(table), table)
	}
}

// Queues and workflow IDs hold these. They were computed apart from this code, in Python.
func TestKeyHashesAndPartitionIDsNeverChange(t *testing.T) {
	p := metadata.Pipeline{Salt: []byte("salt")}
	require.Equal(t, "bc2964c0334a55212835b4b0d4239dca", p.KeyHash(`Orders{"k":"42"}`))
	require.Equal(t, "3c469e9d6c5875d37a43", metadata.PartitionID("token"))
	require.Equal(t, "root", metadata.PartitionID(""))
}

func TestTablesOfVersion1AreUpgradedByTheFirstWorker(t *testing.T) {
	ddl := metadata.DDL()
	database := createDatabase(t, schema.GoogleSQL, append(ddl[:5:5], ddl[len(ddl)-1])...)
	db, err := emulator.Client(t.Context(), database)
	require.NoError(t, err)
	defer db.Close()
	_, err = db.Apply(t.Context(), []*spanner.Mutation{
		spanner.Insert("TidelineSchema", []string{"Version"}, []any{1}),
		spanner.Insert("TidelinePipelines",
			[]string{
				"Pipeline", "Epoch", "Owner", "State", "Definition", "Salt", "Watermark",
				"StartTimestamp", "RemovedPartitions", "RemovedChanges", "DeadLetters",
			},
			[]any{"p", 1, "owner", "RUNNING", "{}", []byte("salt"), at(0), at(0), 0, 0, 0}),
		spanner.Insert("TidelinePartitions",
			[]string{
				"Pipeline", "PartitionId", "StartTimestamp", "HeartbeatMillis", "State",
				"Watermark", "CreatedAt", "Lease", "Changes", "SnapshotTable", "Hint", "Error",
			},
			[]any{"p", "a", at(0), 1000, "RUNNING", at(9), at(0), 7, 3, "", "", ""}),
		spanner.Insert("TidelineKeys",
			[]string{
				"Pipeline", "KeyHash", "TableName", "KeyJson", "PartitionId", "Head", "Tail",
				"QueuedBytes", "Oldest", "VisitedAt", "Held", "Failures", "ErrorClass", "Hint", "Error",
			},
			[]any{"p", "hash", "T", "{}", "a", 5, 7, 10, at(4), at(4), true, 1, "badChange", "", ""}),
	})
	require.NoError(t, err)
	s, err := spannerstore.Open(t.Context(), database)
	require.NoError(t, err)
	defer s.Close()
	require.ErrorIs(t, spannerstore.Check(t.Context(), s, database), spannerstore.ErrOutdated)

	require.NoError(t, firstUse(t, database))
	require.NoError(t, spannerstore.Check(t.Context(), s, database))
	survey, err := s.Survey(t.Context(), "p")
	require.NoError(t, err)
	require.Equal(t, at(9), survey.Position())
	require.Equal(t, at(4), survey.Watermark(), "its queue is listed")
	require.EqualValues(t, 3, survey.Changes())
}
