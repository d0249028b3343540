package metadata_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

var never time.Time

func TestAnEarlierTermWritesNothing(t *testing.T) {
	for name, supersede := range map[string]func(*fixture){
		"restarted": func(f *fixture) { f.restart("second", never) },
		"rewound":   func(f *fixture) { require.NoError(t, store.Rewind(f.ctx, f.p.Term, at(0))) },
		"deleted and begun again": func(f *fixture) {
			require.NoError(t, store.Delete(f.ctx, f.name))
			f.restart("second", never)
		},
	} {
		f := begin(t, never)
		old, checkpoint := f.p, f.lease("", at(10))
		supersede(f)
		before := f.survey()

		shard := metadata.ShardCheckpoint{ShardLease: f.shard, Append: f.entry("k", item(1))}
		_, checkpointErr := store.Checkpoint(f.ctx, old, []metadata.Checkpoint{checkpoint}, shard)
		_, completeErr := store.Complete(f.ctx, old.Term)
		// A worker that still has the old sink open must not touch the new pipeline's queues.
		_, keysErr := store.KeysOf(f.ctx, old.Term, []string{f.hash("k")})
		_, settleErr := store.Settle(f.ctx, old)
		_, shardErr := store.LeaseShard(f.ctx, old, 0, "worker")
		for i, err := range []error{
			keysErr, store.GiveToWorkflows(f.ctx, old.Term, nil), settleErr,
			shardErr, store.AddDeadLetters(f.ctx, old.Term, nil),
			checkpointErr, completeErr,
			store.Claim(f.ctx, old.Term, at(1)), store.Publish(f.ctx, old.Term, at(1)),
			store.SetState(f.ctx, old.Term, metadata.Paused),
			store.MarkScheduled(f.ctx, old.Term, f.partition("").CreatedAt),
			store.Prune(f.ctx, &metadata.Survey{Pipeline: old}), store.Rewind(f.ctx, old.Term, at(0)),
		} {
			require.ErrorIs(t, err, metadata.ErrSuperseded, "%s: write %d", name, i)
		}
		after := f.survey()
		after.At = before.At
		require.Equal(t, before, after, name)
	}
}

func TestAReaderThatLostItsLeaseWritesNothingAndHarmsNoOther(t *testing.T) {
	f := begin(t, never)
	f.finish("", at(0), "A", "B")
	stale := f.ending("A", at(30), "C")
	lost := metadata.ShardCheckpoint{ShardLease: f.shard, Append: f.entry("k", item(1))}
	f.lease("A", at(0))
	other, err := store.LeaseShard(f.ctx, f.p, 1, "worker")
	require.NoError(t, err)
	onB := metadata.Checkpoint{
		PartitionID: metadata.PartitionID("B"),
		Shard:       1,
		Position:    position.Position{Time: at(20)},
	}

	receipts, err := store.Checkpoint(f.ctx, f.p, []metadata.Checkpoint{stale, onB},
		lost, metadata.ShardCheckpoint{ShardLease: other.ShardLease})
	require.NoError(t, err)
	require.ErrorIs(t, receipts[0].Err, metadata.ErrLeaseLost)
	require.NoError(t, receipts[1].Err)
	require.Equal(t, at(0), f.partition("A").Watermark)
	require.Equal(t, at(20), f.partition("B").Watermark)
	require.Len(t, f.survey().Partitions, 2, "C was not inserted")
	require.Empty(t, f.survey().Keys)
}

func TestAPartitionsStateNeverGoesBack(t *testing.T) {
	f := begin(t, never)
	mark := func(want metadata.PartitionState) {
		require.NoError(t, store.MarkScheduled(f.ctx, f.p.Term, f.partition("").CreatedAt))
		require.Equal(t, want, f.partition("").State)
	}
	take := func() []metadata.Partition {
		f.lease("", at(0))
		return f.commitShard(&metadata.ShardCheckpoint{ShardLease: f.shard, Take: []string{metadata.RootID}}).Taken
	}
	mark(metadata.Scheduled)
	require.Len(t, take(), 1)
	mark(metadata.Reading)
	f.finish("", at(1))
	mark(metadata.Finished)
	require.Empty(t, take())
	require.Equal(t, metadata.Finished, f.partition("").State)
}

