package status

import (
	"encoding/json"
	"fmt"
	"strings"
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
	p.Settings.Sequencing = tideline.SequencingWorkflow
	p.Settings.FailoverTimeout = tideline.Duration(5 * time.Second)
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
		metadata.KeyStatus{
			Table:       "T",
			Hash:        "a",
			Head:        7,
			Tail:        9,
			QueuedBytes: 30,
			Oldest:      ago(2 * time.Minute),
			Held:        true,
			Hint:        "refused",
		},
		metadata.KeyStatus{Table: "T", Hash: "b", Head: 1, Tail: 2, QueuedBytes: 10, Oldest: ago(time.Second)})
	survey.Pipeline.RemovedPartitions, survey.Pipeline.RemovedChanges = 10, 100

	require.Equal(t, protocol.Status{
		Pipeline: "orders", State: protocol.Running, Sequencing: tideline.SequencingWorkflow, Epoch: 2, At: surveyedAt,
		Watermark:     ago(2 * time.Minute),
		Lag:           tideline.Duration(2 * time.Minute),
		RetentionLeft: new(tideline.Duration(24*time.Hour - time.Minute)),
		Changes:       107, Partitions: protocol.PartitionCounts{Waiting: 1, Running: 1, Finished: 11},
		QueuedKeys: 2, QueuedChanges: 3, QueuedBytes: 40, HeldKeys: 1,
		Held: []protocol.HeldKey{
			{WorkflowID: "orders/key/T/a", Table: "T", Queued: 2, Oldest: ago(2 * time.Minute), Hint: "refused"},
		},
	}, Of(survey))
}

func TestAPipelineWithNothingLeftHasNoLag(t *testing.T) {
	survey := surveyOf(nil)
	survey.Pipeline.Watermark = ago(48 * time.Hour)
	status := Of(survey)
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
		problems := Of(survey).Problems
		require.Len(t, problems, 1, want)
		require.Contains(t, problems[0], want)
	}
}

func TestStatusStaysSmallAndHoldsNoErrorText(t *testing.T) {
	survey := surveyOf(nil)
	for i := range 2000 {
		hint := fmt.Sprint(i, strings.Repeat("h", 4000))
		survey.Partitions = append(survey.Partitions, metadata.PartitionStatus{
			Watermark:     surveyedAt,
			SnapshotTable: fmt.Sprint("T", i),
			Problem:       metadata.Problem{Hint: hint, Error: "row data"},
		})
		survey.Keys = append(survey.Keys,
			metadata.KeyStatus{Hash: fmt.Sprint(i), Held: true, Hint: hint, Oldest: ago(time.Duration(i))})
	}
	status := Of(survey)
	payload, err := json.Marshal(status)
	require.NoError(t, err)

	require.Less(t, len(payload), 32<<10)
	require.NotContains(t, string(payload), "row data")
	require.Equal(t, 2000, status.HeldKeys)
	require.Equal(t, "orders/key//1999", status.Held[0].WorkflowID, "the oldest comes first")
}

func TestSnapshotProgressShowsUntilTheLastChunk(t *testing.T) {
	survey := surveyOf([]metadata.PartitionStatus{
		{SnapshotTable: "T", State: metadata.Finished, Changes: 10},
		{SnapshotTable: "T", Changes: 4},
		{ID: metadata.RootID},
	})
	require.Equal(t, []protocol.TableProgress{{Table: "T", Rows: 14, Chunks: 2, ChunksDone: 1}}, Of(survey).Snapshot)
	survey.Partitions[1].State = metadata.Finished
	require.Nil(t, Of(survey).Snapshot)
}
