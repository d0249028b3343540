package cli_test

import (
	"net/http"
	"strings"
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestQueuedChangesObeyTheFiltersOfARestart(t *testing.T) {
	testbed.LongIf(t, true)
	o := newOperator(t)
	cards := simulator.NewTable("cards", simulator.Key("shop", simulator.String), simulator.Key("id", simulator.Int64),
		simulator.Col("n", simulator.Int64), simulator.Col("pin", simulator.String))
	tl := timeline("A")
	tl.Commit(tl.At(1), items.Insert("A", item(1, 1)),
		cards.Insert("A", row{"shop": "north", "id": 2, "n": 1, "pin": "secret 1"}))
	tl.Commit(tl.At(2), cards.Update("A", row{"shop": "north", "id": 2, "n": 2, "pin": "secret 2"}))
	o.Simulate(tl)
	o.Sink.Refuse(http.StatusUnprocessableEntity, func(tideline.Change) bool { return true })
	o.startWorker()
	o.run(ok, "start", o.File())
	o.untilStatus("both keys are held", func(s status) bool { return s.HeldKeys == 2 && s.QueuedChanges == 3 })
	o.run(ok, "stop", o.Name)

	o.refuse()
	o.Settings.Source.Tables.Exclude = []string{"items"}
	o.Settings.Source.Columns = map[string]tideline.Filter{"cards": {Exclude: []string{"pim"}}}
	require.Contains(t, o.run(badInput, "start", o.File()), `did you mean "pin"`)
	o.Settings.Source.Columns["cards"].Exclude[0] = "PIN"
	o.run(ok, "start", o.File())
	o.untilStatus("the queues are empty", func(s status) bool { return s.QueuedChanges == 0 })

	require.Equal(t, []string{"2/1", "2/2"}, o.delivered("2"))
	for _, change := range o.Sink.Changes() {
		require.Equal(t, "cards", change.Table)
		require.NotRegexp(t, "pin|secret", string(change.AppendJSON(nil)))
	}
	letters := runJSON[[]letter](o, ok, "dead-letters", "list", o.Name)
	require.Len(t, letters, 1)
	require.Contains(t, letters[0].Error, "excludes its table")
}

func TestRenamesAreHeldAgainstTheSourceAndTheLastStart(t *testing.T) {
	testbed.LongIf(t, true)
	o := newOperator(t)
	db := o.CreateSource(schema.GoogleSQL, "CREATE TABLE items (id INT64) PRIMARY KEY (id)",
		"CREATE TABLE old (id INT64) PRIMARY KEY (id)",
		"CREATE CHANGE STREAM changes FOR ALL")
	_, err := db.Apply(t.Context(), []*spanner.Mutation{spanner.Insert("old", []string{"id"}, []any{1})})
	require.NoError(t, err)
	o.startWorker()
	start := func(code int, from, to string) string {
		o.Settings.Sink = tideline.SinkConfig{
			Type:     "spanner",
			Database: o.Database("target"),
			Rename:   map[string]string{from: to},
		}
		return o.run(code, "start", o.File())
	}
	require.Contains(t, start(badInput, "itemz", "goods"), `did you mean "items"`)
	require.Contains(t, start(badInput, "old", "items"), "overwrite each other")

	listed := func() bool { return strings.Contains(o.run(ok, "list"), "\n"+o.Name+" ") }
	o.Until("the failed start is listed", listed)
	require.Contains(t, o.run(ok, "delete", o.Name), "never begun")
	o.Until("it is gone", func() bool { return !listed() })

	o.Settings.Source.Tables.Exclude = []string{"items"}
	require.NotContains(t, start(ok, "old", "items"), "Warning")
	o.run(ok, "stop", o.Name)
	o.Settings.Source.Snapshot = true
	output := start(ok, "old", "goods")
	require.Contains(t, output, "Warning: source.snapshot is ignored")
	require.Contains(t, output, "Warning: table old needs a backfill, since sink.rename changed")
}
