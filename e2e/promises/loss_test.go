package promises_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// Each partition has a fault of its own, so that one pipeline stages them all.
func TestNothingIsLostWhenAQueryEndsBeforeItsPartition(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("window", "split", "ok", "cancelled", "tied", "silent")
		tl.Heartbeat(tl.At(120), "window")
		tl.Commit(tl.At(121), set("window", 1, 1))
		tl.Heartbeat(tl.At(40), "split")
		tl.Split(tl.At(50), "split", "left", "right")
		tl.Commit(tl.At(60), set("left", 2, 1), set("right", 3, 1))
		for n := 1; n <= 5; n++ {
			tl.Commit(tl.At(float64(n)), set("ok", 4, n))
			tl.Commit(tl.At(float64(n)), set("cancelled", 5, n))
			tl.Commit(tl.At(7), set("tied", 10+n, 1))
		}
		tl.Commit(tl.At(9), set("silent", 6, 1))
		stream := b.Simulate(tl)
		stream.Inject(
			// the first is the start's probe
			simulator.Fault{Kind: simulator.CloseOK, Partition: simulator.Root, Skip: 1},
			simulator.Fault{Kind: simulator.CloseOK, Partition: "window", After: 1},
			simulator.Fault{Kind: simulator.CloseOK, Partition: "split", After: 1},
			simulator.Fault{Kind: simulator.CloseOK, Partition: "ok", After: 2},
			simulator.Fault{Kind: simulator.CloseCancelled, Partition: "cancelled", After: 2},
			simulator.Fault{Kind: simulator.Cut, Partition: "tied", After: 2, MidRecord: true},
			simulator.Fault{Kind: simulator.Silent, Partition: "silent"},
		)
		b.StartWorker()
		b.Start()

		untilDelivered(b, tl.Count())
		b.UntilWatermarkPasses(tl.Last())

		b.RequireDeliveredOnce(tl)
		for _, token := range []string{"window", "split", "ok", "cancelled", "tied", "silent"} {
			queries := stream.Queries(token)
			require.NotEmpty(t, queries[0].Fault, token)
			require.Len(t, queries, 2, token)
		}
		require.Equal(t, tl.At(40).UTC(), stream.Queries("split")[1].Start.UTC())
		require.Equal(t, tl.At(7).UTC(), stream.Queries("tied")[1].Start.UTC())
	})
}

func TestPipelineCompletesAtItsEndAndGoesOnToALaterOne(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("quiet", "edge", "early")
		tl.Commit(tl.At(90), set("quiet", 1, 1))
		tl.Commit(tl.At(100), set("edge", 2, 1))
		tl.Commit(tl.At(100).Add(time.Microsecond), set("edge", 2, 2))
		tl.Commit(tl.At(10), set("early", 3, 1))
		tl.Commit(tl.At(20), set("early", 3, 2))
		tl.Split(tl.At(110), "early", "late")
		tl.Commit(tl.At(120), set("late", 3, 3))
		stream := b.Simulate(tl)
		stream.Inject(simulator.Fault{Kind: simulator.CloseOK, Partition: "early", After: 1, Times: 3})
		b.EndAt(tl.At(100))

		summary := b.Run()

		require.Len(t, b.Sink.Changes(), 4)
		require.Equal(t, []int{1}, delivered(b, 2), "the end is inclusive")
		require.Empty(t, stream.Queries("late"))
		require.Equal(t,
			protocol.Summary{Pipeline: b.Name, Watermark: tl.At(100).Add(1).UTC(), Partitions: 4, Changes: 4}, summary)

		b.EndAt(tl.Last())
		b.Start()
		require.EqualValues(t, 6, b.Complete().Changes)
		b.RequireDeliveredOnce(tl)
	})
}

