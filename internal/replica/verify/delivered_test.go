package verify

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func TestATablesQueueKeepsBackEveryKeyOfThatTableAlone(t *testing.T) {
	queuedAt := time.Unix(100, 0)
	after := queuedAt.Add(time.Second)
	stateWith := func(queue metadata.KeyStatus) state {
		queue.Hash = "whole"
		queue.Table = "Orders"
		queue.Origin = "*"
		queue.Oldest = queuedAt
		require.True(t, queue.IsTable())
		s := newState(&metadata.Survey{Pipeline: new(metadata.Pipeline), Keys: []metadata.KeyStatus{queue}})
		s.phase, s.read = metadata.Running, after
		return s
	}
	draining := stateWith(metadata.KeyStatus{})
	reason, passing := draining.obstacle("Orders", "any", after)
	require.Contains(t, reason, "still queued")
	require.True(t, passing)
	require.True(t, draining.delivered().Before(queuedAt))

	var refused metadata.KeyStatus
	refused.ErrorClass, refused.Hint = metadata.TableRefused, "add the column"
	held := stateWith(refused)
	reason, passing = held.obstacle("Orders", "any", after)
	require.Equal(t, "its table is held: add the column", reason)
	require.False(t, passing)
	require.Equal(t, after, held.delivered(), "the other tables are compared at the position")
	for table, at := range map[string]time.Time{"Users": after, "Orders": queuedAt.Add(-time.Second)} {
		reason, _ = held.obstacle(table, "any", at)
		require.Empty(t, reason, table)
	}
}
