package drift_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	_ "github.com/tideline-cdc/tideline/sinks"
)

var (
	emulator  *devstack.Spanner
	databases atomic.Int64
)

func TestMain(m *testing.M) { devstack.RunWithSpanner(m, &emulator) }

// A fixture is a source with the tables jobs and invoices, of one row each.
type fixture struct {
	*testing.T
	dialect  schema.Dialect
	client   *spanner.Client
	settings tideline.Pipeline
	db       *source.Database
	baseline drift.Baseline
}

func inBothDialects(t *testing.T, watched string, test func(*fixture)) {
	for _, dialect := range []schema.Dialect{schema.GoogleSQL, schema.PostgreSQL} {
		t.Run(string(dialect), func(t *testing.T) {
			f := &fixture{T: t, dialect: dialect}
			name, err := emulator.CreateDatabase(t.Context(), fmt.Sprint("db", databases.Add(1)), dialect,
				f.table("jobs"), f.table("invoices"), "CREATE CHANGE STREAM s FOR "+watched)
			require.NoError(t, err)
			f.client, err = emulator.Client(t.Context(), name)
			require.NoError(t, err)
			t.Cleanup(f.client.Close)
			f.insert("jobs")
			f.insert("invoices")
			f.settings = tideline.Pipeline{
				Name:   "p",
				Source: tideline.Source{Database: name, Stream: "s"},
				Sink:   tideline.SinkConfig{Type: "postgres"},
			}
			test(f)
		})
	}
}

func (f *fixture) table(name string) string {
	if f.dialect == schema.PostgreSQL {
		return "CREATE TABLE " + name + " (id bigint PRIMARY KEY, a bigint, b bigint)"
	}
	return "CREATE TABLE " + name + " (id INT64, a INT64, b INT64) PRIMARY KEY (id)"
}

func (f *fixture) ddl(statements ...string) {
	for _, statement := range statements {
		if f.dialect == schema.PostgreSQL {
			statement = strings.ReplaceAll(statement, "INT64", "bigint")
		}
		require.NoError(f, emulator.UpdateDDL(f.Context(), f.settings.Source.Database, statement))
	}
}

func (f *fixture) insert(table string) {
	_, err := f.client.Apply(f.Context(), []*spanner.Mutation{spanner.Insert(table, []string{"id"}, []any{1})})
	require.NoError(f, err)
}

// start opens the source under the present settings.
func (f *fixture) start() {
	var err error
	f.db, err = source.Open(f.Context(), f.settings.Source)
	require.NoError(f, err)
	f.Cleanup(f.db.Close)
}

// review requires findings that contain the texts, in order, and stores the baseline.
func (f *fixture) review(texts ...string) {
	f.Helper()
	next, findings, err := drift.Review(f.Context(), f.db, f.settings, f.baseline)
	require.NoError(f, err)
	require.Len(f, findings, len(texts), "%v", findings)
	for i, finding := range findings {
		require.Contains(f, fmt.Sprintf("%s %s: %s", finding.Kind, finding.Table, finding.Text), texts[i])
	}
	stored, err := json.Marshal(next)
	require.NoError(f, err)
	f.baseline = drift.Baseline{}
	require.NoError(f, json.Unmarshal(stored, &f.baseline))
	require.Equal(f, findings, f.baseline.Findings("p"))
}

func (f *fixture) fill(table string) { f.baseline.Filled(table, f.now()) }

// guard is another worker's, which knows the baseline as it is now and then only the notes.
func (f *fixture) guard() *drift.Guard {
	return drift.NewGuard(f.db, f.settings, f.baseline, func() metadata.SourceNotes { return f.baseline.Notes() })
}

func noNotes() metadata.SourceNotes { return metadata.SourceNotes{} }

func (f *fixture) now() time.Time {
	now, err := f.db.Now(f.Context())
	require.NoError(f, err)
	return now
}

func columns(names ...string) (list []tideline.Column) {
	for _, name := range names {
		list = append(list, tideline.Column{Name: name, Type: tideline.TypeInt64})
	}
	return list
}

