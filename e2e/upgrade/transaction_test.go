package upgrade_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

var skipAdvice = regexp.MustCompile("`tideline transaction skip \\S+ (\\S+)`")

// untilStopped returns the transaction at which delivery has stopped, once that is not the one given.
func untilStopped(b *testbed.Bed, past string) (id string) {
	b.T.Helper()
	b.UntilStatus("delivery stops at a transaction", func(s protocol.Status) bool {
		for _, id = range captures(skipAdvice, strings.Join(s.Problems, "\n")) {
			if id != past {
				return true
			}
		}
		return false
	})
	return id
}

func TestAStoppedTransactionGoesOnWholeAfterAnUpgrade(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingTransaction)
	// Each transaction changes two items, in two partitions until they merge.
	const size = 2
	tl := simulator.New(simulator.Config{}, "A", "B")
	tl.Commit(tl.At(1), items.Insert("A", item(1, 1)), items.Insert("B", item(2, 1)))
	tl.Commit(tl.At(2), items.Insert("A", item(3, 1)), items.Insert("B", item(4, 1))) // skipped
	tl.Commit(tl.At(3), items.Update("A", item(1, 2)), items.Insert("B", item(5, 1))) // stopped
	tl.Commit(tl.At(4), items.Update("A", item(1, 3)), items.Update("B", item(2, 2)))
	tl.Merge(tl.At(5), "C", "A", "B")
	tl.Commit(tl.At(6), items.Update("C", item(1, 4), item(5, 2)))
	b.Simulate(tl)
	b.EndAt(tl.Last())
	b.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool { return isItem(4)(c) || isItem(5)(c) })

	old := release.startWorker(b)
	b.Start()
	skipped := untilStopped(b, "")
	release.order(b, "transaction", "skip", b.Name, skipped)
	stopped := untilStopped(b, skipped)

	upgrade(b, old)
	var mended, tried atomic.Bool
	b.Sink.SetRule(func(_ context.Context, changes []tideline.Change) int {
		tried.Store(true)
		sizes := make(map[string]int)
		for _, c := range changes {
			sizes[c.Transaction.ID]++
		}
		for id, n := range sizes {
			assert.Equal(t, size, n, "the changes of transaction %s in one write", id)
		}
		if !mended.Load() && slices.ContainsFunc(changes, isItem(5)) {
			return http.StatusUnprocessableEntity
		}
		return http.StatusOK
	})
	b.Until("today's workers try the sink", tried.Load)
	require.Equal(t, stopped, untilStopped(b, ""))
	require.Len(t, b.Sink.Changes(), size, "nothing has passed the stopped transaction")
	mended.Store(true)
	require.EqualValues(t, size, b.Complete().DeadLetters)

	delivered := b.Sink.Changes()
	byCommit := func(a, b tideline.Change) int { return a.CommitTime.Compare(b.CommitTime) }
	require.True(t, slices.IsSortedFunc(delivered, byCommit))
	audit := testbed.NewAudit(tl.Changes(), slices.Concat(delivered, deadLetters(b)))
	require.Empty(t, audit.Faults())
	require.Zero(t, audit.Repeats)
}

// deadLetters returns the changes that today's command finds set aside.
func deadLetters(b *testbed.Bed) (changes []tideline.Change) {
	b.T.Helper()
	for _, id := range leaves(b.T, today.order(b, "dead-letters", b.Name, "--json"))["[].id"] {
		var letter struct{ Change tideline.Change }
		shown := today.order(b, "dead-letters", "show", b.Name, fmt.Sprint(id), "--json")
		require.NoError(b.T, json.Unmarshal([]byte(shown), &letter))
		changes = append(changes, letter.Change)
	}
	return changes
}
