package sick_test

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// tableRows is more than the default of limits.heldKeys.
const tableRows = 300

// holdItems has the sink refuse a whole table, and requires that the table is
// held as one thing while another flows.
func (w *ward) holdItems() {
	w.T.Helper()
	w.Sink.Refuse(http.StatusUnprocessableEntity, isOf(items))
	w.commit(items, 1, tableRows, 1)
	w.commit(items, 1, 10, 2)
	w.commit(orders, 1, 1, 1)
	w.open()
	w.untilDelivered(1)

	r := w.untilReport("the table is held", func(r report) bool {
		return len(r.HeldTables) > 0 && r.QueuedChanges == tableRows+10
	})
	require.False(w.T, r.Healthy)
	require.Len(w.T, r.HeldTables, 1)
	require.Equal(w.T, items.Name, r.HeldTables[0].Table)
	require.Contains(w.T, r.HeldTables[0].Hint, "422")
	require.Less(w.T, len(w.keyWorkflows()), tableRows/2)
}

func TestRefusedTableIsHeldAsOneThingThroughARestartUntilTheSinkTakesIt(t *testing.T) {
	w := inExpress(t, 1)
	w.holdItems()

	w.Stop()
	w.commit(items, 1, 10, 3)
	w.commit(orders, 1, 1, 2)
	w.Start()
	w.untilDelivered(2)
	w.untilReport("the table is still held", func(r report) bool {
		return len(r.HeldTables) == 1 && r.QueuedChanges == tableRows+20
	})

	before := w.Sink.Requests()
	w.Sink.SetRule(nil)
	w.requireAllDelivered()
	require.Less(t, w.Sink.Requests()-before, tableRows/2, "requests that drained the table")
	w.untilReport("it is healthy", func(r report) bool { return r.Healthy && len(r.HeldTables) == 0 })
}

func TestRefusedTableDelaysNoOtherUnderWorkflowAndOneCommandReleasesIt(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	w := newWard(testbed.New(t, tideline.SequencingWorkflow), 1)
	w.holdItems()

	w.Sink.SetRule(nil)
	output, code := w.tideline("keys", "retry", w.Name, "--table", items.Name)
	require.Zero(t, code, "%s", output)
	w.Until("the table flows", func() bool { return w.delivered(isOf(items)) > 0 })

	// A workflow for each of the other rows would show nothing more.
	w.Settings.Sequencing = tideline.SequencingExpress
	w.restartMended()
}

func TestSinkThatRefusesEverythingDoesNotHaveTheStreamBuried(t *testing.T) {
	testbed.LongIf(t, true)
	const rows, mostBuried = 60, 25
	w := inExpress(t, 1)
	w.Settings.OnBadChange = tideline.DeadLetter
	w.Sink.Refuse(http.StatusBadRequest, anyChange)
	w.commit(items, 1, rows, 1)
	w.open()

	w.UntilStatus("burying has stopped", func(s protocol.Status) bool {
		return len(s.Problems) > 0 || s.DeadLetters > mostBuried
	})
	require.LessOrEqual(t, w.afterRounds().DeadLetters, int64(mostBuried))
	w.untilProblem("400")

	w.Sink.SetRule(nil)
	w.UntilWatermarkPasses(w.timeline.Last())
	buried := int(w.afterRounds().DeadLetters)
	require.LessOrEqual(t, buried, mostBuried)
	audit := testbed.NewAudit(w.timeline.Changes(), w.Sink.Changes())
	require.Len(t, audit.Lost, buried, "each change is delivered or a dead letter")
	require.Empty(t, audit.Wrong)
}

func TestCheckWarnsOfAWebhookThatRefusesEverything(t *testing.T) {
	w := inExpress(t, 1)
	receiver := httptest.NewServer(http.HandlerFunc(func(response http.ResponseWriter, _ *http.Request) {
		http.Error(response, "wrong signature", http.StatusBadRequest)
	}))
	defer receiver.Close()
	w.Settings.Sink.URL = receiver.URL
	file, err := json.Marshal(w.Settings)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(w.Dir, "pipeline.json"), file, 0o600))

	output, _ := w.tideline("check", "pipeline.json", "--json")

	type check struct{ Check, Result, Detail string }
	var result struct{ Checks []check }
	require.NoError(t, json.Unmarshal(output, &result))
	i := slices.IndexFunc(result.Checks, func(c check) bool { return c.Check == "sink" && c.Result == "warning" })
	require.NotEqual(t, -1, i, "%s", output)
	require.Contains(t, result.Checks[i].Detail, "400")
}

const sickKeys, allKeys = 120, 360

// refuseManyKeys has the sink refuse every third row of a table.
func (w *ward) refuseManyKeys() {
	w.T.Helper()
	w.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool {
		return idOf(c)%(allKeys/sickKeys) == 0
	})
	w.commit(items, 1, allKeys, 1)
	w.open()
	w.untilDelivered(allKeys - sickKeys)
}

func TestManyHeldKeysAreReleasedInBulk(t *testing.T) {
	testbed.LongIf(t, true)
	w := inExpress(t, 1)
	w.refuseManyKeys()
	w.commit(items, 1, allKeys, 2)
	w.UntilStatus("the keys are held", func(s protocol.Status) bool {
		return s.HeldKeys == sickKeys && s.QueuedChanges == 2*sickKeys
	})
	w.untilDelivered(2 * (allKeys - sickKeys))

	before := w.Sink.Requests()
	w.Sink.SetRule(nil)
	output, code := w.tideline("keys", "retry", w.Name, "--all")
	require.Zero(t, code, "%s", output)

	w.requireAllDelivered()
	require.Less(t, w.Sink.Requests()-before, sickKeys/2, "requests that drained the keys")
}

func TestManyBadChangesAreBuriedInBulk(t *testing.T) {
	w := inExpress(t, 1)
	w.Settings.OnBadChange = tideline.DeadLetter
	w.refuseManyKeys()

	w.UntilStatus("they are buried", func(s protocol.Status) bool {
		return s.DeadLetters == sickKeys && s.QueuedChanges == 0
	})

	require.Less(t, len(w.keyWorkflows()), sickKeys/4)
	audit := testbed.NewAudit(w.timeline.Changes(), w.Sink.Changes())
	require.Len(t, audit.Lost, sickKeys, "only the refused changes are missing")
	require.Empty(t, audit.Wrong)
	require.Zero(t, audit.Repeats)
}
