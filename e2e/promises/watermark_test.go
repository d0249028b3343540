package promises_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func TestWatermarkWaitsForTheSlowestPartitionAndAdvancesWhenIdle(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("A", "B")
		tl.Commit(tl.At(100), set("A", 1, 1))
		tl.Heartbeat(tl.At(59), "B")
		tl.Commit(tl.At(60), set("B", 2, 1))
		release := b.Simulate(tl).Hold("B", tl.At(60))
		b.StartWorker()
		b.Start()

		untilDelivered(b, 1)
		b.UntilWatermarkPasses(tl.At(59))
		require.False(t, afterRounds(b).Watermark.After(tl.At(60)))

		release()
		b.UntilWatermarkPasses(time.Now())
		b.RequireDeliveredOnce(tl)
	})
}

func TestDeliveryAndWatermarkAreSteadyWithoutHeartbeats(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("P")
		stream := b.Simulate(tl)
		b.Settings.Source.HeartbeatInterval = tideline.Duration(5 * time.Minute) // the longest, so none comes
		b.StartWorker()
		b.Start()
		stopLoad := load(tl, "P", 3)

		for range 3 {
			b.UntilWatermarkPasses(time.Now())
		}
		stopLoad()
		untilDelivered(b, tl.Count())

		b.RequireDeliveredOnce(tl)
		queries := stream.Queries("P")
		require.Len(t, queries, 1, "one query delivers as records come, not at the end of a window")
		require.LessOrEqual(t, queries[0].Records, tl.Count()+1, "at most the heartbeat on catching up")
	})
}

func TestMalformedRecordStopsItsPartitionAndIsNeverSkipped(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("bad", "good")
		tl.Commit(tl.At(1), set("bad", 1, 1))
		tl.Malformed(tl.At(2), "bad")
		tl.Commit(tl.At(3), set("bad", 1, 2), set("good", 2, 1))
		stream := b.Simulate(tl)
		b.StartWorker()
		b.Start()

		untilProblem(b, "partition "+metadata.PartitionID("bad")+": malformed change stream record")
		untilDelivered(b, 2)
		b.Until("the record has been tried again", func() bool { return len(stream.Queries("bad")) >= 3 })

		require.Equal(t, []int{1}, delivered(b, 1))
		require.False(t, afterRounds(b).Watermark.After(tl.At(2)))
	})
}

func TestWhateverStopsProgressShowsInStatusUntilItIsMended(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("P")
		stream := b.Simulate(tl)
		b.StartWorker()
		b.Start()
		b.UntilWatermarkPasses(tl.At(1))
		n := 0
		shows := func(problem string, mend func()) {
			t.Helper()
			n++
			last := tl.Commit(simulator.Now, set("P", 1, n))
			untilProblem(b, problem)
			mend()
			b.UntilStatus("the problem is gone", func(s protocol.Status) bool {
				return s.Watermark.After(last) && !strings.Contains(strings.Join(s.Problems, ""), problem)
			})
		}
		cutWith := func(code codes.Code, message string) {
			stream.Inject(simulator.Fault{
				Kind:      simulator.Cut,
				Partition: "P",
				Code:      code,
				Message:   message,
				Times:     1000,
			})
			stream.Interrupt("P", simulator.Cut)
		}

		cutWith(codes.PermissionDenied, "")
		shows("may not read the stream", stream.Heal)
		cutWith(codes.OutOfRange, "Specified start_timestamp is too far in the past")
		shows("retention has passed", stream.Heal)
		cutWith(codes.OutOfRange, "the query is over its memory limit")
		shows("It says: the query is over its memory limit", func() {
			require.NotContains(t, strings.Join(untilProblem(b, "memory limit").Problems, ""), "delete the pipeline")
			stream.Heal()
		})
		cutWith(codes.Unavailable, "")
		shows("keep ending without progress", stream.Heal)
		shows("check the metadata database",
			b.Simulator.Fail(simulator.Outage{Database: b.Metadata, Code: codes.PermissionDenied}))

		b.RequireDelivered(tl)
	})
}