func TestEveryNameThatTheStreamLosesIsReported(t *testing.T) {
	inBothDialects(t, "jobs, invoices", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		f.settings.Source.Tables.Include = []string{"Jobs", "Invoices"}
		f.settings.Source.Where = map[string]string{"jobs": "row.a > 0"}
		f.settings.Source.Mask = map[string]map[string]tideline.Mask{
			"jobs":     {"b": "redact"},
			"invoices": {"b": "redact"},
		}
		f.ddl("ALTER TABLE jobs ADD COLUMN c INT64") // twins are reviewed by the clock
		f.start()
		f.review()
		first := f.baseline
		f.review()
		require.True(f, first.Equal(f.baseline), "nothing is to be stored while nothing changes")

		f.ddl("ALTER CHANGE STREAM s SET FOR jobs()")
		f.review(`missingName Invoices: source.tables.include names table "Invoices", which stream s no longer watches`,
			`source.mask names table "invoices"`, `source.mask.jobs names column "b"`,
			`source.where.jobs names column "a"`)
		f.ddl("ALTER CHANGE STREAM s SET FOR ALL")
		f.review()
	})
}

func TestWhatJoinsTheStreamWithRowsNeedsABackfillUntilItHasOne(t *testing.T) {
	inBothDialects(t, "jobs(a)", func(f *fixture) {
		f.start()
		f.review()
		early := f.baseline.Through
		// of a list, the emulator would watch only the last
		f.ddl(f.table("vacant"), "ALTER CHANGE STREAM s SET FOR ALL")
		needs := []string{
			"needsBackfill invoices: table invoices needs a backfill, " +
				"since it joined the stream with rows in it; the pipeline begins that by itself",
			"needsBackfill jobs: table jobs needs a backfill, since column b is newly watched",
		}
		f.review(needs...)
		f.baseline.Filled("jobs", early)
		f.review(needs...)
		f.fill("INVOICES")
		f.fill("jobs")
		f.review()

		f.ddl("ALTER CHANGE STREAM s SET FOR jobs")
		f.review()
		f.ddl("ALTER CHANGE STREAM s SET FOR ALL")
		f.review("invoices needs a backfill, since it was out of the stream", "vacant needs a backfill")
	})
}

func TestOnlySchemaChangesThatLeaveTheReplicaWrongNeedABackfill(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.start()
		f.baseline.Emulated = true // which streams no default
		f.review()
		f.ddl(f.table("fresh"), "ALTER TABLE jobs ADD COLUMN c INT64", "ALTER TABLE jobs DROP COLUMN b")
		f.insert("fresh")
		f.review()
		f.ddl("DROP TABLE invoices")
		f.review()

		f.ddl(f.table("invoices"), "ALTER TABLE jobs ADD COLUMN b INT64",
			"ALTER TABLE jobs ADD COLUMN d INT64 DEFAULT (5)")
		f.review("since it was dropped and made again;",
			"since column b was dropped and added again, and column d was added with a default;")
		f.fill("jobs")
		f.fill("invoices")
		owed := f.baseline.Notes().Debts
		require.Len(f, owed, 1, "only a comparison removes the rows of the table that was dropped")
		require.Equal(f, protocol.WorkComparison, owed[0].Work)
		f.baseline.Compared("invoices", owed[0].Since.Add(-time.Second))
		require.Equal(f, owed, f.baseline.Notes().Debts, "that one began too early")
		f.baseline.Compared("invoices", owed[0].Since)
		require.Empty(f, f.baseline.Notes().Debts)

		// No review comes between these, so the two schemas do not show them.
		f.ddl("DROP TABLE invoices", f.table("invoices"),
			"ALTER TABLE fresh DROP COLUMN a", "ALTER TABLE fresh ADD COLUMN a INT64",
			"ALTER TABLE jobs ADD COLUMN e INT64 DEFAULT (5)", "ALTER TABLE jobs ALTER COLUMN e DROP DEFAULT")
		f.review("column a was dropped and added again",
			"invoices needs a backfill, since it was dropped and made again", "column e was added with a default")
	})
}

func TestNewSettingsSayWhichTablesNeedABackfill(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Source.Tables.Exclude = []string{"invoices"}
		f.start()
		f.review()
		config := &f.settings.Source
		for _, step := range []struct {
			table, reason string
			edit          func()
		}{
			{"invoices", "source.tables now lets it through", func() { config.Tables.Exclude = nil }},
			{
				"jobs",
				"source.columns changed",
				func() { config.Columns = map[string]tideline.Filter{"Jobs": {Exclude: []string{"a"}}} },
			},
			{"jobs", "source.where changed", func() { config.Where = map[string]string{"Jobs": "row.id > 0"} }},
			{
				"jobs",
				"source.mask changed",
				func() { config.Mask = map[string]map[string]tideline.Mask{"Jobs": {"b": "hash"}} },
			},
			{
				"invoices",
				"sink.rename changed",
				func() { f.settings.Sink.Rename = map[string]string{"Invoices": "bills"} },
			},
		} {
			step.edit()
			f.review(step.table + " needs a backfill, since " + step.reason + ";")
			f.fill(step.table)
		}
		f.settings.Sink.Naming = tideline.NamingLower
		f.review("sink.naming changed", "sink.naming changed")
	})
}

