package preflight

import (
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	_ "github.com/tideline-cdc/tideline/sinks"
)

var emulator *devstack.Spanner

func TestMain(m *testing.M) { devstack.RunWithSpanner(m, &emulator) }

func shop(t *testing.T, id string) string {
	database, err := emulator.CreateDatabase(t.Context(), id, schema.GoogleSQL,
		"CREATE TABLE Orders (Id INT64, State STRING(MAX), Email STRING(MAX), Doc JSON) PRIMARY KEY (Id)",
		"CREATE TABLE Secrets (Id INT64) PRIMARY KEY (Id)",
		"CREATE CHANGE STREAM Plain FOR ALL",
		"CREATE CHANGE STREAM Whole FOR ALL OPTIONS (value_capture_type = 'NEW_ROW')")
	require.NoError(t, err)
	return database
}

const (
	webhook  = "{type: webhook, url: 'http://127.0.0.1:1'}"
	postgres = "{type: postgres, url: 'postgres://127.0.0.1:1/d'}"
)

func inspect(t *testing.T, database, source, sink string) *Inspection {
	settings, err := pipelinefile.Parse([]byte("source: {database: " + database + ", " + source + "}\nsink: " + sink))
	require.NoError(t, err)
	in, err := Inspect(t.Context(), settings)
	require.NoError(t, err)
	t.Cleanup(in.Source.Close)
	return in
}

func TestAShapeThatDoesNotFitTheSourceRefusesTheStart(t *testing.T) {
	database := shop(t, "shapes")
	for source, want := range map[string]string{
		`stream: Whole, where: {Order: "true"}`: `source.where: stream Whole does not watch "Order"; ` +
			`did you mean "Orders"?`,
		`stream: Whole, where: {Orders: "row.State ="}`: "source.where.Orders: line 1, column 11: Syntax error",
		`stream: Whole, where: {Orders: "row.Stat == 'A'"}`: `line 1, column 4: the ` +
			`stream watches no column "Stat" of Orders; did you mean "State"?`,
		`stream: Whole, where: {Orders: "row.State == 1"}`: "(string, int)",
		`stream: Plain, wholeRows: false, where: {Orders: "row.State == 'A'"}`: "ALTER CHANGE STREAM " +
			"Plain SET OPTIONS (value_capture_type = 'NEW_ROW_AND_OLD_VALUES')",
		`stream: Plain, mask: {Orders: {Mail: redact}}`: `source.mask.Orders: ` +
			`stream Plain does not watch "Mail"; did you mean "Email"?`,
		`stream: Plain, mask: {Orders: {Id: redact}}`:                      "source.mask.Orders.Id: ",
		`stream: Plain, wholeRows: true, mask: {Orders: {Id: hash}}`:       "a row whose key is hashed cannot be read",
		`stream: Plain, mask: {Orders: {Email.host: redact}}`:              "JSON",
		`stream: Whole, when: {Orders: "old.State != 'A'"}`:                "captures no old values",
		`stream: Plain, when: {Orders: "op == 'update' && old.State > 1"}`: "(string, int)",
		`stream: Plain, mask: {Orders: {Doc: hash}}`:                       "use redact",
		`stream: Plain, columns: {Orders: {exclude: Emails}}`:              `did you mean "Email"?`,
	} {
		_, err := inspect(t, database, source, webhook).Origin(t.Context())
		assert.ErrorAs(t, err, new(*InvalidError), source)
		assert.ErrorContains(t, err, want)
	}

	_, err := inspect(t, database, `stream: Whole, mask: {Orders: {Id: hash}}`, postgres).Origin(t.Context())
	require.ErrorContains(t, err, "source.mask.Orders.Id: ")
	_, err = inspect(t, database, `stream: Plain, where: {Orders: "row.State == 'A'"}`, webhook).Origin(t.Context())
	require.NoError(t, err, "what the stream lacks is read")

	in := inspect(t, database, `stream: Plain, where: {Orders: "row.Id > 5"}, mask: {Orders: {Email: hash}}`, webhook)
	require.NoError(t, in.CheckFilters(t.Context(), nil), "a filter on the key works with any stream")
	require.ErrorContains(t, in.CheckMaskKey(), "TIDELINE_SECRET_MASK_KEY")
	t.Setenv("TIDELINE_SECRET_MASK_KEY", "key")
	require.NoError(t, in.CheckMaskKey())

	for _, sink := range []tideline.SinkConfig{
		{Type: "bigquery", Dataset: "projects/p/datasets/d"}, {Type: "kafka", Format: "debezium"},
	} {
		in = inspect(t, database, `stream: Whole, wholeRows: false, where: {Orders: "row.State == 'A'"}`, webhook)
		in.Settings.Sink = sink
		require.ErrorContains(t, in.CheckFilters(t.Context(), nil), "would stay in this sink for ever")
	}
	for sink, warnings := range map[string]int{webhook: 1, postgres: 0} {
		in = inspect(t, database, `stream: Whole, wholeRows: false, where: {Orders: "row.State == 'A'"}`, sink)
		require.NoError(t, in.CheckFilters(t.Context(), nil))
		require.Len(t, in.Warnings, warnings, "of rows that leave the filter unseen")
	}
}

func TestARestartSaysWhatIsGoneAndWhatNeedsABackfill(t *testing.T) {
	database := shop(t, "restart")
	_, err := emulatorClient(t, database).Apply(t.Context(),
		[]*spanner.Mutation{spanner.Insert("Orders", []string{"Id"}, []any{1})})
	require.NoError(t, err)
	const first = "stream: Whole, tables: {include: [Orders, Secrets]}"
	stored := new(metadata.Pipeline)
	stored.Pipeline, stored.Settings = "p", inspect(t, database, first, postgres).Settings
	require.NoError(t, emulator.UpdateDDL(t.Context(), database, "DROP TABLE Secrets"))

	in := inspect(t, database, first+", mask: {Orders: {Email: redact}}", postgres)
	require.NoError(t, in.CheckFilters(t.Context(), stored))
	require.Len(t, in.Warnings, 2)
	require.Contains(t, in.Warnings[0], `names table "Secrets", which stream Whole no longer watches`)
	require.Contains(t, in.Warnings[1], "since source.mask changed; the pipeline begins that by itself")
}

func emulatorClient(t *testing.T, database string) *spanner.Client {
	client, err := emulator.Client(t.Context(), database)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return client
}
