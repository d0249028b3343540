package production_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

func TestThreeWorkersDeliverAStreamWithDefaultSettings(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, "")
	workload := simulator.Mixed(simulator.Config{}, 1)
	workload.Backlog = 60
	workload.Keys = 6
	workload.Reshapes = 2
	timeline, _ := simulate(b, workload)
	b.EndAt(timeline.Last())
	front := b.ThroughFrontEnd()
	key, err := front.NewKey(frontend.Principal)
	require.NoError(t, err)
	b.StartWorker()
	b.StartWorker()
	b.StartWorker(key)

	succeed(b, "apply", b.File())
	b.Complete()
	b.RequireDeliveredOnce(timeline)
	require.Empty(t, refusals(front))
	require.Len(t, front.Operations(b.Metadata), 1, "the first start creates the metadata database, once")
}

func TestManyLivePartitionsOutlastGoAwayAndTheirTokens(t *testing.T) {
	t.Parallel()
	const partitions = 130
	b := testbed.New(t, tideline.SequencingExpress)
	timeline, stream := simulate(b, simulator.Workload{
		Seed: 2, Partitions: partitions, Backlog: 900, Keys: 400, Span: 30 * time.Second,
	})
	release := stream.Hold(simulator.AnyPartition, timeline.At(15))
	front := b.ThroughFrontEndWith(frontend.Options{TokenLife: tokenLife})
	b.StartWorker()
	b.Start()
	allAreRead := func() bool {
		open, _ := openQueries(b)
		return open >= partitions
	}
	b.Until("every partition has a query, and changes arrive", func() bool {
		return allAreRead() && len(b.Sink.Changes()) > 0
	})
	_, connections := openQueries(b)
	require.Greater(t, len(connections), 1)

	issued, _ := front.Tokens()
	b.Until("the tokens that those queries began with have expired", func() bool {
		now, valid := front.Tokens()
		return now-valid >= issued
	})
	front.GoAway()
	release()
	b.UntilWatermarkPasses(timeline.Last())
	b.RequireDeliveredOnce(timeline)
	b.Until("every partition has a query again", allAreRead)
	_, later := openQueries(b)
	for connection := range later {
		require.NotContains(t, connections, connection)
	}
}

func TestALiveStreamArrivesThoughConnectionsAreShortLived(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, tideline.SequencingTransaction)
	workload := simulator.Mixed(simulator.Config{Dialect: simulator.PostgreSQL, Mutable: true}, 3)
	workload.Backlog = 50
	workload.Live = 100
	workload.Rate = 20
	workload.Lead = 2 * time.Second
	timeline, _ := simulate(b, workload)
	b.Settings.Source.HeartbeatInterval = tideline.Duration(time.Second)
	front := b.ThroughFrontEndWith(frontend.Options{ConnectionAge: 2 * time.Second})
	b.StartWorker()
	b.StartWorker()
	b.Start()
	seen := map[string]bool{}
	b.Until("the stream has been read over several connections", func() bool {
		_, connections := openQueries(b)
		for connection := range connections {
			seen[connection] = true
		}
		return len(seen) >= 4
	})
	b.UntilWatermarkPasses(timeline.Last())
	b.RequireDelivered(timeline)
	require.Empty(t, refusals(front))
}

func TestTheFlagNamesTheEndpointForTheWorkerAndTheCommand(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	timeline, _ := simulate(b, simulator.Workload{Backlog: 10})
	b.EndAt(timeline.Last())
	front := b.ThroughFrontEnd()
	// The simulator is on loopback, and speaks no TLS.
	overridden := "TIDELINE_SPANNER_ENDPOINT=" + b.Simulator.Addr
	path, err := testbed.Binary(t.Context(), "./worker")
	require.NoError(t, err)
	b.StartProgramWith(path, []string{"--spanner-endpoint", front.Addr}, overridden)

	_, err = b.TidelineWith([]string{overridden}, "start", b.File(), "--spanner-endpoint", front.Addr)
	require.NoError(t, err)
	b.Complete()
	b.RequireDeliveredOnce(timeline)

	_, err = b.Tideline("list", "--spanner-endpoint", "https://"+front.Addr)
	require.ErrorContains(t, err, "exit status 2")
	require.ErrorContains(t, err, "takes no scheme or path")
	b.StartWorker("TIDELINE_SPANNER_ENDPOINT=127.0.0.1:none")
	b.Until("a worker refuses a bad endpoint", func() bool { return strings.Contains(b.WorkerLogs(), "no valid port") })
}
