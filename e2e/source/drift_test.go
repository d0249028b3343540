package source_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestEveryCommandReportsATableThatTheStreamNoLongerWatches(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := newBed(t, tideline.SequencingExpress, schema.GoogleSQL, "FOR Jobs, Invoices", "Jobs", "Invoices")
	b.intoSpanner()
	b.StartWorker()
	b.Settings.Source.Tables.Include = []string{"Jobs", "Invoice"}
	check := b.says("check", b.File())
	require.Contains(t, check,
		`FAILED filters source.tables.include: stream changes does not watch "Invoice"; did you mean "Invoices"?`)
	require.Contains(t, check, "ok position")

	b.Settings.Source.Tables.Include = []string{"Jobs", "Invoices"}
	b.Start()
	b.UntilWatermarkPasses(b.apply(put("Jobs", 1)))
	b.ddl("ALTER CHANGE STREAM changes SET FOR Jobs")
	const gone = `source.tables.include names table "Invoices", which stream changes no longer watches`
	b.untilStatusSays(gone)
	require.Contains(t, b.says("verify", b.Name), gone)
	b.Stop()
	require.Contains(t, b.says("check", b.File()), gone)
	require.Contains(t, b.says("start", b.File()), gone)
}

func TestStatusSaysWhichTablesNeedABackfill(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := newBed(t, tideline.SequencingExpress, schema.GoogleSQL, "FOR ALL", "Jobs", "Orders", "Remade")
	b.intoSpanner()
	b.Settings.Backfills = tideline.BackfillsManual
	b.StartWorker()
	b.Start()
	b.UntilWatermarkPasses(b.apply(put("Jobs", 1), put("Orders", 1), put("Orders", 2), put("Remade", 1)))

	b.ddl("ALTER TABLE Jobs ADD COLUMN Rank INT64 DEFAULT (5)", "DROP TABLE Remade", b.createTable("Remade"))
	b.untilStatusSays(
		"table Jobs needs a backfill, since column Rank was added with a default; run `tideline backfill "+
			b.Name+" Jobs`",
		"table Remade needs a backfill, since it was dropped and made again")
	b.Settings.Source.Where = map[string]string{"Orders": "row.Id == 2"}
	b.Stop()
	started := b.says("start", b.File())
	require.Contains(t, started, "table Orders needs a backfill, since source.where changed")
	require.Contains(t, started, "table Jobs needs a backfill", "a restart does not forget")
}

func TestMaskedDataDoesNotLeaveUnderANewName(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := newBed(t, tideline.SequencingExpress, schema.GoogleSQL, "FOR ALL", "Orders")
	b.Settings.Source.Mask = map[string]map[string]tideline.Mask{"Orders": {"Email": tideline.MaskHash}}
	b.Settings.Source.NewColumns = tideline.NewColumnsPass
	b.StartWorker()
	b.Start()
	b.UntilWatermarkPasses(b.apply(put("Orders", 1)))

	b.ddl("ALTER TABLE Orders ADD COLUMN Contact STRING(MAX)", "ALTER TABLE Orders DROP COLUMN Email")
	written := b.apply(spanner.Update("Orders", []string{"Id", "Contact"}, []any{1, plain}))
	b.untilStatusSays(`the new column "Contact" of table "Orders" may hold its data`)
	b.Stop()
	require.Len(t, b.received(), 1)
	require.Contains(t, b.says("check", b.File()), `FAILED filters source.mask.Orders names column "Email"`)

	b.Settings.Source.Mask["Orders"]["Contact"] = tideline.MaskHash
	b.Start()
	b.UntilWatermarkPasses(written)
	require.Equal(t, []string{`update {"Id":"1"} {"Contact":"` + hashOf(plain) + `"} {"Contact":null}`},
		b.received()[1:])
}