func TestNothingIsLostWhenAWorkerDiesAfterALaterWriteOvertookAnEarlier(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("later", "tied")
		stream := b.Simulate(tl)
		quickFailover(b)
		var hanging atomic.Int32
		b.Sink.SetRule(func(ctx context.Context, changes []tideline.Change) int {
			if slices.ContainsFunc(changes, is(1, 1)) || slices.ContainsFunc(changes, is(3, 1)) {
				hanging.Add(1)
				<-ctx.Done()
				return http.StatusServiceUnavailable
			}
			return http.StatusOK
		})
		tl.Commit(tl.At(10), set("later", 1, 1))
		tl.Commit(tl.At(20), set("later", 2, 1))
		tl.Commit(tl.At(10), set("tied", 3, 1))
		tl.Commit(tl.At(10), set("tied", 4, 1))
		stream.Slow(simulator.AnyPartition, 300*time.Millisecond) // so that each gets a write of its own
		worker := b.StartWorker()
		b.Start()
		b.Until("the earlier writes hang", func() bool { return hanging.Load() >= 2 })
		untilDelivered(b, 2)
		require.False(t, afterRounds(b).Watermark.After(tl.At(10)))

		worker.Kill()
		b.Sink.SetRule(nil)
		b.StartWorker()

		b.UntilWatermarkPasses(tl.Last())
		b.RequireDelivered(tl)
	})
}

func TestNothingIsLostWhenTheDetectorDiesBetweenClaimAndStart(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("P")
		stream := b.Simulate(tl)
		b.StartWorker()
		b.Start()
		b.UntilWatermarkPasses(tl.At(1))
		b.Stop()
		tl.Split(simulator.Now, "P", "C")
		b.EndAt(tl.Commit(simulator.Now, set("C", 1, 1)))

		// What a reader and a dying detector would have left behind.
		ctx, store := t.Context(), b.Store()
		pipeline, err := store.Pipeline(ctx, b.Name)
		require.NoError(t, err)
		p := storedPartition(b, "P")
		shard, err := store.LeaseShard(ctx, pipeline, p.Shard.Int64, "a worker")
		require.NoError(t, err)
		split := tl.Partitions()[1].Start
		_, err = store.Checkpoint(ctx, pipeline, []metadata.Checkpoint{{
			PartitionID: p.ID, Shard: shard.Number, Position: p.Position(), Finish: true, EndedAt: split,
			Announce: []metadata.Announcement{{Token: "C", Parents: []string{"P"}, Start: split}},
		}}, metadata.ShardCheckpoint{ShardLease: shard.ShardLease, Release: true})
		require.NoError(t, err)
		created := storedPartition(b, "C").CreatedAt
		require.NoError(t, store.MarkScheduled(ctx, pipeline.Term, created))
		require.NoError(t, store.Claim(ctx, pipeline.Term, created))

		b.Start()
		b.Complete()
		b.RequireDeliveredOnce(tl)
		require.Len(t, stream.Queries("C"), 1)
	})
}

func TestNothingIsLostWhenWorkflowsAreCancelledOrTerminated(t *testing.T) {
	testbed.LongIf(t, true)
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("A")
		tl.Commit(tl.At(1), set("A", 1, 1))
		b.Simulate(tl)
		quickFailover(b)
		b.Sink.Refuse(http.StatusUnprocessableEntity, is(1, 1))
		b.StartWorker()
		b.Start()
		key := untilHeld(b, 1).Held[0].WorkflowID
		runOf := func(id string) string {
			description, err := b.Client.DescribeWorkflow(t.Context(), id, "")
			require.NoError(t, err)
			return description.RawResponse.GetWorkflowExecutionInfo().GetFirstRunId()
		}
		n := 1
		for _, end := range []func(id string) error{
			func(id string) error { return b.Client.CancelWorkflow(t.Context(), id, "") },
			func(id string) error { return b.Client.TerminateWorkflow(t.Context(), id, "", "test") },
		} {
			ended := map[string]string{key: "", partitionWorkflow(b, "A"): ""}
			for id := range ended {
				b.Until(id+" runs", func() bool { return b.IsRunning(id) })
				ended[id] = runOf(id)
				require.NoError(t, end(id))
			}
			n++
			tl.Commit(simulator.Now, set("A", 1, n), set("A", n, 1))
			for id, run := range ended {
				b.Until("supervision starts "+id+" again", func() bool { return runOf(id) != run })
			}
		}

		require.NoError(t, b.Client.TerminateWorkflow(t.Context(), b.Name, "", "test"))
		b.UntilAllWorkflowsClose()
		b.Sink.SetRule(nil)
		b.EndAt(tl.Commit(simulator.Now, set("A", 1, n+1)))
		b.Start()
		b.Complete()
		b.RequireDelivered(tl)
	})
}

