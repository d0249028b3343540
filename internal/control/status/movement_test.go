package status

import (
	"database/sql"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// live takes the pulse for a time, while each interval changes the survey.
func live(survey *metadata.Survey, d time.Duration, each func()) protocol.Status {
	survey.Pipeline.Settings.Limits = tideline.Limits{HeldKeys: 100, QueuedBytes: 1 << 30}
	survey.Pipeline.Settings.FailoverTimeout = tideline.Duration(6 * time.Second)
	for end := survey.At.Add(d); survey.At.Before(end); {
		survey.At = survey.At.Add(PulseInterval)
		each()
		survey.Notes.Pulse = NextPulse(survey)
	}
	return Of(survey)
}

func reading(id string, watermark time.Time) metadata.PartitionStatus {
	return metadata.PartitionStatus{
		ID:           id,
		State:        metadata.Reading,
		Lease:        1,
		Watermark:    watermark,
		CheckpointAt: sql.NullTime{Time: surveyedAt.Add(time.Hour)},
	}
}

func kinds(s protocol.Status) (all []protocol.Kind) {
	for _, cause := range s.Causes {
		all = append(all, cause.Kind)
	}
	return all
}

func TestAPositionThatStandsStillIsUnhealthyWithinThirtySecondsAndSaysWhatItWaitsFor(t *testing.T) {
	shard := func(gate string) func(*metadata.Survey) {
		return func(s *metadata.Survey) {
			row := metadata.Shard{ShardLease: metadata.ShardLease{Number: 3, Lease: 1}, CheckpointAt: s.At}
			row.Add("stuck", ago(time.Hour), 0)
			row.LaggardWaitsFor = gate
			s.Partitions, s.Shards = s.Partitions[:1], []metadata.Shard{row}
		}
	}
	for want, stall := range map[string]func(*metadata.Survey){
		"partition stuck waits for Spanner's next record": func(
			*metadata.Survey,
		) {
		},
		"partition stuck waits for a reader, and none is at work on it; " +
			"`temporal workflow describe -w orders/": func(s *metadata.Survey) { s.Shards = nil },
		"partition stuck waits for its parents": shard(
			"its parents"),
		"orders/shard/3": func(s *metadata.Survey) {
			shard("")(s)
			s.Shards[0].CheckpointAt = surveyedAt
		},
		"partition stuck waits for the sink": func(s *metadata.Survey) {
			s.Notes.Sinks = map[string]metadata.Trouble{"worker": {Problem: metadata.Problem{Hint: "503"}, At: s.At}}
		},
	} {
		survey := surveyOf([]metadata.PartitionStatus{reading("busy", surveyedAt), reading("stuck", ago(time.Hour))})
		status := live(survey, 28*time.Second, func() {
			survey.Partitions[0].Watermark = survey.At
			survey.Partitions[0].Changes = survey.Partitions[0].Changes + 100
			atWork := metadata.ShardLease{Number: survey.Pipeline.ShardOf("stuck"), Lease: 1}
			survey.Shards = []metadata.Shard{{ShardLease: atWork, CheckpointAt: survey.At}}
			stall(survey)
		})

		require.False(t, status.Healthy, want)
		cause := status.Causes[len(status.Causes)-1]
		require.Equal(t,
			protocol.Cause{Kind: protocol.KindStalled, Text: cause.Text, Since: surveyedAt.Add(PulseInterval)}, cause)
		require.Contains(t, cause.Text, want)
	}
}

func TestAPipelineThatIsFarBehindAndMovesIsHealthyAndSaysWhenItCatchesUp(t *testing.T) {
	survey := surveyOf([]metadata.PartitionStatus{reading("a", ago(23*time.Hour))})
	p := &survey.Partitions[0]

	status := live(survey, time.Minute, func() {
		p.Watermark, p.Changes = p.Watermark.Add(61*PulseInterval), p.Changes+400
	})

	require.True(t, status.Healthy, status.Problems)
	require.InDelta(t, 100, status.Rate, 0.01)
	require.InEpsilon(t, 22*time.Minute, time.Duration(*status.CatchUp), 0.02)

	require.NotContains(t, kinds(live(survey, time.Minute, func() { p.Changes++ })),
		protocol.KindStalled, "it is working through one large transaction")
}

func TestPartitionsThatLeaveTheReadPositionOneByOneAreNoStall(t *testing.T) {
	survey := surveyOf(slices.Repeat([]metadata.PartitionStatus{reading("a", ago(time.Hour))}, 100))
	next := 0
	status := live(survey, time.Minute, func() { survey.Partitions[next].Watermark, next = survey.At, next+1 })
	require.True(t, status.Healthy, status.Problems)
}

func TestTheRateCountsWhatIsDeliveredAndNotWhatIsQueued(t *testing.T) {
	for delivered, want := range map[int64]protocol.Kind{0: protocol.KindStalled, 80: protocol.KindBacklog} {
		survey := surveyOf([]metadata.PartitionStatus{reading("a", surveyedAt)},
			metadata.KeyStatus{Tail: 4000, Oldest: ago(6 * time.Minute)})
		p, queue := &survey.Partitions[0], &survey.Keys[0]

		status := live(survey, 28*time.Second, func() {
			p.Watermark = survey.At
			p.Changes = p.Changes + 100
			queue.Tail = queue.Tail + 100
			queue.Head = queue.Head + delivered
		})

		require.InDelta(t, float64(delivered)/PulseInterval.Seconds(), status.Rate, 0.01)
		require.Equal(t, []protocol.Kind{want}, kinds(status))
	}
}

func TestOnlyARunningPipelineMissesItsWorkers(t *testing.T) {
	survey := surveyOf([]metadata.PartitionStatus{reading("a", surveyedAt)})
	require.True(t, live(survey, PulseInterval, func() {}).Healthy)
	survey.At = survey.At.Add(20 * time.Second)
	require.Equal(t, []protocol.Kind{protocol.KindNoWorker}, kinds(Of(survey)))

	require.Empty(t, In(protocol.Paused, survey).Problems)
	survey.Notes.ResumedAt = survey.At
	require.True(t, Of(survey).Healthy, "the time of a pause does not count")
}

func TestAHeldTableIsOneLineWhateverItsKeys(t *testing.T) {
	key := metadata.KeyStatus{Table: "T", Held: true, Tail: 1, Oldest: ago(time.Minute)}
	table := metadata.KeyStatus{
		Table:      "T",
		Origin:     "*",
		ErrorClass: metadata.TableRefused,
		Failures:   1,
		Hint:       "no column",
		Tail:       50_000,
		Oldest:     surveyedAt,
	}

	status := Of(surveyOf(nil, key, key, key, table))

	require.Equal(t, []protocol.HeldTable{{Table: "T", Queued: 50_003, Oldest: ago(time.Minute), Hint: "no column"}},
		status.HeldTables)
	require.Zero(t, status.HeldKeys)
	require.Len(t, status.Problems, 1)
	require.Contains(t, status.Problems[0], "`tideline keys retry orders --table T`")
}

func TestATransactionalSinkIsConsistentOnlyOnceTheStreamHasPassedWhatWasReadAhead(t *testing.T) {
	survey := surveyOf([]metadata.PartitionStatus{reading("a", ago(time.Second))})
	require.Nil(t, Of(survey).Consistent)
	survey.Pipeline.Settings.Sequencing = tideline.SequencingTransaction
	for ahead, want := range map[time.Duration]bool{time.Second: false, 2 * time.Second: true} {
		survey.Notes.ReadAhead = ago(ahead)
		require.Equal(t, want, *Of(survey).Consistent)
	}
	survey.Partitions = append(survey.Partitions,
		metadata.PartitionStatus{SnapshotTable: "T", StartTimestamp: surveyedAt})
	require.Contains(t, Of(survey).Notices[0], "while tables are being copied")
}

func TestASnapshotThatWaitsForTheSinksTablesBlamesNoReader(t *testing.T) {
	task := reading("task", ago(time.Hour))
	task.SnapshotTable = "items"
	survey := surveyOf([]metadata.PartitionStatus{task})
	status := live(survey, time.Minute, func() {
		making := metadata.Trouble{Problem: metadata.Problem{Hint: metadata.MakingTables}, Slowed: true, At: survey.At}
		survey.Notes.Sinks = map[string]metadata.Trouble{"worker": making}
	})
	require.Contains(t, status.Notices, metadata.MakingTables)
	require.Equal(t, []protocol.Kind{protocol.KindStalled}, kinds(status))
	require.Contains(t, status.Causes[0].Text, "the snapshot waits for the sink to make its tables")
}
