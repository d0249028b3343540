package drift_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// delivers requires a table's columns, as a worker that starts now would have them.
func (f *fixture) delivers(table string, want ...string) {
	f.Helper()
	f.start()
	require.NoError(f, f.baseline.Withhold(f.db, f.settings.Source))
	tables, err := f.db.TablesAt(f.Context(), f.now(), table)
	require.NoError(f, err)
	require.Equal(f, want, tables[0].ColumnNames())
}

func TestANewColumnOfATableWithAMaskIsWithheldUntilTheFileNamesIt(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		config := &f.settings.Source
		config.Mask = map[string]map[string]tideline.Mask{"Jobs": {"a": "redact"}}
		f.start()
		require.Error(f, f.baseline.Withhold(f.db, *config), "nothing is read before the columns are recorded")
		f.review()

		f.ddl("ALTER TABLE jobs ADD COLUMN tax INT64",
			"ALTER TABLE jobs ADD COLUMN pin INT64", "ALTER TABLE invoices ADD COLUMN c INT64")
		f.delivers("jobs", "id", "a", "b")
		for range 2 { // having seen them is no reason to deliver them
			f.review("withheld jobs: columns tax, pin of table jobs are new and withheld")
			f.delivers("jobs", "id", "a", "b")
		}
		f.delivers("invoices", "id", "a", "b", "c")

		config.Mask["Jobs"]["Tax"] = tideline.MaskPass
		f.review("column pin of table jobs is new", "jobs needs a backfill, since column tax was withheld;")
		f.delivers("jobs", "id", "a", "b", "tax")
		f.fill("jobs")

		config.NewColumns = tideline.NewColumnsPass
		f.review("since column pin was withheld;")
		f.fill("jobs")
		f.ddl("ALTER TABLE jobs ADD COLUMN free INT64")
		f.delivers("jobs", "id", "a", "b", "tax", "pin", "free")
		f.review()
	})
}

func TestATableThatComesBackHasOnlyItsOldColumnsCleared(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		f.settings.Source.Mask = map[string]map[string]tideline.Mask{"jobs": {"a": "redact"}}
		f.start()
		f.review()
		f.ddl("DROP TABLE jobs")
		f.review("missingName jobs")
		f.ddl(f.table("jobs"), "ALTER TABLE jobs ADD COLUMN tax INT64")
		f.review("withheld jobs: column tax")
		f.delivers("jobs", "id", "a", "b")
	})
}

func TestAReleasesBaselineClearsWhatItDeliveredAndNotWhatItRefused(t *testing.T) {
	const stored = `{"through":"2026-01-01T00:00:00Z","stream":"s","forAll":true,"tables":{
		"jobs":{"key":["id"],"watched":["id","a","b"],"whole":true,"delivered":["id","a","b"],
				"form":{"mask":"map[gone:redact]"}}},
		"exposures":[{"new":{"table":"jobs","column":"b"},
			"vanished":{"field":"source.mask.jobs","table":"jobs","column":"gone"}}]}`
	inBothDialects(t, "jobs", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		f.settings.Source.Mask = map[string]map[string]tideline.Mask{"jobs": {"gone": "redact"}}
		f.baseline = drift.Baseline{}
		require.NoError(f, json.Unmarshal([]byte(stored), &f.baseline))
		f.ddl("ALTER TABLE jobs ADD COLUMN tax INT64")
		f.delivers("jobs", "id", "a")
		f.review("withheld jobs: columns b, tax", "missingName jobs")
		f.delivers("jobs", "id", "a")
	})
}

func TestANewTableOrColumnAndANewRetentionAreOnlyNoticed(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		f.settings.Sink.Type = "webhook"
		f.start()
		f.review()
		require.Empty(f, f.baseline.Notices())

		retain := "ALTER CHANGE STREAM s SET OPTIONS (retention_period = '2d')"
		if f.dialect == "POSTGRESQL" {
			retain = "ALTER CHANGE STREAM s SET (retention_period = '2d')"
		}
		f.ddl(f.table("fresh"), "ALTER TABLE jobs ADD COLUMN c INT64", retain)
		f.review()
		f.review()
		notes := f.baseline.Notes()
		require.Len(f, notes.Notices, 2)
		require.Contains(f, notes.Notices[0], `table "fresh" is new`)
		require.Contains(f, notes.Notices[1], `column "c" of table "jobs" is new`)
		require.EqualValues(f, 48*time.Hour, notes.Retention)
	})
}

func TestAStreamedDefaultNeedsABackfillOnlyIfRowsWereCopiedMeanwhile(t *testing.T) {
	inBothDialects(t, "ALL", func(f *fixture) {
		store, term := f.store()
		f.start()
		f.review()
		f.ddl("ALTER TABLE jobs ADD COLUMN c INT64 DEFAULT (5)")
		f.review()

		require.NoError(f, drift.Stored{}.Replace(f.Context(), store, term, f.baseline, func(*metadata.Notes) {}))
		drift.RecordEarlyCopies(f.db, store, term)
		tables, err := f.db.TablesAt(f.Context(), f.now(), "invoices")
		require.NoError(f, err)
		tables[0].Filling = []string{"c"} // the emulator adds a column at once
		require.NoError(f,
			f.db.Page(f.Context(), tables[0], nil, 1, time.Time{}, func(rowcodec.Change) error { return nil }))
		stored, err := drift.Load(f.Context(), store, term.Pipeline)
		require.NoError(f, err)
		f.baseline = stored.Baseline

		f.ddl("ALTER TABLE invoices ADD COLUMN c INT64 DEFAULT (5)")
		f.review("invoices needs a backfill, since rows were copied while column c was getting its default")
		f.fill("invoices")
		f.review()
	})
}

// store returns a metadata database in which the pipeline has begun.
func (f *fixture) store() (*metadata.Store, metadata.Term) {
	store, err := spannerstore.OpenOrCreate(f.Context(), f.settings.Source.Database+"-meta")
	require.NoError(f, err)
	f.Cleanup(store.Close)
	p, err := store.Begin(f.Context(), "p",
		"owner", metadata.Definition{Settings: f.settings}, metadata.Origin{Start: time.Now()})
	require.NoError(f, err)
	return store, p.Term
}