func TestANewColumnOfATableWithAMaskReachesNoReplicaUntilTheFilePassesIt(t *testing.T) {
	t.Parallel()
	b := newBed(t, tideline.SequencingExpress, schema.GoogleSQL, "FOR ALL", "Orders")
	replica := b.intoSpanner()
	b.Settings.Source.Mask = map[string]map[string]tideline.Mask{"Orders": {"Email": tideline.MaskHash}}
	b.StartWorker()
	b.StartWorker()
	b.Start()
	b.UntilWatermarkPasses(b.apply(put("Orders", 1)))
	write := func(id int) {
		b.UntilWatermarkPasses(
			b.apply(spanner.InsertOrUpdate("Orders", []string{"Id", "State", "TaxId"}, []any{id, "NEW", plain})))
	}
	const hasTaxID = "SELECT column_name FROM information_schema.columns WHERE column_name = 'TaxId'"

	b.ddl("ALTER TABLE Orders ADD COLUMN TaxId STRING(MAX)")
	write(1)
	require.Empty(t, b.query(replica, hasTaxID))
	b.Stop()
	const withheld = "column TaxId of table Orders is new and withheld"
	require.Contains(t, b.must("start", b.File())+b.says("status", b.Name), withheld)
	write(2)
	b.must("backfill", b.Name, "Orders")
	b.must("verify", b.Name)
	require.Equal(t, [][]string{{"NEW"}, {"NEW"}}, b.query(replica, "SELECT State FROM Orders"))
	require.Empty(t, b.query(replica, hasTaxID))

	b.Settings.Source.Mask["Orders"]["TaxId"] = tideline.MaskPass
	require.Contains(t, b.says("apply", b.File()), "table Orders needs a backfill, since column TaxId was withheld")
	b.must("backfill", b.Name, "Orders")
	require.Equal(t, [][]string{{plain}, {plain}}, b.query(replica, "SELECT TaxId FROM Orders"))
}

func TestNothingPassesUnderSwappedNamesUntilTheFileIsAppliedAgain(t *testing.T) {
	t.Parallel()
	b := newBed(t, tideline.SequencingExpress, schema.GoogleSQL, "FOR ALL", "A", "B")
	b.Settings.Source.Mask = map[string]map[string]tideline.Mask{"A": {"Email": tideline.MaskHash}}
	started := b.apply(put("B", 1))
	b.StartWorker()
	b.StartWorker()
	b.Start()
	b.UntilWatermarkPasses(started)

	swapped := b.apply(spanner.Delete("A", spanner.Key{99})) // only for its time
	b.Simulator.ListStatement(b.Source, "RENAME TABLE A TO t, B TO A, t TO B", swapped)
	written := b.apply(put("B", 2, "NEW", 1, plain), put("A", 3))
	b.UntilStatus("it names the swap, or has gone on", func(s protocol.Status) bool {
		return s.Watermark.After(written) || slices.ContainsFunc(s.Problems, func(problem string) bool {
			return strings.Contains(problem, `table "A" has been renamed to "B"`)
		})
	})
	require.Len(t, b.received(), 1)

	b.Settings.Source.Mask["B"] = b.Settings.Source.Mask["A"]
	b.must("apply", b.File())
	b.UntilWatermarkPasses(written)
	received := strings.Join(b.received(), "\n")
	require.Contains(t, received, hashOf(plain))
	require.NotContains(t, received, plain)
}

func TestAStreamedDefaultIsDeliveredAndANewRetentionCounts(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := &bed{Bed: testbed.New(t, tideline.SequencingExpress)}
	id := simulator.Key("Id", simulator.Int64)
	before := simulator.NewTable("Jobs", id)
	after := simulator.NewTable("Jobs", id, simulator.Col("Rank", simulator.Int64))
	tl := simulator.New(simulator.Config{}, "P")
	tl.Commit(tl.At(1), before.Insert("P", simulator.Row{"Id": 1}))
	b.Simulate(tl)
	source := b.client(b.Source)
	_, err := source.Apply(t.Context(), []*spanner.Mutation{put("Jobs", 1)})
	require.NoError(t, err)
	replica := b.intoSpanner()
	b.StartWorker()
	b.Start()
	b.UntilWatermarkPasses(tl.Last())

	b.ddl("ALTER CHANGE STREAM changes SET OPTIONS (retention_period = '2d')",
		"ALTER TABLE Jobs ADD COLUMN Rank INT64 DEFAULT (5)")
	tl.Alter(simulator.Now, after)
	b.UntilWatermarkPasses(tl.FillDefault(simulator.Now, after, "Rank", 5, func(simulator.Row) string { return "P" }))
	require.Equal(t, [][]string{{"5"}}, b.query(replica, "SELECT Rank FROM Jobs"))
	status := b.UntilStatus("a review has seen the column", func(s protocol.Status) bool {
		return strings.Contains(strings.Join(slices.Concat(s.Notices, s.Problems), ""), "Rank")
	})
	require.NotContains(t, strings.Join(status.Problems, ""), "Rank")
	require.LessOrEqual(t, time.Duration(*status.RetentionLeft), 48*time.Hour)
}
