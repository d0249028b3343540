package supervisor

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

var surveyedAt = time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC)

func ago(d time.Duration) time.Time { return surveyedAt.Add(-d) }

func surveyOf(partitions []metadata.PartitionStatus, keys ...metadata.KeyStatus) *metadata.Survey {
	p := &metadata.Pipeline{Term: metadata.Term{Pipeline: "orders", Epoch: 2}, State: metadata.Running}
	p.Settings.Sequencing, p.Settings.Shards = tideline.SequencingWorkflow, 1
	p.Settings.FailoverTimeout = tideline.Duration(5 * time.Second)
	p.Retention = tideline.Duration(24 * time.Hour)
	p.Settings.Limits = tideline.Limits{KeysInFlight: 20, HeldKeys: 3, QueuedBytes: 1000}
	p.Settings.Source.HeartbeatInterval = tideline.Duration(2 * time.Second)
	return &metadata.Survey{At: surveyedAt, Pipeline: p, Partitions: partitions, Keys: keys}
}

func hashesOf(keys []protocol.Key) (hashes []string) {
	for _, key := range keys {
		hashes = append(hashes, key.Hash)
	}
	return hashes
}

func TestOnlyAShardWithWorkAndNoSignOfLifeIsSuspect(t *testing.T) {
	scheduled := []metadata.PartitionStatus{{ID: "a", State: metadata.Scheduled}}
	shard := func(lease, partitions int64, silence time.Duration) []metadata.Shard {
		s := metadata.Shard{CheckpointAt: ago(silence)}
		s.Lease, s.Partitions = lease, partitions
		return []metadata.Shard{s}
	}
	for name, c := range map[string]struct {
		partitions []metadata.PartitionStatus
		shards     []metadata.Shard
		suspect    bool
	}{
		"at work": {scheduled, shard(1, 1, 4*time.Second), false},
		"new or done": {
			[]metadata.PartitionStatus{{State: metadata.Created, CreatedAt: surveyedAt}, {State: metadata.Finished}},
			nil,
			false,
		},
		"idle":          {nil, shard(0, 0, time.Minute), false},
		"never started": {scheduled, nil, true},
		"released":      {nil, shard(0, 1, time.Second), true},
		"silent":        {nil, shard(1, 1, time.Minute), true},
	} {
		survey := surveyOf(c.partitions)
		survey.Shards = c.shards
		require.Equal(t, c.suspect, FindSuspects(survey, false).Any(), name)
	}
}

func TestOnlyAWorkflowsKeyWithNoSignOfLifeIsSuspect(t *testing.T) {
	survey := surveyOf(nil,
		metadata.KeyStatus{Hash: "visited", Origin: "a", VisitedAt: ago(time.Second)},
		metadata.KeyStatus{Hash: "held", Origin: "a", VisitedAt: ago(time.Minute), Held: true},
		metadata.KeyStatus{Hash: "neglected", Origin: "a", VisitedAt: ago(time.Minute)},
		metadata.KeyStatus{Hash: "redriven", VisitedAt: surveyedAt})
	suspects := FindSuspects(survey, false)
	require.Equal(t, []string{"held"}, hashesOf(suspects.failing))
	require.Equal(t, []string{"neglected", "redriven"}, hashesOf(suspects.healthy))
	require.Len(t, FindSuspects(survey, true).healthy, 3)

	survey.Pipeline.Settings.Sequencing = tideline.SequencingExpress
	require.Equal(t, Suspects{pipeline: "orders", Shards: []int64{metadata.DrainerShard}}, FindSuspects(survey, true))
}

func TestKeysThatFailInAnOutageLeaveSupervisionNoRoomForMore(t *testing.T) {
	survey := surveyOf(nil, metadata.KeyStatus{Failures: 1},
		metadata.KeyStatus{Failures: 5, Held: true}, metadata.KeyStatus{})
	survey.Pipeline.Settings.Limits.KeysInFlight = 2
	require.Len(t, FindSuspects(survey, true).healthy, 1, "a held key is counted apart")
	survey.Pipeline.Settings.Limits.KeysInFlight = 1
	suspects := FindSuspects(survey, true)
	require.Empty(t, suspects.healthy)
	require.Len(t, suspects.failing, 2, "those that have had a workflow still get one again")
}
