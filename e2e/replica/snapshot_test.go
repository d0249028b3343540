package replica_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/status"
	"github.com/tideline-cdc/tideline/internal/control/supervisor"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const (
	googleSQL, postgreSQL = schema.GoogleSQL, schema.PostgreSQL
	workflow, express     = tideline.SequencingWorkflow, tideline.SequencingExpress
)

func isSnapshot(c tideline.Change) bool { return c.Snapshot }

func TestTheStreamFollowsTheSnapshotWithNoGapUnderLoad(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		dialect    schema.Dialect
		sequencing tideline.Sequencing
		sink       func(*shop) inbox
	}{
		"GoogleSQL auto webhook":     {googleSQL, tideline.SequencingAuto, intoWebhook},
		"GoogleSQL express pubsub":   {googleSQL, express, intoPubSub},
		"PostgreSQL workflow jsonl":  {postgreSQL, workflow, intoJSONL},
		"PostgreSQL express webhook": {postgreSQL, express, intoWebhook},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.LongIf(t, c.dialect != googleSQL)
			t.Parallel()
			s := newShop(t, c.dialect, c.sequencing, 300, "items")
			received := c.sink(s)
			stop := s.load()
			s.StartWorker()
			s.Start()
			at := s.untilStreaming()
			commits := stop()
			last := commits[len(commits)-1]
			survey := s.untilSurvey("all is delivered", func(survey *metadata.Survey) bool {
				return survey.Watermark().After(last)
			})

			changes := received(int(survey.Changes()))
			copied := only(changes, isSnapshot)
			require.Equal(t, s.contentsAt(spanner.ReadTimestamp(at)), replay(t, copied))
			require.Len(t, copied, len(replay(t, copied)), "rows were repeated")
			require.Equal(t, s.contents(), replay(t, changes))
			want := slices.DeleteFunc(commits, func(commit time.Time) bool { return !commit.After(at) })
			require.NotEmpty(t, want)
			var got []time.Time
			for _, change := range only(changes, func(c tideline.Change) bool {
				return !c.Snapshot && rowOf(c) == fmt.Sprint("items/", hot)
			}) {
				got = append(got, change.CommitTime)
			}
			require.True(t, slices.EqualFunc(want, got, time.Time.Equal), "committed %v, delivered %v", want, got)
			keys := slices.Compact(
				slices.Sorted(slices.Values(s.Workflows("WorkflowType = '" + protocol.SequenceKey + "'"))))
			require.Less(t, len(keys), 10, "snapshot rows go in bulk, not through workflows")
		})
	}
}

// The values avoid what the emulator's stream damages: fractions of a second,
// NaN, infinities and NULL elements.
var kinds = map[schema.Dialect]struct {
	ddl    []string
	values string
}{
	googleSQL: {[]string{
		`CREATE TABLE kinds (s STRING(MAX), id INT64, b BOOL, f FLOAT64, r FLOAT32, n NUMERIC, y BYTES(MAX), d DATE,
			t TIMESTAMP, j JSON,
			a ARRAY<INT64>, z STRING(MAX), unwatched INT64, excluded INT64, derived INT64 AS (id + 1) STORED)
				PRIMARY KEY (id, s)`,
		"CREATE TABLE bare (id INT64, unwatched INT64) PRIMARY KEY (id)",
		"CREATE TABLE unwatched (id INT64) PRIMARY KEY (id)",
		"CREATE TABLE excluded (id INT64) PRIMARY KEY (id)",
	}, `'é "<\n', true, 1e-7, CAST(0.1 AS FLOAT32), NUMERIC '-1.50', b'\x00\xff', DATE '0987-06-05',
		TIMESTAMP '2026-12-01 01:02:03+02',
		JSON '{"b": [1, 2.5], "a": "é"}', [1, 9223372036854775807]`},
	postgreSQL: {[]string{
		`CREATE TABLE kinds (s varchar, id bigint, b boolean, f float8, r float4, n numeric, y bytea, d date,
			t timestamptz, j jsonb,
			a bigint[], z varchar, unwatched bigint, excluded bigint,
				derived bigint GENERATED ALWAYS AS (id + 1) STORED, PRIMARY KEY (id, s))`,
		"CREATE TABLE bare (id bigint PRIMARY KEY, unwatched bigint)",
		"CREATE TABLE unwatched (id bigint PRIMARY KEY)",
		"CREATE TABLE excluded (id bigint PRIMARY KEY)",
	}, `'é "<', true, '1e-7'::float8, '0.1'::float4, '-1.50'::numeric, '\x00ff'::bytea, '0987-06-05'::date,
		'2026-12-01 01:02:03+02'::timestamptz,
		'{"b": [1, 2.5], "a": "é"}'::jsonb, ARRAY[1, 9223372036854775807]`},
}

