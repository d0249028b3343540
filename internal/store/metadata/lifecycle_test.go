package metadata_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
)

func TestEachOwnerTakesOneEpochAndKeepsTheSalt(t *testing.T) {
	f := begin(t, never)
	salt := f.p.Salt
	f.restart("first", never)
	require.EqualValues(t, 1, f.p.Epoch, "a retry takes no further epoch")
	f.restart("second", never)
	require.EqualValues(t, 2, f.p.Epoch)
	require.Equal(t, salt, f.p.Salt)
	require.NotEqual(t, salt, begin(t, never).p.Salt)

	_, err := store.Begin(f.ctx, f.name, "third", metadata.Definition{Identity: "a to c"}, metadata.Origin{})
	require.ErrorIs(t, err, metadata.ErrNameTaken)
	require.Equal(t, f.p.Term, f.survey().Pipeline.Term)
}

func TestTheStreamBeginsJustAfterTheSnapshotAndWaitsForIt(t *testing.T) {
	f := &fixture{t: t, ctx: t.Context(), name: newName()}
	p, err := store.Begin(f.ctx, f.name, "first", metadata.Definition{}, metadata.Origin{
		Start: at(0), Snapshot: true, Tasks: []metadata.Announcement{{Token: "task", Start: at(0), SnapshotTable: "T"}},
	})
	require.NoError(t, err)
	require.Equal(t, at(0).Add(1), f.partition("").StartTimestamp)
	require.Equal(t, []string{"task"}, f.partition("").ParentTokens)
	require.ErrorContains(t, store.Rewind(f.ctx, p.Term, at(0)), "snapshot is not finished")
}

func TestAPipelineCompletesOnlyWhenNothingIsLeft(t *testing.T) {
	f := begin(t, at(100))
	require.Equal(t, metadata.Running, f.complete().State, "a partition is left")
	f.enqueue("k", item(1))
	f.finish("", at(100))
	require.Equal(t, metadata.Running, f.complete().State, "a queue is left")
	f.settle(f.key("k"), item(1))

	for range 2 {
		p := f.complete()
		require.Equal(t, metadata.Completed, p.State)
		require.Equal(t, at(100).Add(1), p.Watermark)
	}
}

func TestALaterEndBeginsANewSpanThatMeetsTheSameTokensAgain(t *testing.T) {
	f := begin(t, at(100))
	f.finish("", at(0), "A", "B")
	f.finish("A", at(100))
	f.restart("second", at(200))
	require.Equal(t, at(100), f.p.ReadSpan.End, "A has already stopped there")
	f.finish("B", at(100))

	f.p = f.complete()

	require.Equal(t, metadata.Running, f.p.State)
	require.Equal(t, stream.Span{Start: at(100).Add(1), End: at(200)}, f.p.ReadSpan)
	require.Equal(t, f.p.ReadSpan.Start, f.partition("").Watermark)
	require.EqualValues(t, 15, f.survey().Changes())
	f.finish("", f.p.ReadSpan.Start, "A")
	require.Equal(t, metadata.Created, f.partition("A").State)
}

func TestAReaderWithTheSpanBeforeIsRefused(t *testing.T) {
	f := begin(t, at(100))
	f.finish("", at(100))
	f.restart("second", at(200))
	stale := f.p
	f.p = f.complete()
	require.Equal(t, stale.Term, f.p.Term)
	ending := f.ending("", f.p.ReadSpan.Start)

	_, shardErr := store.LeaseShard(f.ctx, stale, 0, "worker")
	shard := metadata.ShardCheckpoint{ShardLease: f.shard, Append: f.entry("k", item(1))}
	_, checkpointErr := store.Checkpoint(f.ctx, stale, []metadata.Checkpoint{ending}, shard)
	for i, err := range []error{shardErr, checkpointErr} {
		require.ErrorIs(t, err, metadata.ErrSuperseded, "write %d", i)
	}
	require.False(t, f.survey().Done())
}

func TestAnEarlierEndAppliesAtOnceAndNeverLowersTheWatermark(t *testing.T) {
	f := begin(t, never)
	require.NoError(t, store.Publish(f.ctx, f.p.Term, at(80)))
	f.restart("second", at(50))
	require.Equal(t, at(50), f.p.ReadSpan.End)
	f.finish("", at(80))
	require.Equal(t, at(80), f.complete().Watermark)
}

func TestARewindGoesOnlyBackAndKeepsQueues(t *testing.T) {
	f := begin(t, never)
	f.enqueue("k", item(40))
	f.finish("", at(50), "A")
	require.NoError(t, store.Publish(f.ctx, f.p.Term, at(40)))
	require.ErrorContains(t, store.Rewind(f.ctx, f.p.Term, at(40).Add(1)), "would be skipped")

	require.NoError(t, store.Rewind(f.ctx, f.p.Term, at(10)))

	survey := f.survey()
	require.Equal(t, metadata.Stopped, survey.Pipeline.State)
	require.Equal(t, at(10), survey.Watermark())
	require.Len(t, survey.Partitions, 1)
	require.Equal(t, at(10), f.partition("").StartTimestamp)
	require.Equal(t, []metadata.Item{item(40)}, f.peek(f.key("k")))
}

func TestDeleteRemovesAllOfOnePipelineAndNothingOfAnother(t *testing.T) {
	f := begin(t, never)
	other := &fixture{t: t, ctx: f.ctx, name: f.name + "-2"}
	other.restart("first", never)
	for _, each := range []*fixture{f, other} {
		each.enqueue("k", item(1), item(2))
		each.bury("k", item(1))
	}
	key := f.key("k")

	require.NoError(t, store.Delete(f.ctx, f.name))

	_, err := store.Survey(f.ctx, f.name)
	require.ErrorIs(t, err, metadata.ErrNotFound)
	require.Empty(t, f.peek(key))
	require.Empty(t, f.deadLetters())
	f.restart("second", never)
	require.Empty(t, f.survey().Keys)
	require.Equal(t, metadata.Created, f.partition("").State)
	require.Len(t, other.peek(other.key("k")), 1)
	require.Len(t, other.deadLetters(), 1)
}
