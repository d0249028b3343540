package audit_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

func TestBooksAreWrongWithHalfATransferOrAnOrphan(t *testing.T) {
	rows := audit.Rows{}
	require.NoError(t, audit.CheckBooks(rows))
	rows.Add("accounts", simulator.Row{"id": "1", "balance": fmt.Sprint(simulator.BankTotal - 5)})
	require.ErrorContains(t, audit.CheckBooks(rows), "add up")
	rows.Add("accounts", simulator.Row{"id": "2", "balance": "5"})
	rows.Add("transfers", simulator.Row{"id": "1", "payee": "2", "amount": "5"})
	require.NoError(t, audit.CheckBooks(rows))
	rows.Add("transfers", simulator.Row{"id": "2", "payee": "3", "amount": "0"})
	require.ErrorContains(t, audit.CheckBooks(rows), "account 3")
}

func TestWritesMustHoldWholeTransactionsInCommitOrder(t *testing.T) {
	tl := simulator.New(simulator.Config{}, "A")
	for second := range 2 {
		tl.Commit(tl.At(float64(second)),
			simulator.Accounts.Insert("A", simulator.Row{"id": 2 * second}, simulator.Row{"id": 2*second + 1}))
	}
	truth := tl.Changes()
	check := func(numbers ...[]int) []string {
		writes := make([][]tideline.Change, len(numbers))
		for i, write := range numbers {
			for _, n := range write {
				writes[i] = append(writes[i], tideline.Change{
					Table:      "accounts",
					Key:        tideline.Key{{Column: tideline.Column{Name: "id"}, Value: fmt.Appendf(nil, `"%d"`, n)}},
					CommitTime: truth[n].Commit, Transaction: tideline.Transaction{Last: n%2 == 1},
				})
			}
		}
		return audit.CheckTransactions(truth, writes)
	}
	require.Empty(t, check([]int{0, 1, 2, 3}, []int{0, 1}))
	require.Contains(t, check([]int{0, 1, 2}, []int{3})[0], "1 changes in a row")
	require.Contains(t, check([]int{0, 2, 1, 3})[0], "1 changes in a row")
	require.Contains(t, check([]int{1, 0})[0], "marked as the last")
	require.Contains(t, check([]int{2, 3}, []int{0, 1})[0], "after a later one")
}
