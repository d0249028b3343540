package audit

import (
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

// CheckTransactions describes each write that does not hold whole transactions,
// and each transaction that first arrives after a later one. Repeats are allowed,
// and a snapshot's rows are passed over. It knows a transaction by its time and
// rows, so the truth need not have the stream's IDs.
func CheckTransactions(truth []simulator.Change, writes [][]tideline.Change) (faults []string) {
	type touch struct {
		at  int64
		key string
	}
	transactionOf, size := map[touch]string{}, map[string]int{}
	for _, c := range truth {
		transactionOf[touch{c.Commit.UnixNano(), c.Key()}] = c.Transaction
		size[c.Transaction]++
	}
	trueID := func(c tideline.Change) string {
		return transactionOf[touch{c.CommitTime.UnixNano(), c.Table + c.Key.String()}]
	}
	var latest time.Time
	seen := map[string]bool{}
	for _, changes := range writes {
		changes = slices.DeleteFunc(slices.Clone(changes), func(c tideline.Change) bool { return c.Snapshot })
		for len(changes) > 0 {
			first := changes[0]
			id := trueID(changes[0])
			n := 1
			for n < len(changes) && trueID(changes[n]) == id {
				n++
			}
			name := "the transaction of " + first.CommitTime.Format(time.RFC3339Nano)
			switch {
			case n != size[id]:
				faults = append(faults,
					fmt.Sprintf("a write has %d changes in a row of %s, which has %d", n, name, size[id]))
			case slices.IndexFunc(changes, func(c tideline.Change) bool { return c.Transaction.Last }) != n-1:
				faults = append(faults, "the end of "+name+" is not the change that is marked as the last")
			case !seen[id] && first.CommitTime.Before(latest):
				faults = append(faults, name+" came after a later one")
			}
			seen[id] = true
			if first.CommitTime.After(latest) {
				latest = first.CommitTime
			}
			changes = changes[n:]
		}
	}
	return faults
}
