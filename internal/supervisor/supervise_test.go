package supervisor

import (
	"database/sql"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
)

var surveyedAt = time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC)

func ago(d time.Duration) time.Time { return surveyedAt.Add(-d) }

func surveyOf(partitions []metadata.PartitionStatus, keys ...metadata.KeyStatus) *metadata.Survey {
	p := &metadata.Pipeline{Term: metadata.Term{Pipeline: "orders", Epoch: 2}, State: metadata.Running}
	p.Retention = tideline.Duration(24 * time.Hour)
	p.Settings.Limits = tideline.Limits{KeysInFlight: 20, HeldKeys: 3, QueuedBytes: 1000}
	p.Settings.Source.HeartbeatInterval = tideline.Duration(2 * time.Second)
	return &metadata.Survey{At: surveyedAt, Pipeline: p, Partitions: partitions, Keys: keys}
}

func TestOnlyWorkWithNoSignOfLifeIsSuspect(t *testing.T) {
	recently, longAgo := sql.NullTime{Time: ago(4 * time.Second), Valid: true}, sql.NullTime{Time: ago(time.Minute), Valid: true}
	survey := surveyOf([]metadata.PartitionStatus{
		{ID: "alive", State: metadata.Reading, Lease: 1, CheckpointAt: recently},
		{ID: "new", State: metadata.Created, CreatedAt: surveyedAt}, {ID: "done", State: metadata.Finished},
	}, metadata.KeyStatus{Hash: "visited", PartitionID: "alive", VisitedAt: ago(time.Second)})
	require.False(t, FindSuspects(survey, false).Any())
	everything := FindSuspects(survey, true)
	require.Equal(t, []string{"alive"}, everything.partitions)
	require.Equal(t, survey.Keys, everything.healthy)

	survey.Partitions = append(survey.Partitions,
		metadata.PartitionStatus{ID: "never started", State: metadata.Scheduled},
		metadata.PartitionStatus{ID: "released", State: metadata.Reading, CheckpointAt: recently},
		metadata.PartitionStatus{ID: "silent", State: metadata.Reading, Lease: 1, CheckpointAt: longAgo})
	survey.Keys = append(survey.Keys,
		metadata.KeyStatus{Hash: "held", PartitionID: "alive", VisitedAt: longAgo.Time, Held: true},
		metadata.KeyStatus{Hash: "neglected", PartitionID: "alive", VisitedAt: longAgo.Time},
		metadata.KeyStatus{Hash: "redriven", VisitedAt: surveyedAt})
	suspects := FindSuspects(survey, false)
	require.Equal(t, []string{"never started", "released", "silent"}, suspects.partitions)
	require.Equal(t, survey.Keys[1:2], suspects.sick)
	require.ElementsMatch(t, survey.Keys[2:], suspects.healthy)
}

func TestKeysThatFailInAnOutageLeaveSupervisionNoRoomForMore(t *testing.T) {
	survey := surveyOf(nil, metadata.KeyStatus{Failures: 1}, metadata.KeyStatus{Failures: 5, Held: true}, metadata.KeyStatus{})
	survey.Pipeline.Settings.Limits.KeysInFlight = 2
	require.Equal(t, 1, FindSuspects(survey, true).room, "a held key is counted apart")

	survey.Pipeline.Settings.Limits.KeysInFlight = 1
	suspects := FindSuspects(survey, true)
	require.Zero(t, suspects.room)
	require.Len(t, suspects.sick, 2, "those that have had a workflow still get one again")
}
