package replica_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const auto = tideline.SequencingAuto

func isConsistent(s protocol.Status) bool { return s.Consistent != nil && *s.Consistent }

func owes(table, reason string) func(protocol.Status) bool {
	return func(s protocol.Status) bool {
		return slices.ContainsFunc(s.Owed, func(d protocol.Debt) bool {
			return d.Table == table && strings.Contains(d.Reason, reason)
		})
	}
}

// untilWatched waits until the keeper has looked at the replica with all that the source has now.
func (s *shop) untilWatched() {
	s.T.Helper()
	s.untilStreaming()
	s.must("wait", s.Name)
	since := time.Now()
	s.untilSurvey("the replica has been looked at", func(survey *metadata.Survey) bool {
		return survey.Notes.Upkeep.LookedAt.After(since)
	})
	s.UntilStatus("it is consistent", isConsistent)
}

// untilOwedAndPaid requires that a replica with a debt is never called consistent.
func (s *shop) untilOwedAndPaid(table, reason string) {
	s.T.Helper()
	owing := s.UntilStatus(table+" is owed something, since "+reason, owes(table, reason))
	require.False(s.T, isConsistent(owing))
	s.UntilStatus("all is paid", isConsistent)
}

// backUp copies a PostgreSQL replica's tables, and returns what puts their rows back.
func (s *shop) backUp(tables ...string) (restore func()) {
	var dump, load strings.Builder
	for _, table := range append(tables, "tideline_versions", "tideline_progress") {
		fmt.Fprintf(&dump, "DROP TABLE IF EXISTS old_%s; CREATE TABLE old_%[1]s AS TABLE %[1]s;", table)
		fmt.Fprintf(&load, "LOCK %s; DELETE FROM %[1]s; INSERT INTO %[1]s TABLE old_%[1]s;", table)
	}
	s.inReplica("BEGIN ISOLATION LEVEL REPEATABLE READ;" + dump.String() + "COMMIT")
	return func() { s.inReplica(load.String()) }
}

func (s *shop) completeThrough() (through *time.Time) {
	const query = "SELECT complete_through FROM tideline_progress WHERE pipeline = $1"
	conn := s.inReplica("SELECT")
	defer conn.Close(s.T.Context())
	require.NoError(s.T, conn.QueryRow(s.T.Context(), query, s.Name).Scan(&through))
	return through
}

func TestARestoredReplicaIsNoticedAndMadeRight(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	for _, sequencing := range []tideline.Sequencing{auto, tideline.SequencingTransaction} {
		t.Run(string(sequencing), func(t *testing.T) {
			testbed.LongIf(t, sequencing != auto)
			t.Parallel()
			s := newShop(t, googleSQL, sequencing, 30, "items")
			replica := intoPostgres(s)
			s.StartWorker()
			s.StartWorker()
			s.Start()
			s.untilWatched()

			restore := s.backUp("items")
			lost := s.apply(put("items", 20, "renamed", 0), spanner.Delete("items", spanner.Key{21}))
			s.Until("readers see that the commit is there", func() bool {
				through := s.completeThrough()
				return through != nil && !through.Before(lost)
			})
			restore()
			// This moves the row's version past the change that was lost.
			s.apply(restock("items", 20, 7))

			owing := s.UntilStatus("the restore is noticed", owes("items", "restored"))
			require.False(t, isConsistent(owing))
			require.Nil(t, s.completeThrough())
			s.must("wait", s.Name)
			s.requireSameNames(replica)
			s.UntilStatus("it is consistent", isConsistent)
		})
	}
}

