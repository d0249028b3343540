package upgrade_test

import (
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// The first release removes a finished partition's row by the time of its last record.
// If that is long before its end, the child of a merge waits for it for ever.
func TestAPipelineThatLostAQuietParentHealsOnUpgrade(t *testing.T) {
	testbed.LongIf(t, true)
	from(t, []origin{
		{release: devstack.FirstRelease, sequencing: tideline.SequencingWorkflow},
		{release: devstack.FirstRelease, sequencing: tideline.SequencingExpress, dear: true},
	}, func(t *testing.T, b *testbed.Bed, released build) {
		const minute = 60
		tl := simulator.New(simulator.Config{Start: time.Now().Add(-2 * time.Hour).Truncate(time.Second)}, "A", "B")
		tl.Commit(tl.At(1*minute), items.Insert("A", item(1, 1)))
		tl.Commit(tl.At(30*minute), items.Insert("B", item(2, 1)))
		tl.Commit(tl.At(59*minute), items.Update("B", item(2, 2)))
		tl.Merge(tl.At(60*minute), "C", "A", "B")
		tl.Commit(tl.At(61*minute), items.Update("C", item(1, 2)), items.Update("C", item(2, 3)))
		finishB := b.Simulate(tl).Hold("B", tl.At(58*minute))
		b.EndAt(tl.Last())

		old := released.startWorker(b)
		b.Start()
		b.UntilStatus("the watermark has left A behind", func(s protocol.Status) bool {
			return s.Watermark.After(tl.At(20 * minute))
		})
		db, err := b.Spanner.Client(t.Context(), b.Metadata)
		require.NoError(t, err)
		defer db.Close()
		b.Until("A's row is gone", func() bool { return !slices.Contains(storedTokens(b, db), "A") })
		finishB()
		stuck := b.UntilStatus("only C is left", func(s protocol.Status) bool {
			return s.Partitions.Waiting+s.Partitions.Running == 1 && s.QueuedChanges == 0 && len(b.Sink.Changes()) == 3
		})
		b.UntilStatus("three rounds have passed", func(s protocol.Status) bool {
			return s.At.Sub(stuck.At) > 3*time.Second
		})
		require.Len(t, b.Sink.Changes(), 3, "the release is stuck")

		upgrade(b, old)
		b.Complete()
		b.RequireDeliveredOnce(tl)
	})
}

// storedTokens reads the release's table, which today's store may not.
func storedTokens(b *testbed.Bed, db *spanner.Client) (tokens []string) {
	rows := db.Single().Query(b.T.Context(), spanner.NewStatement("SELECT PartitionToken FROM TidelinePartitions"))
	require.NoError(b.T, rows.Do(func(row *spanner.Row) error {
		var token spanner.NullString
		err := row.Columns(&token)
		tokens = append(tokens, token.StringVal)
		return err
	}))
	return tokens
}
