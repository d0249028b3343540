package promises_test

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func TestAReplicaDoesNotGoBackWhenAFrozenWorkerThaws(t *testing.T) {
	testbed.LongIf(t, true)
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		testbed.LongIf(t, b.Settings.Sequencing == tideline.SequencingWorkflow)
		postgres, err := devstack.StartPostgres(t.Context())
		require.NoError(t, err)
		defer postgres.Stop()
		db, err := pgx.Connect(t.Context(), postgres.URL)
		require.NoError(t, err)
		defer db.Close(t.Context())
		stored := func() (n int) {
			_ = db.QueryRow(t.Context(), "SELECT n FROM items WHERE id = 1").Scan(&n) // 0 until there is a table
			return n
		}
		relay := newRelay(t, postgres.Addr)
		tl := timeline("P")
		tl.Commit(tl.At(1), set("P", 1, 1))
		b.Simulate(tl)
		quickFailover(b)
		b.Settings.Sink = tideline.SinkConfig{
			Type:    "postgres",
			URL:     relay.rewrite(postgres.URL),
			Timeout: tideline.Duration(testbed.Patience),
		}
		first := b.StartWorker()
		b.Start()
		b.UntilWatermarkPasses(tl.At(1))

		// The first worker freezes with its write of 2 begun, and not yet at the server.
		held := relay.holdOpenConnections()
		tl.Commit(simulator.Now, set("P", 1, 2))
		b.Until("the write has begun", held.hasData)
		first.Freeze()
		b.StartWorker()
		last := tl.Commit(simulator.Now, set("P", 1, 3))
		b.UntilWatermarkPasses(last)
		require.Equal(t, 3, stored())
		before := untilPartition(b, "P", "is read", func(metadata.Partition) bool { return true })

		held.release()
		first.Thaw()
		b.Until("the server has answered the stale write", held.hasAnswer)
		require.NoError(t, first.Stop())

		require.Equal(t, 3, stored())
		after := untilPartition(b, "P", "is read", func(metadata.Partition) bool { return true })
		require.False(t, after.Watermark.Before(before.Watermark))
	})
}