func TestTheSnapshotHasTheStreamsTablesColumnsAndEncoding(t *testing.T) {
	t.Parallel()
	for dialect, schema := range kinds {
		t.Run(string(dialect), func(t *testing.T) {
			testbed.LongIf(t, dialect != googleSQL)
			t.Parallel()
			b := testbed.New(t, express)
			db := b.CreateSource(dialect, append(slices.Clip(schema.ddl),
				"CREATE CHANGE STREAM changes FOR kinds(b, f, r, n, y, d, t, j, a, z, excluded), bare(), excluded")...)
			insert := func(id int) time.Time {
				at, err := db.ReadWriteTransaction(t.Context(),
					func(ctx context.Context, txn *spanner.ReadWriteTransaction) error {
						_, err := txn.Update(ctx, spanner.NewStatement(fmt.Sprintf(
							"INSERT INTO kinds (id, s, b, f, r, n, y, d, t, j, a, z, unwatched, "+
								"excluded) VALUES (%d, %s, NULL, 1, 1)", id, schema.values)))
						for _, table := range []string{"bare", "unwatched", "excluded"} {
							require.NoError(t,
								txn.BufferWrite([]*spanner.Mutation{spanner.Insert(table, []string{"id"}, []any{id})}))
						}
						return err
					})
				require.NoError(t, err)
				return at
			}
			// The snapshot is at the very time of the first commit.
			b.Settings.Source.Start.Time, b.Settings.Source.Snapshot = insert(1), true
			b.EndAt(insert(2))
			b.Settings.Source.Tables.Exclude = []string{"excluded"}
			b.Settings.Source.Columns = map[string]tideline.Filter{"kinds": {Exclude: []string{"excluded"}}}

			b.Run()

			require.Len(t, b.Sink.Changes(), 4)
			for table, want := range map[string]string{"kinds": "s id b f r n y d t j a z", "bare": "id"} {
				pair := only(b.Sink.Changes(), func(c tideline.Change) bool { return c.Table == table })
				copied, streamed := pair[0], pair[1]
				require.Equal(t, []bool{true, false}, []bool{copied.Snapshot, streamed.Snapshot})
				require.Equal(t, string(streamed.New), string(copied.New))
				require.Equal(t, strings.Replace(streamed.Key.String(), `"2"`, `"1"`, 1), copied.Key.String())
				require.Equal(t, []any{streamed.Op, streamed.Partial, streamed.Columns},
					[]any{copied.Op, copied.Partial, copied.Columns})
				var names []string
				for _, column := range copied.Columns {
					names = append(names, column.Name)
				}
				require.Equal(t, want, strings.Join(names, " "))
			}
		})
	}
}

func TestARefusedSnapshotRowIsHeldWithItsLaterChanges(t *testing.T) {
	t.Parallel()
	s := newShop(t, googleSQL, express, 100, "items")
	refused := func(c tideline.Change) bool { return rowOf(c) == "items/7" }
	s.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool { return c.Snapshot && refused(c) })
	s.StartWorker()
	s.Start()
	s.untilStreaming()
	last := s.apply(restock("items", 7, 1), restock("items", 8, 1))

	held := s.untilOneKeyIsHeld(2)
	s.Until("the other rows have arrived", func() bool { return len(s.Sink.Changes()) == 100 })
	require.Empty(t, only(s.Sink.Changes(), refused))

	s.Sink.SetRule(nil)
	s.Signal(supervisor.KeyWorkflowID(s.Name, held), protocol.SignalRetry)
	s.UntilWatermarkPasses(last)
	require.Equal(t, s.contents(), replay(t, s.Sink.Changes()))
}

// The emulator puts all of a table into one chunk, so two tables make the halves.
func TestACrashHalfwayRepeatsOnlyUnfinishedChunks(t *testing.T) {
	t.Parallel()
	s := newShop(t, googleSQL, express, 500, "done", "items")
	s.Settings.FailoverTimeout = tideline.Duration(5 * time.Second)
	var stalled atomic.Bool
	s.Sink.SetRule(func(ctx context.Context, changes []tideline.Change) int {
		if !slices.ContainsFunc(changes, func(c tideline.Change) bool { return rowOf(c) == "items/499" }) {
			return http.StatusOK
		}
		stalled.Store(true)
		<-ctx.Done()
		return http.StatusServiceUnavailable
	})
	worker := s.StartWorker()
	s.Start()
	s.untilSurvey("one table is copied and the other is stuck", func(survey *metadata.Survey) bool {
		progress := status.Of(survey).Snapshot
		return stalled.Load() && len(progress) == 2 && progress[0].Rows == 500 &&
			progress[0].ChunksDone == progress[0].Chunks
	})
	last := s.apply(restock("items", 499, 1), spanner.Delete("items", spanner.Key{498}),
		restock("done", 1, 1), spanner.Delete("done", spanner.Key{2}))

	worker.Kill()
	s.Sink.SetRule(nil)
	s.StartWorker()
	s.UntilWatermarkPasses(last)

	require.Equal(t, s.contents(), replay(t, s.Sink.Changes()))
	require.Len(t, only(s.Sink.Changes(), func(c tideline.Change) bool { return c.Snapshot && c.Table == "done" }), 500)
}
