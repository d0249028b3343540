package production_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// shardActivities returns the IDs of those that the shards' workflows wait for.
func shardActivities(b *testbed.Bed) (ids []string) {
	for shard := range int64(protocol.DefaultShards) {
		run, err := b.Client.DescribeWorkflow(b.T.Context(), protocol.ShardWorkflowID(b.Name, shard), "")
		if err != nil { // the shard has had no partition
			continue
		}
		for _, activity := range run.RawResponse.GetPendingActivities() {
			ids = append(ids, fmt.Sprint(shard, "/", activity.GetActivityId()))
		}
	}
	return ids
}

func TestAWorkerThatTheMetadataDatabaseRefusesIsNotReadyAndIsPassedOver(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, "")
	timeline, stream := simulate(b, simulator.Workload{Partitions: 8, Backlog: 40, Keys: 10})
	goOn := stream.Hold(simulator.AnyPartition, timeline.At(30))
	b.EndAt(timeline.Last())
	front := b.ThroughFrontEnd()
	b.StartWorker()
	b.Start()
	b.Until("changes arrive", func() bool { return len(b.Sink.Changes()) > 0 })

	const stranger = "stranger@tideline.iam.gserviceaccount.com"
	key, err := front.NewKey(stranger)
	require.NoError(t, err)
	probe := startProbedWorker(b, key)
	b.Until("the worker says why it is not ready", func() bool {
		ready, reason := probe()
		require.False(t, ready)
		return strings.Contains(reason, "cannot read the metadata") && strings.Contains(reason, "PermissionDenied")
	})
	b.Until("status names it", func() bool {
		return strings.Contains(succeed(b, "status", b.Name), "takes no part")
	})
	status := b.UntilStatus("the detector's passes go on", func(s protocol.Status) bool {
		return slices.ContainsFunc(s.Notices, func(n string) bool { return strings.Contains(n, "takes no part") })
	})
	require.True(t, status.Healthy, status.Problems)

	// No shard is given up for it again, though workers look for peers every 2 s.
	before, began := shardActivities(b), time.Now()
	require.NotEmpty(t, before)
	b.UntilStatus("some seconds have gone by", func(s protocol.Status) bool { return s.At.Sub(began) > 5*time.Second })
	require.NotEmpty(t, shardActivities(b))
	require.Subset(t, before, shardActivities(b), "only shards with no partition close")

	for _, binding := range frontend.Guide(b.Source, b.Metadata) {
		binding.Principal = stranger
		front.Grant(binding)
	}
	b.Until("the worker is ready", func() bool {
		ready, _ := probe()
		return ready
	})
	goOn()
	b.Complete()
	b.RequireDelivered(timeline)
}