func TestALateWriteMovesNothingBackByEvenANanosecond(t *testing.T) {
	f := begin(t, never)
	c := f.lease("", at(20))
	want := position.Position{Time: at(20), Seen: []position.RecordID{1 << 63, 2}, MovedTo: []string{"B"}}
	c.Position, c.Changes = want, 2
	late := metadata.ShardCheckpoint{ShardLease: f.shard}
	f.commit(c)
	for _, earlier := range []position.Position{
		{Time: at(10)}, {Time: at(20).Add(-1)}, {Time: at(20), Seen: want.Seen[:1]},
	} {
		c.Position, c.Changes = earlier, 1
		require.ErrorIs(t, f.commitShard(&late, c).Err, metadata.ErrLeaseLost)
		require.NoError(t, f.commit().Err, "the shard keeps running")
		require.Equal(t, want, f.partition("").Position())
		require.EqualValues(t, 2, f.survey().Changes())
	}
	for _, moment := range []time.Time{at(20), at(20), at(20).Add(-1)} {
		require.NoError(t, store.Publish(f.ctx, f.p.Term, moment))
		require.NoError(t, store.Claim(f.ctx, f.p.Term, moment))
		require.Equal(t, at(20), f.survey().Pipeline.Watermark)
		require.Equal(t, at(20), f.survey().Pipeline.Cursor)
	}
}

func TestAMergesChildIsInsertedOnceAndGroupsComeOldestFirst(t *testing.T) {
	f := begin(t, never)
	f.finish("", at(0), "A", "B", "X")
	require.True(t, f.commit(f.ending("A", at(5), "C"), f.ending("B", at(5), "C")).Unassigned)
	f.commit(f.lease("C", at(9)))
	f.finish("X", at(5), "C")
	require.Equal(t, at(9), f.partition("C").Watermark, "announcing it again does not reset it")

	f.finish("C", at(9), "D")
	f.finish("D", at(10), "E", "F")
	f.finish("E", at(11), "G")
	groups := f.survey().Groups(f.partition("").CreatedAt)
	require.Len(t, groups, 2, "a finished partition needs no claim")
	for i, token := range []string{"F", "G"} {
		require.Equal(t, metadata.Group{
			CreatedAt:  f.partition(token).CreatedAt,
			Unfinished: []metadata.PartitionStatus{f.partition(token).PartitionStatus},
		}, groups[i])
	}
}

func (f *fixture) prune() (left []string) {
	f.t.Helper()
	require.NoError(f.t, store.Prune(f.ctx, f.survey()))
	require.False(f.t, f.survey().Prunable())
	rows, err := store.Partitions(f.ctx, f.name)
	require.NoError(f.t, err)
	for _, row := range rows {
		left = append(left, row.PartitionToken.String)
	}
	return left
}

func TestAFinishedRowStaysUntilTheReadPositionIsWellPastItsEnd(t *testing.T) {
	f := begin(t, never)
	f.enqueue("held", item(1))
	f.finish("", at(60), "A", "B")
	quiet := f.ending("A", at(120), "C")
	quiet.EndedAt, quiet.Announce[0].Start = at(3600), at(3600)
	f.commit(quiet)
	require.False(t, f.survey().Prunable(), "age alone removes nothing")

	f.commit(f.lease("B", at(3599)))
	require.True(t, f.survey().Prunable())
	require.ElementsMatch(t, []string{"A", "B", "C"}, f.prune(),
		"C still waits for A, whose last record is an hour old")

	f.finish("B", at(3600), "C")
	f.commit(f.lease("C", at(7200)))
	require.Equal(t, []string{"C"}, f.prune(), "the held key keeps the watermark back, and no rows")

	f.restart("second", never)
	survey := f.survey()
	require.Len(t, survey.Partitions, 1, "a restart does not seed the removed root again")
	require.EqualValues(t, 3, survey.Pipeline.RemovedPartitions)
	require.EqualValues(t, 15, survey.Changes())
	require.Equal(t, at(1), survey.Watermark())
}
