package replica_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// inReplica runs a statement in a PostgreSQL replica, on a connection that stays open.
func (s *shop) inReplica(statement string) *pgx.Conn {
	s.T.Helper()
	conn, err := pgx.Connect(s.T.Context(), s.Settings.Sink.URL)
	require.NoError(s.T, err)
	s.T.Cleanup(func() { _ = conn.Close(s.T.Context()) })
	_, err = conn.Exec(s.T.Context(), statement)
	require.NoError(s.T, err)
	return conn
}

func (s *shop) must(args ...string) string {
	s.T.Helper()
	out, err := s.Tideline(args...)
	require.NoError(s.T, err)
	return string(out)
}

func TestABackfillSurvivesAKillAndLosesToNoLaterChange(t *testing.T) {
	t.Parallel()
	const rows = 300
	for _, sequencing := range []tideline.Sequencing{workflow, express, tideline.SequencingTransaction} {
		t.Run(string(sequencing), func(t *testing.T) {
			testbed.LongIf(t, sequencing != express)
			t.Parallel()
			s := newShop(t, googleSQL, sequencing, rows, "items")
			replica := intoPostgres(s)
			worker := s.StartWorker()
			s.Start()
			s.untilStreaming()
			s.inReplica("UPDATE items SET name = 'stale'; DELETE FROM items WHERE id > 200")

			lock := s.inReplica("BEGIN; LOCK TABLE items")
			require.Contains(t, s.must("backfill", s.Name, "ITEMS", "--detach"), "items is being copied")
			began := s.untilSurvey("a chunk is being copied", func(survey *metadata.Survey) bool {
				tasks := slices.DeleteFunc(survey.Partitions, func(p metadata.PartitionStatus) bool {
					return !survey.Pipeline.IsBackfill(p)
				})
				return len(tasks) > 1
			}).Notes.Backfills["items"]
			worker.Kill()
			require.NoError(t, lock.Close(t.Context()))

			// These race with the copy's older rows, and the first two hold no name.
			s.apply(restock("items", 50, 1), restock("items", 51, 1),
				put("items", 52, "newer", 0), spanner.Delete("items", spanner.Key{53}))
			stop := s.load()
			s.StartWorker()
			var result struct {
				Tables []struct {
					At   json.RawMessage
					Rows int
					Done bool
				}
			}
			require.NoError(t, json.Unmarshal([]byte(s.must("backfill", s.Name, "items", "--json")), &result))
			require.True(t, result.Tables[0].Done)
			require.Equal(t, rows, result.Tables[0].Rows)
			first, _ := json.Marshal(began)
			require.JSONEq(t, string(first), string(result.Tables[0].At), "it follows the one that was under way")

			commits := stop()
			s.UntilWatermarkPasses(commits[len(commits)-1])
			s.untilSurvey("no repair is queued", func(survey *metadata.Survey) bool { return len(survey.Keys) == 0 })
			s.requireSameNames(replica)
		})
	}
}

func TestARowThatALaterChangeHasOvertakenIsCopiedAgain(t *testing.T) {
	t.Parallel()
	s := newShop(t, googleSQL, express, 10, "items")
	replica := intoPostgres(s)
	s.StartWorker()
	s.Start()
	s.untilStreaming()
	s.inReplica("UPDATE items SET name = 'stale'")
	before := s.apply(restock("items", 9, 1))
	s.UntilWatermarkPasses(
		s.apply(restock("items", 1, 1), put("items", 2, "newer", 0), spanner.Delete("items", spanner.Key{3})))

	// This is where a long backfill stands when its last chunk's turn comes.
	p, err := s.Store().Pipeline(t.Context(), s.Name)
	require.NoError(t, err)
	tasks := snapshot.BackfillTasks(p.Settings, []schema.Table{{Name: "items"}}, before)
	require.NoError(t, s.Store().AddTasks(t.Context(), p.Term, tasks, func(*metadata.Notes) {}))
	s.untilSurvey("it is done", func(survey *metadata.Survey) bool {
		return !slices.ContainsFunc(survey.Partitions, metadata.PartitionStatus.IsUnfinishedSnapshot)
	})
	s.requireSameNames(replica)
}

func TestABackfillEndsTheNeedThatStatusShows(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, postgreSQL, express, 20, "items", "others")
	replica := intoSpanner(s)
	s.Settings.Source.Tables.Include = []string{"others"}
	s.Settings.Backfills = tideline.BackfillsManual
	s.StartWorker()
	s.Start()
	s.untilStreaming()

	s.Settings.Source.Tables.Include = nil
	s.Settings.Source.Where = map[string]string{"items": "row.id < 10"}
	require.Contains(t, s.must("apply", s.File()), "table items needs a backfill")
	needs := func(status protocol.Status) bool {
		return slices.ContainsFunc(status.Problems, func(problem string) bool {
			return strings.Contains(problem, "tideline backfill")
		})
	}
	s.UntilStatus("a backfill is needed", needs)
	_, err := s.Tideline("backfill", s.Name, "items", "otters")
	require.ErrorContains(t, err, `did you mean "others"`)

	require.Contains(t, s.must("backfill", s.Name, "items"), "Copied items: 20 rows.")
	s.untilSurvey("the need is forgotten", func(survey *metadata.Survey) bool {
		return len(survey.Notes.Findings)+len(survey.Notes.Backfills) == 0
	})
	names, err := replica.names()
	require.NoError(t, err)
	require.Len(t, names, 10)
	s.requireVerify(0, nil)
}

func TestARepairOfManyRowsTakesNoWorkflowForEach(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	const rows = 2500
	s := newShop(t, googleSQL, workflow, rows, "items")
	replica := intoPostgres(s)
	s.StartWorker()
	s.Start()
	s.untilStreaming()
	s.inReplica("UPDATE items SET name = 'damaged'")
	s.must("verify", s.Name, "--repair")
	s.requireSameNames(replica)
	require.Empty(t, s.Workflows("WorkflowType = '"+protocol.SequenceKey+"'"))
}