func TestTablesThatWereEmptiedOrDroppedAreMadeRightWhileTheSourceIsQuiet(t *testing.T) {
	t.Parallel()
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		s := newShop(t, googleSQL, auto, 30, "items", "others")
		replica := intoPostgres(s)
		s.StartWorker()
		s.Start()
		s.untilWatched()
		s.inReplica("TRUNCATE items; DROP TABLE others")
		s.UntilStatus("the dropped one is noticed", owes("others", "dropped"))
		s.untilOwedAndPaid("items", "emptied")
		s.requireSameNames(replica)
		s.requireVerify(0, nil)
	})
	t.Run("spanner", func(t *testing.T) {
		testbed.LongIf(t, true)
		t.Parallel()
		s := newShop(t, postgreSQL, auto, 12, "items", "others")
		replica := intoSpanner(s)
		s.StartWorker()
		s.Start()
		s.untilWatched()
		require.NoError(t, s.Spanner.UpdateDDL(t.Context(), s.Settings.Sink.Database, "DROP TABLE others"))
		for id := range 12 {
			require.NoError(t, replica.remove(id))
		}
		s.untilOwedAndPaid("others", "dropped")
		s.requireSameNames(replica)
		s.requireVerify(0, nil)

		require.NoError(t, s.Spanner.UpdateDDL(t.Context(), s.Settings.Sink.Database, "DROP TABLE tideline_progress"))
		s.untilOwedAndPaid("items", "restored")
	})
}

func TestResyncRemovesWhatWasDeletedInTheGapAndNothingOfOthers(t *testing.T) {
	t.Parallel()
	s := newShop(t, googleSQL, auto, 10, "items")
	replica := intoPostgres(s)
	s.Settings.Source.Where = map[string]string{"items": "row.id != 9"}
	s.StartWorker()
	s.Start()
	s.untilStreaming()
	s.Stop()
	s.apply(spanner.Delete("items", spanner.Key{3}), put("items", 4, "in the gap", 0))
	require.NoError(t, replica.name(500, "another writer's"))
	_, err := s.Tideline("wait", s.Name, "--timeout", "2s")
	require.ErrorContains(t, err, "exit status 3")
	require.ErrorContains(t, err, "the watermark is at")

	s.must("resync", s.Name, "--yes")
	require.Contains(t, s.must("status", s.Name), "Owed: a comparison of items")
	s.must("wait", s.Name)

	names, err := replica.names()
	require.NoError(t, err)
	require.NotContains(t, names, "3")
	require.Equal(t, "in the gap", names["4"])
	require.Equal(t, "another writer's", names["500"])

	type side struct {
		Found   bool
		Filter  string
		Values  item
		Version time.Time
	}
	find := func(id string) (story struct{ Source, Replica side }) {
		require.NoError(t, json.Unmarshal([]byte(s.must("keys", "find", s.Name, "items", id, "--json")), &story))
		return story
	}
	require.Equal(t, side{Found: true, Filter: "passes", Values: item{Name: "in the gap"}}, find("4").Source)
	require.Equal(t, side{Found: true, Filter: "leavesOut"}, find("9").Source)
	require.Equal(t, side{Found: true, Values: item{Name: "another writer's"}}, find("500").Replica)
	removed := find("3")
	require.False(t, removed.Source.Found || removed.Replica.Found)
	require.NotZero(t, removed.Replica.Version)

	lines := s.must("tail", s.Source, "changes", "--table", "items", "--key", "4", "--json", "--end", "now",
		"--start", s.apply(put("items", 4, "followed", 0), put("items", 5, "not followed", 0)).Format(time.RFC3339Nano))
	require.Equal(t, 1, strings.Count(lines, "\n"), lines)
	require.Contains(t, lines, `"followed"`)
}

// Not parallel with other tests, since each emulator's address is in this process's environment.
func TestBigtableAndFirestoreAreMadeRightToo(t *testing.T) {
	testbed.LongIf(t, true)
	for name, into := range map[string]func(*shop) target{"bigtable": intoBigtable, "firestore": intoFirestore} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const rows = 30
			s := newShop(t, googleSQL, auto, rows, "items")
			replica := into(s)
			worker := s.StartWorker()
			s.Start()
			s.untilWatched()

			require.NoError(t, worker.Stop())
			for id := range rows {
				require.NoError(t, replica.remove(id))
			}
			s.StartWorker()
			s.untilOwedAndPaid("items", "emptied")
			s.requireSameNames(replica)

			s.Stop()
			editByHand(t, replica)
			s.Settings.Audit.Every = often
			s.Start()
			s.untilAudit("the edits are mended", func(a protocol.TableAudit) bool { return a.Mended == 2 })
			names, err := replica.names()
			require.NoError(t, err)
			require.Equal(t, "another writer's", names["500"])
			require.NoError(t, replica.remove(500))
			s.requireSameNames(replica)
		})
	}
}
