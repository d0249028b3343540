package control

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/metadata"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

var surveyedAt = time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC)

func ago(d time.Duration) time.Time { return surveyedAt.Add(-d) }

func surveyOf(partitions []metadata.PartitionStatus, keys ...metadata.KeyStatus) *metadata.Survey {
	p := &metadata.Pipeline{Term: metadata.Term{Pipeline: "orders", Epoch: 2}, State: metadata.Running}
	p.Retention = tideline.Duration(24 * time.Hour)
	p.Settings.Limits = tideline.Limits{HeldKeys: 3, QueuedBytes: 1000}
	p.Settings.Source.HeartbeatInterval = tideline.Duration(2 * time.Second)
	return &metadata.Survey{At: surveyedAt, Pipeline: p, Partitions: partitions, Keys: keys}
}

func TestStatusSumsUpPartitionsAndQueues(t *testing.T) {
	survey := surveyOf([]metadata.PartitionStatus{
		{State: metadata.Finished, Watermark: ago(time.Hour), Changes: 5, Problem: metadata.Problem{Hint: "past"}},
		{State: metadata.Reading, Lease: 1, Watermark: ago(time.Second), Changes: 2},
		{State: metadata.Reading, Watermark: ago(time.Minute)},
	},
		metadata.KeyStatus{Table: "T", Hash: "a", Head: 7, Tail: 9, QueuedBytes: 30, Oldest: ago(2 * time.Minute), Held: true, Hint: "refused"},
		metadata.KeyStatus{Table: "T", Hash: "b", Head: 1, Tail: 2, QueuedBytes: 10, Oldest: ago(time.Second)})
	survey.Pipeline.RemovedPartitions, survey.Pipeline.RemovedChanges = 10, 100

	require.Equal(t, protocol.Status{
		Pipeline: "orders", State: protocol.Running, Epoch: 2, At: surveyedAt,
		Watermark: ago(2 * time.Minute), Lag: tideline.Duration(2 * time.Minute), RetentionLeft: new(tideline.Duration(24*time.Hour - time.Minute)),
		Changes: 107, Partitions: protocol.PartitionCounts{Waiting: 1, Running: 1, Finished: 11},
		QueuedKeys: 2, QueuedChanges: 3, QueuedBytes: 40, HeldKeys: 1,
		Held: []protocol.HeldKey{{WorkflowID: "orders/key/T/a", Table: "T", Queued: 2, Oldest: ago(2 * time.Minute), Hint: "refused"}},
	}, Status(survey))
}

func TestAPipelineWithNothingLeftHasNoLag(t *testing.T) {
	survey := surveyOf(nil)
	survey.Pipeline.Watermark = ago(48 * time.Hour)
	status := Status(survey)
	require.Zero(t, status.Lag)
	require.Nil(t, status.RetentionLeft)
	require.Empty(t, status.Problems)
}

func TestWhatStopsProgressIsNamed(t *testing.T) {
	held := metadata.KeyStatus{Held: true}
	stuck := metadata.PartitionStatus{ID: "a", Watermark: surveyedAt, Problem: metadata.Problem{Hint: "no access"}}
	for want, survey := range map[string]*metadata.Survey{
		"partition a: no access":    surveyOf([]metadata.PartitionStatus{stuck}),
		"2 partitions: no access":   surveyOf([]metadata.PartitionStatus{stuck, stuck}),
		"retention in 4h0m0s":       surveyOf([]metadata.PartitionStatus{{Watermark: ago(20 * time.Hour)}}),
		"retention in 0s":           surveyOf([]metadata.PartitionStatus{{Watermark: ago(30 * time.Hour)}}),
		"the sink is down":          surveyOf(nil, metadata.KeyStatus{Failures: 1, Hint: "the sink is down"}),
		"limits.heldKeys (3)":       surveyOf(nil, held, held, held),
		"limits.queuedBytes (1000)": surveyOf(nil, metadata.KeyStatus{QueuedBytes: 1000}),
	} {
		problems := Status(survey).Problems
		require.Len(t, problems, 1, want)
		require.Contains(t, problems[0], want)
	}
}

func TestStatusStaysSmallAndHoldsNoErrorText(t *testing.T) {
	survey := surveyOf(nil)
	for i := range 2000 {
		hint := fmt.Sprint(i, strings.Repeat("h", 4000))
		survey.Partitions = append(survey.Partitions, metadata.PartitionStatus{
			Watermark: surveyedAt, SnapshotTable: fmt.Sprint("T", i), Problem: metadata.Problem{Hint: hint, Error: "row data"},
		})
		survey.Keys = append(survey.Keys, metadata.KeyStatus{Hash: fmt.Sprint(i), Held: true, Hint: hint, Oldest: ago(time.Duration(i))})
	}
	status := Status(survey)
	payload, err := json.Marshal(status)
	require.NoError(t, err)

	require.Less(t, len(payload), 32<<10)
	require.NotContains(t, string(payload), "row data")
	require.Equal(t, 2000, status.HeldKeys)
	require.Equal(t, "orders/key//1999", status.Held[0].WorkflowID, "the oldest comes first")
}

func TestSnapshotProgressShowsUntilTheLastChunk(t *testing.T) {
	survey := surveyOf([]metadata.PartitionStatus{
		{SnapshotTable: "T", State: metadata.Finished, Changes: 10}, {SnapshotTable: "T", Changes: 4}, {ID: metadata.RootID},
	})
	require.Equal(t, []protocol.TableProgress{{Table: "T", Rows: 14, Chunks: 2, ChunksDone: 1}}, Status(survey).Snapshot)
	survey.Partitions[1].State = metadata.Finished
	require.Nil(t, Status(survey).Snapshot)
}

func TestOnlyWorkWithNoSignOfLifeIsSuspect(t *testing.T) {
	recently, longAgo := spanner.NullTime{Time: ago(4 * time.Second), Valid: true}, spanner.NullTime{Time: ago(time.Minute), Valid: true}
	survey := surveyOf([]metadata.PartitionStatus{
		{ID: "alive", State: metadata.Reading, Lease: 1, CheckpointAt: recently},
		{ID: "new", State: metadata.Created}, {ID: "done", State: metadata.Finished},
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
	require.Equal(t, survey.Keys[2:], suspects.healthy)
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
