package metadata_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/order/position"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func TestALostAttemptRecordsNothingUnderTheLeaseOfItsSuccessor(t *testing.T) {
	f, lost := shardAt(t, 30)
	successor := lost
	successor.ShardLease, _ = f.leaseShard()
	ahead := metadata.Checkpoint{
		PartitionID: metadata.PartitionID("A"), Lease: lost.Lease, Position: position.Position{Time: at(90)},
	}

	receipts, err := store.Checkpoint(f.ctx, f.p, []metadata.Checkpoint{ahead}, lost, successor)
	require.NoError(t, err)
	require.ErrorIs(t, receipts[0].Err, metadata.ErrLeaseLost)
	require.NoError(t, receipts[1].Err)
	require.True(t, f.partition("A").Watermark.Before(at(90)))
}