func TestANewTableIsRefusedWhileAnExcludedOneHasVanished(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		f.settings.Source.Tables.Exclude = []string{"Invoices"}
		f.start()
		f.review()
		guard := f.guard()
		f.ddl(f.table("harmless"))
		require.NoError(f, guard.Check(f.Context(), "harmless", columns("id", "a"), time.Time{}))
		f.review()

		f.ddl("ALTER TABLE invoices RENAME TO bills", "ALTER TABLE jobs ADD COLUMN c INT64")
		for range 2 {
			refusal := sink.Classify(guard.Check(f.Context(), "bills", columns("id", "a"), time.Time{}))
			require.Equal(f, []any{tideline.NeedsOperator, "bills"}, []any{refusal.Class, refusal.Table})
			require.Contains(f, refusal.Hint, `source.tables.exclude names table "Invoices", `+
				`which the source no longer has, and the new table "bills"`)
		}
		require.NoError(f, guard.Check(f.Context(), "jobs", columns("id", "c"), time.Time{}))
		require.NoError(f, guard.Check(f.Context(), "harmless", columns("id", "b"), time.Time{}))

		for range 2 { // having seen it is no reason to trust it
			f.review("mayExpose bills", "missingName Invoices")
			require.Error(f, f.guard().Check(f.Context(), "bills", columns("id"), time.Time{}))
		}
		f.settings.Source.Tables.Exclude = []string{"Invoices", "bills"}
		f.review("missingName Invoices")
	})
}

func TestANewColumnIsRefusedWhileAMaskedOrExcludedOneHasVanished(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		config := &f.settings.Source
		config.Mask = map[string]map[string]tideline.Mask{"jobs": {"a": "redact"}}
		config.Columns = map[string]tideline.Filter{"invoices": {Exclude: []string{"a"}}}
		config.NewColumns = tideline.NewColumnsPass
		config.AcceptRenamesUntil.Time = time.Now().Add(time.Hour) // no review runs beside the reads
		f.start()
		f.review()
		guard := f.guard()
		for _, table := range []string{"jobs", "invoices"} {
			f.ddl("ALTER TABLE "+table+" ADD COLUMN moved INT64", "ALTER TABLE "+table+" DROP COLUMN a")
			require.NoError(f, guard.Check(f.Context(), table, columns("id", "b"), time.Time{}))
			require.ErrorContains(f, guard.Check(f.Context(), table, columns("id", "moved"), time.Time{}),
				`the new column "moved"`)
			_, err := f.db.ReadRows(f.Context(), table,
				[]tideline.Key{{{Column: columns("id")[0], Value: json.RawMessage(`"1"`)}}})
			require.ErrorContains(f, err, `the new column "moved"`, "a repair is screened too")
		}
		f.review("mayExpose invoices", "mayExpose jobs", "missingName invoices", "missingName jobs")

		config.Columns, config.Mask["jobs"]["moved"] = nil, "redact"
		guard = f.guard()
		require.NoError(f, guard.Check(f.Context(), "jobs", columns("id", "moved"), time.Time{}))
		require.NoError(f, guard.Check(f.Context(), "invoices", columns("id", "moved"), time.Time{}))
		f.review("missingName jobs")
	})
}

func TestAKnownNameCostsTheGuardNoRead(t *testing.T) {
	settings := tideline.Pipeline{Source: tideline.Source{Tables: tideline.Filter{Exclude: []string{"x"}}}}
	baseline := drift.Baseline{Through: time.Now(), Tables: map[string]drift.Table{"jobs": {Watched: []string{"id"}}}}
	// This database has no client, so a read would panic.
	require.NoError(t, drift.NewGuard(new(source.Database), settings, baseline, noNotes).Check(t.Context(),
		"jobs", columns("id"), time.Time{}))
	require.NoError(t,
		drift.NewGuard(nil, tideline.Pipeline{}, drift.Baseline{}, noNotes).Check(t.Context(), "any", nil, time.Time{}))
}