func TestNothingIsLostOrRepeatedOverAStopAndNothingIsSkippedPastRetention(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		tl := timeline("A")
		stream := b.Simulate(tl)
		b.Sink.SetRule(func(context.Context, []tideline.Change) int {
			time.Sleep(20 * time.Millisecond) // keeps writes in flight at the stop
			return http.StatusOK
		})
		b.StartWorker()
		b.Start()
		stopLoad := load(tl, "A", 5)
		untilDelivered(b, 50)
		b.Stop()
		stopLoad()
		require.False(t, b.IsRunning(partitionWorkflow(b, "A")), "a stop waits for its readers")
		for n := 1; n <= 100; n++ {
			tl.Commit(simulator.Now, set("A", 100, n))
		}

		stream.SetRetention(time.Millisecond)
		b.Start()
		_, err := b.Result()
		require.ErrorContains(t, err, "outside what stream changes retains")
		require.ErrorContains(t, err, "delete the pipeline")
		require.Empty(t, delivered(b, 100))

		stream.SetRetention(time.Hour)
		stream.Inject(simulator.Fault{Kind: simulator.Cut, Partition: simulator.Root, Code: codes.PermissionDenied})
		b.Start()
		_, err = b.Result()
		require.ErrorContains(t, err, "no access")
		require.NotContains(t, err.Error(), "delete", "a grant mends this, with nothing lost")

		b.EndAt(tl.Last())
		b.Start()
		b.Complete()
		b.RequireDeliveredOnce(tl)
	})
}

// load commits to the keys from 1 up in turn, every 5 ms, until it is stopped.
func load(tl *simulator.Timeline, partition string, keys int) (stop func()) {
	quit, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		ticker := time.NewTicker(5 * time.Millisecond)
		defer ticker.Stop()
		for i := 0; ; i++ {
			select {
			case <-ticker.C:
				tl.Commit(simulator.Now, set(partition, 1+i%keys, 1+i/keys))
			case <-quit:
				return
			}
		}
	}()
	return func() { close(quit); <-done }
}

func TestPipelineStartsOnBareTablesAndResumesAfterFinishedRowsAreRemoved(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		_, err := b.Spanner.CreateDatabase(t.Context(), b.Name+"-metadata", "GOOGLE_STANDARD_SQL", metadata.DDL()...)
		require.NoError(t, err)
		tl := simulator.New(simulator.Config{Start: time.Now().Add(-time.Hour)}, "A")
		tl.Commit(tl.At(1), set("A", 1, 1))
		tl.Split(tl.At(2), "A", "B")
		b.Simulate(tl)
		b.StartWorker()
		b.Start()
		untilDelivered(b, 1)
		b.Until("A's row is removed", func() bool {
			_, err := b.Store().Partition(t.Context(), b.Name, metadata.PartitionID("A"))
			return errors.Is(err, metadata.ErrNotFound)
		})
		b.Stop()

		b.EndAt(tl.Commit(simulator.Now, set("B", 1, 2)))
		b.Start()
		summary := b.Complete()
		b.RequireDeliveredOnce(tl)
		require.EqualValues(t, 2, summary.Changes)
		require.EqualValues(t, 3, summary.Partitions)
	})
}

func TestSupersededDetectorStopsAndSaysSo(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	tl := timeline("A")
	b.Simulate(tl)
	b.StartWorker()
	b.Start()
	b.UntilWatermarkPasses(tl.At(1))

	db, err := b.Spanner.Client(t.Context(), b.Metadata)
	require.NoError(t, err)
	defer db.Close()
	_, err = db.Apply(t.Context(), []*spanner.Mutation{
		spanner.Update("TidelinePipelines", []string{"Pipeline", "Epoch", "Owner"},
			[]any{b.Name, 2, "a run in another cluster"}),
	})
	require.NoError(t, err)

	_, err = b.Result()
	require.ErrorContains(t, err, "another execution now owns the pipeline")
	b.UntilAllWorkflowsClose()
}
