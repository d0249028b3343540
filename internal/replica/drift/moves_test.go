package drift_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// simulate has the sources that are opened from now on go through a simulator.
func (f *fixture) simulate() *simulator.Server {
	server, err := simulator.Start(simulator.Options{Upstream: emulator.Addr})
	require.NoError(f, err)
	f.Cleanup(server.Stop)
	f.Setenv("SPANNER_EMULATOR_HOST", server.Addr)
	return server
}

func (f *fixture) mayNotList() {
	f.simulate().Fail(simulator.Outage{
		Database: f.settings.Source.Database, Methods: []string{"ListOperations"}, Code: codes.PermissionDenied,
	})
}

func (f *fixture) swapInSteps() {
	f.ddl("ALTER TABLE jobs RENAME TO t", "ALTER TABLE invoices RENAME TO jobs", "ALTER TABLE t RENAME TO invoices")
}

func (f *fixture) refusesBoth(guard *drift.Guard, names ...string) {
	f.Helper()
	for _, table := range []string{"invoices", "jobs"} {
		require.ErrorContains(f, guard.Check(f.Context(), table, columns(names...), f.now()), "a rename has moved rows")
	}
}

// waits requires that a change of this moment does not pass before another review.
func (f *fixture) waits(guard *drift.Guard, table string) {
	f.Helper()
	at := f.now()
	ctx, cancel := context.WithTimeout(f.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(f, guard.Check(ctx, table, columns("id", "a"), at), context.DeadlineExceeded)
}

var swaps = map[schema.Dialect]string{
	schema.GoogleSQL: "RENAME TABLE `Jobs` TO t,\n  invoices TO jobs, t TO invoices",
	schema.PostgreSQL: `ALTER TABLE "jobs" RENAME TO t, ` +
		`ALTER TABLE IF EXISTS public.invoices RENAME TO jobs, ALTER TABLE t RENAME TO invoices`,
}

func TestNothingOfTablesWithTheSameColumnsPassesOnceTheyHaveSwappedNames(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		plain := f.settings.Source
		settings := []func(*tideline.Source){
			func(s *tideline.Source) { s.Mask = map[string]map[string]tideline.Mask{"jobs": {"a": "redact"}} },
			func(s *tideline.Source) { s.Where = map[string]string{"jobs": "row.id > 5"} },
			func(s *tideline.Source) { s.Columns = map[string]tideline.Filter{"jobs": {Exclude: []string{"a"}}} },
			func(s *tideline.Source) { s.Columns = map[string]tideline.Filter{"jobs": {Include: []string{"b"}}} },
			func(s *tideline.Source) { s.Tables.Exclude = []string{"jobs"} },
			func(s *tideline.Source) { s.Tables.Include = []string{"invoices"} },
		}
		if f.dialect == schema.PostgreSQL { // only its statement differs
			settings = settings[:1]
		}
		for _, guardJobs := range settings {
			f.settings.Source, f.baseline = plain, drift.Baseline{}
			guardJobs(&f.settings.Source)
			server := f.simulate()
			f.start()
			before := f.now()
			f.review()
			guard := f.guard()
			require.NoError(f, guard.Check(f.Context(), "invoices", columns("id", "a"), before))
			f.waits(guard, "invoices")

			swapped := f.now()
			server.ListStatement(plain.Database, swaps[f.dialect], time.Time{})
			f.review()
			require.True(f, f.baseline.Seen.Before(swapped), "a rename that is under way may have committed")
			server.ListStatement(plain.Database, swaps[f.dialect], swapped)
			f.review(`has been renamed to "invoices"`)
			f.refusesBoth(guard, "id", "a")
			f.refusesBoth(f.guard(), "id", "a")

			f.settings.Source.AcceptRenamesUntil.Time = swapped
			after := f.now()
			f.review()
			require.NoError(f, f.guard().Check(f.Context(), "invoices", columns("id", "a"), after))
		}
	})
}

func TestASwapInStepsStandsUntilBothNamesHaveTheMask(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		masks := map[string]map[string]tideline.Mask{}
		mask := map[string]tideline.Mask{"a": "redact"}
		f.settings.Source.Mask, masks["jobs"] = masks, mask
		f.start()
		f.review()
		f.swapInSteps()
		needs := []string{"invoices needs a backfill, since a rename", "jobs needs a backfill, since a rename"}
		f.review(
			append([]string{`"jobs" has been renamed to "t"`, `"jobs" has been renamed to "invoices"`}, needs...)...)

		// The stream may still have changes of the masked rows under their old name.
		delete(masks, "jobs")
		masks["invoices"] = mask
		_, findings, err := drift.Review(f.Context(), f.db, f.settings, f.baseline)
		require.NoError(f, err)
		require.Contains(f, findings[0].Text, `"invoices" has been renamed to "jobs"`)

		masks["jobs"] = mask
		f.review(append([]string{`"jobs" has been renamed to "t"`}, needs...)...)
	})
}

func TestTheColumnsGiveASwapAwayBeforeAnyReviewAndWithoutThePermissionToList(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		f.settings.Source.Tables.Exclude = []string{"jobs"}
		f.ddl("ALTER TABLE jobs ADD COLUMN c INT64", "ALTER TABLE invoices ADD COLUMN d INT64")
		f.mayNotList()
		f.start()
		f.review()
		require.Len(f, f.baseline.Limits(), 1)
		require.Contains(f, f.baseline.Limits()[0],
			"spanner.databaseOperations.list is missing on the source, so Tideline cannot see")
		meetsNewColumn, meetsSharedColumns := f.guard(), f.guard()
		require.NoError(f, meetsSharedColumns.Check(f.Context(), "invoices", columns("id", "a"), f.now()))

		f.swapInSteps()
		f.refusesBoth(meetsNewColumn, "id", "c")
		f.refusesBoth(meetsSharedColumns, "id", "a")
		f.review(`"jobs" has been renamed to "invoices"`)
	})
}

func TestWithoutThePermissionToListTwinsDoNotWait(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Source.Tables.Exclude = []string{"jobs"}
		f.mayNotList()
		f.start()
		f.review()
		require.NoError(f, f.guard().Check(f.Context(), "invoices", columns("id", "a"), f.now()))
		require.Contains(f, f.baseline.Notices()[0], "cannot see a change that leaves the same names and columns")
	})
}

func TestARoleThatLosesSightOfTheSchemaIsReported(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Source.Role = "cdc"
		server := f.simulate()
		f.start()
		f.review()
		server.SetMemberships(f.settings.Source.Database)
		f.review("spanner_info_reader")
		server.SetMemberships(f.settings.Source.Database,
			simulator.Membership{Role: "spanner_info_reader", Grantee: "cdc"})
		f.review()
	})
}

func TestTablesThatOnlySeemToHaveSwappedGoOnOnceTheStatementsAreRead(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		f.settings.Source.Tables.Exclude = []string{"jobs"}
		f.start()
		f.review()
		guard := f.guard()
		f.ddl(f.table("fresh"), "ALTER TABLE jobs DROP COLUMN b")
		at := f.now()
		require.Error(f, guard.Check(f.Context(), "fresh", columns("id", "a"), at))
		f.review()
		require.NoError(f, guard.Check(f.Context(), "fresh", columns("id", "a"), at))
	})
}
