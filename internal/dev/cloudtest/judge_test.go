package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// update returns one change of an account, as written and as delivered. Account 2 ends a transaction.
func update(t *testing.T, account int, second int64) (audit.Event, tideline.Change) {
	change := tideline.Change{
		Table: accountsTable, Op: tideline.Update, CommitTime: time.Unix(second, 0),
		Key: tideline.Key{{Column: tideline.Column{Name: "id"}, Value: fmt.Appendf(nil, `"%d"`, account)}},
		New: fmt.Appendf(nil, `{"balance":"%d"}`, second),
	}
	change.Transaction.Last = account == 2
	event, err := audit.EventOf(change)
	require.NoError(t, err)
	return event, change
}

func requireVerdict(t *testing.T, want string, err error) {
	t.Helper()
	if want == "" {
		require.NoError(t, err)
	} else {
		require.ErrorContains(t, err, want)
	}
}

func TestChangesOutOfOrderAndTornTransactionsFail(t *testing.T) {
	ledger, c := make([]audit.Event, 4), make([]tideline.Change, 4)
	for i := range ledger {
		ledger[i], c[i] = update(t, 1+i%2, int64(1+i/2))
	}
	for name, test := range map[string]struct {
		writes            [][]tideline.Change
		changes, asAWhole string
	}{
		"whole, with a repeat": {[][]tideline.Change{c[:2], c}, "", ""},
		"torn":                 {[][]tideline.Change{c[:1], c[1:]}, "", "torn or out of order"},
		"swapped":              {[][]tideline.Change{c[2:], c[:2]}, "2 reordered", "came after a later one"},
		"one is missing":       {[][]tideline.Change{c[2:]}, "2 changes were lost", "2 changes were lost"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := judgeChanges(ledger, slices.Concat(test.writes...))
			requireVerdict(t, test.changes, err)
			_, err = judgeTransactions(ledger, test.writes)
			requireVerdict(t, test.asAWhole, err)
		})
	}
}

func TestAReplicaMustBeSeenToChangeAndAlwaysAddUp(t *testing.T) {
	require.NoError(t, judgeStates(audit.Findings{States: 2}))
	require.ErrorContains(t, judgeStates(audit.Findings{States: 1}), "never seen to change")
	require.ErrorContains(t, judgeStates(audit.Findings{States: 9, Torn: []string{"off by 5"}}), "off by 5")
}

func TestAnyDifferenceInRowsFails(t *testing.T) {
	want := audit.Rows{"a": {"balance": "1"}}
	require.NoError(t, judgeRows(want, audit.Rows{"a": {"balance": "1"}}))
	require.ErrorContains(t, judgeRows(want, audit.Rows{}), "a is missing")
	require.ErrorContains(t, judgeRows(want, audit.Rows{"a": {"balance": "2"}}), "balance:2")
	require.ErrorContains(t, judgeRows(want, audit.Rows{"a": {"balance": "1"}, "b": {}}), "b is not in the bank")

	row, _ := update(t, 1, 1)
	_, err := rowsOf([]audit.Event{row, row})
	require.ErrorContains(t, err, "accounts 1 is there twice")
}

func TestVerifyMustFindJustWhatWasPlanted(t *testing.T) {
	const clean, damaged = `{"rows":600}`, `{"findings":[{"kind":"extra",` +
		`"table":"archive","key":{"id":"7"}}],"rows":600}`
	planted := []string{`extra archive {"id":"7"}`}
	rowsDiffer := exec.Command("sh", "-c", "exit 3").Run()
	for name, test := range map[string]struct {
		planted []string
		output  string
		exit    error
		want    string
	}{
		"a good copy":      {nil, clean, nil, ""},
		"a damaged copy":   {planted, damaged, rowsDiffer, ""},
		"a false report":   {nil, damaged, rowsDiffer, "found 1 differences"},
		"a missed row":     {planted, clean, nil, "found 0 differences"},
		"a wrong exit":     {planted, damaged, nil, "exit code"},
		"nothing compared": {nil, `{"rows":0}`, nil, "only 0 rows"},
		"it failed":        {nil, clean, errors.New("no such pipeline"), "no such pipeline"},
	} {
		t.Run(name, func(t *testing.T) {
			requireVerdict(t, test.want, judgeVerify(test.planted, []byte(test.output), test.exit))
		})
	}
}

func TestAPipelineThatIsStuckFailsWithItsProblem(t *testing.T) {
	stuck := protocol.Status{Pipeline: "p", State: protocol.Running, Problems: []string{"the sink is down"}}
	impatient := &trial{settings: settings{patience: time.Millisecond}}
	err := impatient.patiently(t.Context(), func(ctx context.Context) error {
		return impatient.until(ctx, "it catches up", func(context.Context) error { return caughtUp(stuck, time.Now()) })
	})
	require.ErrorContains(t, err, "gave up after 1ms (PATIENCE) waiting until it catches up")
	require.ErrorContains(t, err, "the sink is down")
}

func TestAnyFailureGivesANonZeroExit(t *testing.T) {
	failure := errors.New("no")
	require.Equal(t, exitPassed, report{results: []result{{}}}.exitCode())
	require.Equal(t, exitFailed, report{results: []result{{}, {err: failure}}}.exitCode())
	require.Equal(t, exitFailed, report{results: []result{{}}, left: []error{failure}}.exitCode())
	require.Equal(t, exitFailed, report{ended: failure}.exitCode())
	require.Equal(t, exitInterrupted, report{ended: errInterrupted}.exitCode())
}
