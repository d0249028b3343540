package metadata_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/store/rowstore"
)

func (f *fixture) restartAs(owner string, sequencing tideline.Sequencing, shards int) {
	f.t.Helper()
	var err error
	definition := metadata.Definition{
		Identity: "a to b",
		Settings: tideline.Pipeline{Sequencing: sequencing, Shards: shards},
	}
	f.p, err = store.Begin(f.ctx, f.name, owner, definition, metadata.Origin{Start: at(0)})
	require.NoError(f.t, err)
}

func (f *fixture) leaseShard() (metadata.ShardLease, []metadata.Partition) {
	f.t.Helper()
	leased, err := store.LeaseShard(f.ctx, f.p, 0, "worker")
	require.NoError(f.t, err)
	return leased.ShardLease, leased.Partitions
}

// shardAt has one shard that has taken A and B, and has brought both to a time without writing either.
func shardAt(t *testing.T, second int) (*fixture, metadata.ShardCheckpoint) {
	f := begin(t, never)
	f.finish("", at(0), "A", "B")
	f.restartAs("second", tideline.SequencingExpress, 1)
	lease, _ := f.leaseShard()
	ids := metadata.PartitionIDs([]string{"A", "B"})
	shard := metadata.ShardCheckpoint{ShardLease: lease, Take: append(ids, metadata.RootID)}
	require.Len(t, f.commitShard(&shard).Taken, 2)
	shard.Take = nil
	for _, id := range ids {
		shard.Add(id, at(second), 0)
	}
	f.commitShard(&shard)
	return f, shard
}

func TestAShardsRowStandsForItsQuietPartitions(t *testing.T) {
	f, _ := shardAt(t, 30)

	survey := f.survey()
	require.Empty(t, survey.Partitions, "the detector reads none of their rows")
	require.Equal(t, at(30), survey.Watermark())
	require.Equal(t, at(0), f.partition("A").Watermark, "nor were they written")

	_, partitions := f.leaseShard()
	require.Len(t, partitions, 2)
	require.Equal(t, at(30), partitions[0].Watermark)
}

func TestAChildThatAShardTakesAtOnceHoldsItsFloor(t *testing.T) {
	f, shard := shardAt(t, 30)
	shard.ShardSummary = metadata.ShardSummary{}
	shard.Add(metadata.PartitionID("B"), at(90), 0)

	receipt := f.commitShard(&shard, metadata.Checkpoint{
		PartitionID: metadata.PartitionID("A"),
		Position:    position.Position{Time: at(35)},
		Changes:     2,
		Finish:      true,
		EndedAt:     at(40),
		Announce:    []metadata.Announcement{{Token: "C", Start: at(40), Shard: &shard.Number}},
	})

	require.Equal(t, metadata.PartitionID("C"), receipt.Taken[0].ID)
	survey := f.survey()
	require.Equal(t, at(40), survey.Position())
	require.EqualValues(t, 2, survey.Shards[0].Partitions)
	require.EqualValues(t, 7, survey.Changes())
}

func TestAShardThatLostItsLeaseWritesNothing(t *testing.T) {
	f, stale := shardAt(t, 30)
	f.leaseShard()
	stale.Floor.Time = at(99)

	receipt := f.commitShard(&stale, metadata.Checkpoint{PartitionID: metadata.PartitionID("A"), Finish: true})

	require.Equal(t, metadata.Receipt{Err: metadata.ErrLeaseLost}, receipt)
	require.Equal(t, at(30), f.survey().Position())
	require.Equal(t, metadata.Reading, f.partition("A").State)
}

func TestOtherSettingsUnassignAShardsPartitionsAtItsFloor(t *testing.T) {
	for name, restart := range map[string]func(*fixture){
		"more shards": func(f *fixture) { f.restartAs("third", tideline.SequencingExpress, 2) },
		"transaction": func(f *fixture) { f.restartAs("third", tideline.SequencingTransaction, 1) },
	} {
		f, _ := shardAt(t, 30)
		f.restartAs("same", tideline.SequencingWorkflow, 1)
		require.Len(t, f.survey().Shards, 1, name)

		restart(f)

		survey := f.survey()
		require.Empty(t, survey.Shards, name)
		require.Len(t, survey.Partitions, 2, name)
		require.Equal(t, at(30), survey.Position(), name)
	}
}

