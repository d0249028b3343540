package replica_test

import (
	"regexp"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func (s *shop) migrate(statements ...string) {
	s.T.Helper()
	require.NoError(s.T, s.Spanner.UpdateDDL(s.T.Context(), s.Source, statements...))
}

func (s *shop) replicaText(query string) (text string) {
	s.T.Helper()
	conn := s.inReplica("SELECT")
	defer conn.Close(s.T.Context())
	require.NoError(s.T, conn.QueryRow(s.T.Context(), query).Scan(&text))
	return text
}

func (s *shop) replicaColumns() string {
	return s.replicaText(`SELECT string_agg(table_name || '.' || column_name || ' ' || data_type, ', ')
		FROM information_schema.columns WHERE table_schema = 'public'`)
}

func TestMigrationsNeedNoCommand(t *testing.T) {
	t.Parallel()
	s := newShop(t, googleSQL, auto, 10, "items", "others")
	intoPostgres(s)
	s.migrate("DROP CHANGE STREAM changes", "CREATE CHANGE STREAM changes FOR items")
	s.StartWorker()
	s.Start()
	s.untilStreaming()

	s.migrate(
		"CREATE TABLE unwritten (id INT64) PRIMARY KEY (id)",
		"ALTER CHANGE STREAM changes SET FOR ALL",
		"ALTER TABLE items ADD COLUMN colour STRING(MAX) DEFAULT ('red')",
		"ALTER TABLE items ALTER COLUMN name BYTES(MAX)",
		"ALTER TABLE items DROP COLUMN stock")
	s.untilOwedAndPaid("others", "joined the stream")

	require.Equal(t, "10", s.replicaText("SELECT count(*)::text FROM others"))
	require.Equal(
		t,
		"10",
		s.replicaText("SELECT count(*)::text FROM items WHERE colour = 'red' AND name = 'item'::bytea"),
	)
	for _, column := range []string{"unwritten.id", "items.name bytea", "items.stock"} {
		require.Contains(t, s.replicaColumns(), column)
	}
	status := s.UntilStatus("it is healthy", func(status protocol.Status) bool { return status.Healthy })
	require.Regexp(t, "no longer brings: .*stock", strings.Join(status.Notices, "\n"))
	s.requireVerify(0, nil)
}

func TestATableOfTheUsersOwnGetsTheExactSQLBeforeAnyWrite(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, googleSQL, tideline.SequencingTransaction, 3, "items")
	intoPostgres(s)
	s.inReplica("CREATE TABLE items (id bigint PRIMARY KEY, name text, stock bigint)")
	s.StartWorker()
	s.Start()
	s.untilStreaming()

	s.migrate("ALTER TABLE items ALTER COLUMN name BYTES(MAX)")
	advice := regexp.MustCompile(`change its type: (ALTER TABLE .*\))`)
	status := s.UntilStatus("it says what to do", func(status protocol.Status) bool {
		return advice.MatchString(strings.Join(status.Problems, "\n"))
	})
	require.Contains(t, s.replicaColumns(), "items.name text")
	s.inReplica(advice.FindStringSubmatch(strings.Join(status.Problems, "\n"))[1])

	s.apply(spanner.Insert("items", columns, []any{7, []byte{0xff}, 1}))
	s.must("wait", s.Name)
	s.UntilStatus("it is healthy", func(status protocol.Status) bool { return status.Healthy })
	s.requireVerify(0, nil)
}

func TestASpannerReplicaFollowsATypeAndAMoveFillsTheNewDestination(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	s := newShop(t, googleSQL, auto, 5, "items")
	intoSpanner(s)
	s.StartWorker()
	s.Start()
	s.untilStreaming()
	s.migrate("ALTER TABLE items ALTER COLUMN name BYTES(MAX)")
	s.apply(spanner.Insert("items", columns, []any{7, []byte{0xff}, 1}))
	s.must("wait", s.Name)
	s.requireVerify(0, nil)

	intoPostgres(s)
	require.Contains(t, s.must("apply", s.File(), "--move"), "needs a backfill, since the pipeline was moved")
	s.must("wait", s.Name)
	require.Equal(t, "6", s.replicaText("SELECT count(*)::text FROM items"))
	require.Empty(t, s.UntilStatus("it is consistent", isConsistent).Problems)
}

func TestARenamedTableIsFollowedThoughChangesUnderBothNamesAreOnTheirWay(t *testing.T) {
	t.Parallel()
	for name, into := range map[string]func(*shop){
		"postgres": func(s *shop) { intoPostgres(s) },
		"spanner":  func(s *shop) { intoSpanner(s) },
	} {
		t.Run(name, func(t *testing.T) {
			testbed.LongIf(t, name != "postgres")
			t.Parallel()
			s := newShop(t, googleSQL, auto, 10, "items")
			into(s)
			s.StartWorker()
			s.StartWorker()
			s.Start()
			s.untilStreaming()
			s.Stop()

			s.apply(spanner.Delete("items", spanner.Key{3}), restock("items", 4, 40))
			s.migrate("ALTER TABLE items RENAME TO goods")
			s.apply(spanner.Update("goods", []string{"id", "name"}, []any{4, "renamed"}))
			s.Start()
			s.must("wait", s.Name)
			s.requireVerify(0, nil)
			status := s.UntilStatus("it is consistent", isConsistent)
			require.NotContains(t, strings.Join(status.Notices, "\n"), "no longer brings")
			if name == "postgres" {
				require.NotContains(t, s.replicaColumns(), "items.")
			}
		})
	}
}