func TestANewAttemptIsToldHowLongTheOneBeforeMayStillWrite(t *testing.T) {
	f := begin(t, never)
	f.p.Settings.FailoverTimeout = tideline.Duration(time.Hour)
	overlap := func() time.Duration {
		leased, err := store.LeaseShard(f.ctx, f.p, 0, "worker")
		require.NoError(t, err)
		f.shard = leased.ShardLease
		return leased.Overlap
	}
	require.Zero(t, overlap())
	require.InDelta(t, time.Hour, overlap(), float64(10*time.Minute))
	f.commitShard(&metadata.ShardCheckpoint{ShardLease: f.shard, Release: true})
	require.Zero(t, overlap(), "it was given up in good order")
}

func TestARewindDoesNotForgetAnAttemptThatMayStillWrite(t *testing.T) {
	f := begin(t, never)
	f.leaseShard()
	require.NoError(t, store.Rewind(f.ctx, f.p.Term, at(0)))
	f.restart("second", never)
	f.p.Settings.FailoverTimeout = tideline.Duration(time.Hour)

	leased, err := store.LeaseShard(f.ctx, f.p, 0, "another")

	require.NoError(t, err)
	require.InDelta(t, time.Hour, leased.Overlap, float64(10*time.Minute))
	require.Empty(t, leased.Partitions)
}

// A forgetfulDB loses the reply to its next commit.
type forgetfulDB struct {
	rowstore.DB
	forget bool
}

func (db *forgetfulDB) Transact(ctx context.Context, fn func(context.Context, rowstore.Txn) error) error {
	err := db.DB.Transact(ctx, fn)
	if err == nil && db.forget {
		db.forget = false
		return errors.New("the reply was lost")
	}
	return err
}

// A haltingDB makes no commit once a condition holds.
type haltingDB struct {
	rowstore.DB
	isHalted func() bool
}

func (db haltingDB) Transact(ctx context.Context, fn func(context.Context, rowstore.Txn) error) error {
	if db.isHalted() {
		return errors.New("halted")
	}
	return db.DB.Transact(ctx, fn)
}

func TestAMergeGetsNoLeaseUntilItCanHaveEveryPartition(t *testing.T) {
	f, _ := shardAt(t, 30)
	definition := f.p.Definition
	definition.Settings.Sequencing = tideline.SequencingTransaction
	db := haltingDB{rows, func() bool { return f.survey().Pipeline.IsTransactional() }}
	_, err := metadata.New(db).Begin(f.ctx, f.name, "third", definition, metadata.Origin{})
	require.ErrorContains(t, err, "halted")
	f.p = f.survey().Pipeline

	_, err = store.LeaseShard(f.ctx, f.p, 0, "worker")
	require.ErrorContains(t, err, "not dissolved yet")

	f.restartAs("third", tideline.SequencingTransaction, 1)
	f.leaseShard()
	require.Len(t, f.survey().Partitions, 2)
}

func TestACommitWhoseReplyWasLostIsNotMadeTwice(t *testing.T) {
	f := begin(t, never)
	ending := f.ending("", at(1), "child")
	ending.Announce[0].Shard = &f.shard.Number
	shard := metadata.ShardCheckpoint{ShardLease: f.shard, Append: f.entry("k", item(1))}
	receipts, err := metadata.New(&forgetfulDB{rows, true}).Checkpoint(f.ctx, f.p, []metadata.Checkpoint{ending}, shard)
	require.NoError(t, err)
	require.Len(t, receipts[0].Taken, 1)
	require.Len(t, receipts[0].Begun, 1)
	require.EqualValues(t, 1, f.key("k").Depth())
	require.EqualValues(t, 5, f.survey().Changes())
	f.shard.Lease = receipts[0].Lease
	require.NoError(t, f.commit().Err, "the shard goes on")
}
