package workflows

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

const resumeDuration = 5 * time.Second

var (
	file  = json.RawMessage(`{"source":{"stream":"Everything"}}`)
	began = protocol.Began{Term: protocol.Term{Ref: ref, Epoch: 7}, ResumeDuration: tideline.Duration(resumeDuration)}
)

// A round is a stage whose activities describe a healthy, quiet pipeline,
// until a test changes the fields.
type round struct {
	*stage
	survey  protocol.Survey
	groups  []protocol.Group
	orphans protocol.Orphans

	begins    *[]protocol.BeginInput
	published *[]protocol.PublishInput
	fetches   *[]protocol.FetchInput
	searches  *[]protocol.OrphanInput
	states    []protocol.State
}

func newRound(t *testing.T) *round {
	r := &round{stage: newStage(t, "orders")}
	r.survey.Status = protocol.Status{
		Pipeline: "orders", State: protocol.Running, Sequencing: tideline.SequencingWorkflow,
		At: origin, Watermark: origin.Add(-time.Second), Partitions: protocol.PartitionCounts{Running: 1},
	}
	done := returns(struct{}{})
	r.begins = script[protocol.BeginInput](r.stage, protocol.BeginEpoch, returns(began))
	r.published = script[protocol.PublishInput](r.stage, protocol.PublishWatermark, done)
	script[protocol.GroupInput](r.stage, protocol.MarkScheduled, done)
	script[protocol.GroupInput](r.stage, protocol.ClaimGroup, returns(true))
	fake(r.stage, protocol.FetchWatermark, func(protocol.Term) (protocol.Survey, error) { return r.survey, nil })
	r.searches = fake(r.stage, protocol.FindOrphans, func(protocol.OrphanInput) (protocol.Orphans, error) {
		return r.orphans, nil
	})
	r.fetches = fake(r.stage,
		protocol.FetchPartitions, func(in protocol.FetchInput) (groups []protocol.Group, _ error) {
			for _, g := range r.groups {
				if g.CreatedAt.After(in.After) {
					groups = append(groups, g)
				}
			}
			return groups, nil
		})
	fake(r.stage, protocol.SetPipelineState, func(in protocol.StateInput) (struct{}, error) {
		r.survey.Status.State, r.states = in.State, append(r.states, in.State)
		return done()
	})
	return r
}

func underWay() *carry { return &carry{Began: began} }

func (r *round) run(previous *carry) { r.ExecuteWorkflow(protocol.DetectPartitions, file, previous) }

// next runs a round whose history fills up during its first timer, and returns what it hands on.
func (r *round) next(previous *carry) *carry { return r.nextAfter(resumeDuration, previous) }

func (r *round) nextAfter(lasts time.Duration, previous *carry) (next *carry) {
	r.t.Helper()
	r.RegisterDelayedCallback(func() { r.SetContinueAsNewSuggested(true) }, lasts-time.Millisecond)
	r.run(previous)
	var nextFile json.RawMessage
	r.continued(protocol.DetectPartitions, &nextFile, &next)
	require.JSONEq(r.t, string(file), string(nextFile))
	return next
}

func (r *round) status() protocol.Status { return statusOf[protocol.Status](r.stage) }

func (r *round) requireFailure(errorType, text string) {
	r.t.Helper()
	var failure *temporal.ApplicationError
	require.ErrorAs(r.t, r.GetWorkflowError(), &failure)
	require.Equal(r.t, errorType, failure.Type())
	require.Contains(r.t, failure.Message(), text)
	require.Equal(r.t, protocol.Stopped, r.status().State)
	require.Contains(r.t, fmt.Sprint(r.status().Problems), text)
}

func group(second int, shards ...int64) protocol.Group {
	return protocol.Group{CreatedAt: origin.Add(time.Duration(second) * time.Second), Shards: shards, Size: len(shards)}
}

func TestAPassTakesItsStepsInOrder(t *testing.T) {
	r := newRound(t)
	r.survey.Publish, r.groups = true, []protocol.Group{group(1, 0, 1), group(2), group(3, 2)}

	next := r.next(nil)

	require.Equal(t, []string{
		"BeginEpoch", "FetchWatermark", "PublishWatermark", "FindOrphans", "FetchPartitions",
		"MarkScheduled", "ClaimGroup", "start orders/shard/0", "start orders/shard/1",
		"MarkScheduled", "ClaimGroup",
		"MarkScheduled", "ClaimGroup", "start orders/shard/2",
	}, r.commands)
	require.Equal(t, []protocol.PublishInput{{Term: began.Term, Watermark: r.survey.Status.Watermark}}, *r.published)
	require.True(t, (*r.searches)[0].All, "a new execution checks everything")
	require.Equal(t, group(3).CreatedAt, next.Cursor)
	require.Equal(t, began.Term, next.Term)
	require.False(t, next.Recheck)
}

func TestAQuietRoundIsTwoActivitiesAndATimer(t *testing.T) {
	r, previous := newRound(t), underWay()
	previous.Cursor = origin

	r.next(previous)

	require.Equal(t, []string{"FetchWatermark", "FetchPartitions"}, r.commands)
	require.Equal(t, origin, (*r.fetches)[0].After)
	require.Equal(t, resumeDuration, r.elapsed())
}

func TestAStartCopiedFromAnotherExecutionTakesANewEpoch(t *testing.T) {
	r, copied := newRound(t), underWay()
	copied.Term.Owner, copied.Pause = "an earlier first run", true

	require.False(t, r.next(copied).Pause)
	require.Len(t, *r.begins, 1)
	require.Equal(t, "orders", (*r.begins)[0].Pipeline)
}

func TestAnEmptyTableCompletesWithASummary(t *testing.T) {
	r := newRound(t)
	r.survey.Done = true
	want := protocol.Summary{Pipeline: "orders", Watermark: origin, Partitions: 3, Changes: 9}
	script[protocol.Term](r.stage, protocol.CompletePipeline, returns(&want))

	r.run(underWay())

	var got protocol.Summary
	require.NoError(t, r.GetWorkflowResult(&got))
	require.Equal(t, want, got)
	require.Equal(t, []string{"FetchWatermark", "CompletePipeline"}, r.commands)
	require.Equal(t, protocol.Completed, r.status().State)
	require.Equal(t, origin, r.status().Watermark)
}

func TestAnEmptyTableWithALaterEndStartsTheNewRoot(t *testing.T) {
	r := newRound(t)
	r.survey.Done, r.groups = true, []protocol.Group{group(1, 0)}
	script[protocol.Term](r.stage, protocol.CompletePipeline, returns[*protocol.Summary](nil))

	r.next(underWay())

	require.True(t, r.running["orders/shard/0"])
}

func TestARefusedClaimStopsThePipelineAndStartsNothingMore(t *testing.T) {
	r := newRound(t)
	r.groups = []protocol.Group{group(1, 0), group(2, 1), group(3, 2)}
	script[protocol.GroupInput](r.stage, protocol.ClaimGroup, returns(true), returns(false))

	r.run(underWay())

	r.requireFailure(protocol.ErrorSuperseded, "another execution now owns the pipeline")
	require.Equal(t, []string{"MarkScheduled", "ClaimGroup"}, after(r.commands, "start orders/shard/0"))
}

func TestASupersededStepStopsThePipeline(t *testing.T) {
	r := newRound(t)
	script[protocol.Term](r.stage, protocol.FetchWatermark,
		fails[protocol.Survey](temporal.NewNonRetryableApplicationError("gone", protocol.ErrorSuperseded, nil)))

	r.run(underWay())

	r.requireFailure(protocol.ErrorSuperseded, "epoch 7")
	require.Empty(t, r.states, "the state belongs to the new owner")
}

func TestABadPipelineFailsWithItsOwnMessage(t *testing.T) {
	r := newRound(t)
	begins := script[protocol.BeginInput](r.stage, protocol.BeginEpoch,
		fails[protocol.Began](
			temporal.NewNonRetryableApplicationError("source.stream: absent", protocol.ErrorInvalidPipeline, nil)))

	r.run(nil)

	r.requireFailure(protocol.ErrorInvalidPipeline, "source.stream: absent")
	require.Len(t, *begins, 1)
}

func TestAWakeUpRunsAnExtraPassAndLeavesTheTimerAlone(t *testing.T) {
	r := newRound(t)
	r.survey.Suspects = true
	r.RegisterDelayedCallback(func() {
		r.SignalWorkflowSkippingWorkflowTask(protocol.SignalWake, nil)
		r.SignalWorkflow(protocol.SignalWake, "any payload")
	}, 2*time.Second)
	r.next(underWay())
	require.Equal(t, seconds(0, 2), r.timesOf("FetchWatermark"), "wake-ups that wait together share a pass")
	require.Equal(t, seconds(0, 2), r.timesOf("FindOrphans"), "a new queue's drainer is asked for in this way")
	require.Equal(t, resumeDuration, r.elapsed())
}

func TestARoundEndsWithThePassThatClaimsAGroupAndHandsOnAnOrder(t *testing.T) {
	r := newRound(t)
	r.RegisterDelayedCallback(func() { r.groups = []protocol.Group{group(1, 0)} }, 12*time.Second)
	script[protocol.GroupInput](r.stage, protocol.ClaimGroup, returns(true, r.signal(protocol.SignalPause)))
	next := r.nextAfter(time.Hour, underWay())
	require.Equal(t, seconds(0, 5, 10, 15), r.timesOf("FetchWatermark"))
	require.Equal(t, 15*time.Second, r.elapsed())
	require.Equal(t, group(1).CreatedAt, next.Cursor)
	require.True(t, next.Pause, "it came during the round's last step")
}

func TestSupervisionStartsOrphansWhateverTheCursorSays(t *testing.T) {
	r := newRound(t)
	r.survey.Suspects = true
	r.orphans = protocol.Orphans{Shards: []int64{0, 1}, Keys: []protocol.Key{{Table: "T", Hash: "h"}}}
	r.running["orders/shard/1"] = true

	r.next(underWay())

	require.Equal(t, []string{
		"start orders/key/T/h", "start orders/shard/0",
		"start orders/shard/1", "wake orders/shard/1", "FetchPartitions",
	}, after(r.commands, "FindOrphans"))
	require.False(t, (*r.searches)[0].All)
	require.Equal(t, roundBudget-3, (*r.fetches)[0].Budget)
}

func TestASpentBudgetEndsTheRoundSoonAndStartsInPages(t *testing.T) {
	r := newRound(t)
	for i := range roundBudget {
		r.orphans.Keys = append(r.orphans.Keys, protocol.Key{Table: "T", Hash: fmt.Sprint(i)})
	}
	r.survey.Suspects, r.startTakes = true, time.Minute
	r.signalAt(time.Minute/2, protocol.SignalWake) // while an activity runs, the real clock can fire this too

	r.next(underWay())

	starts := r.timesOf("start")
	require.Len(t, r.running, roundBudget)
	require.Equal(t, seconds(0, 60, 120), []time.Duration{starts[startPage-1], starts[startPage], starts[2*startPage]})
	require.Len(t, *r.fetches, 1, "a spent round takes no wake-up")
	require.Equal(t, 3*time.Minute+shortestWait, r.elapsed())
}

func TestALongHistoryLeavesLaterGroupsToTheNextRound(t *testing.T) {
	r := newRound(t)
	r.groups = []protocol.Group{group(1, 0), group(2, 1)}
	script[protocol.GroupInput](r.stage, protocol.ClaimGroup, returns(true, r.growHistory))

	require.Equal(t, group(1).CreatedAt, r.next(underWay()).Cursor)
	require.Equal(t, map[string]bool{"orders/shard/0": true}, r.running)
}

func TestARoundOutlastsItsTimerToConfirmAStart(t *testing.T) {
	r := newRound(t)
	r.groups, r.startTakes = []protocol.Group{group(1, 0)}, time.Minute

	r.next(underWay())

	require.True(t, r.running["orders/shard/0"])
}

func TestAPauseLastsOverRoundsAndAResumeChecksEverything(t *testing.T) {
	first := newRound(t)
	first.signalAt(time.Second, protocol.SignalPause)
	paused := first.next(underWay())
	require.Equal(t, []protocol.State{protocol.Paused}, first.states)
	require.Equal(t, protocol.Paused, first.status().State)

	second := newRound(t)
	second.survey.Status.State, second.survey.Suspects = protocol.Paused, true
	second.groups = []protocol.Group{group(1, 0)}
	second.signalAt(3*time.Second, protocol.SignalResume)
	require.False(t, second.next(paused).Pause)

	require.Equal(t, []protocol.State{protocol.Running}, second.states)
	require.Equal(t, seconds(3), second.timesOf("FindOrphans"))
	require.True(t, (*second.searches)[0].All)
	require.Equal(t, seconds(3), second.timesOf("start"))
}

func TestAPauseDuringAnOutageIsHandedToTheNextRound(t *testing.T) {
	r := newRound(t)
	script[protocol.Term](r.stage, protocol.FetchWatermark, fails[protocol.Survey](errors.New("unavailable")))
	r.signalAt(2*time.Second, protocol.SignalPause)

	require.True(t, r.next(&carry{Began: began, Status: r.survey.Status}).Pause)
	require.Equal(t, protocol.Paused, r.status().Pending)
}

// The SDK keeps no order between signals of two names.
func TestOfAPauseAndAResumeThatWaitTogetherTheLastWins(t *testing.T) {
	for last, orders := range map[protocol.State][2]string{
		protocol.Paused:  {protocol.SignalResume, protocol.SignalPause},
		protocol.Running: {protocol.SignalPause, protocol.SignalResume},
	} {
		for _, paused := range []bool{false, true} {
			r, previous := newRound(t), underWay()
			previous.Pause = paused
			if paused {
				r.survey.Status.State = protocol.Paused
			}
			script[protocol.Term](r.stage, protocol.FetchLastOrder, returns(last))
			r.RegisterDelayedCallback(func() {
				r.SignalWorkflowSkippingWorkflowTask(orders[0], nil)
				r.SignalWorkflow(orders[1], nil)
			}, time.Second)

			require.Equal(t, last == protocol.Paused, r.next(previous).Pause, "%v while paused is %t", orders, paused)
		}
	}
}

func TestARoundGoesOnPassingUntilItsHistoryIsFull(t *testing.T) {
	r := newRound(t)
	r.survey.AllClaimed, r.survey.Publish = true, true

	r.nextAfter(10*time.Minute, underWay())

	require.Len(t, r.timesOf("FetchWatermark"), int(10*time.Minute/resumeDuration))
	require.Equal(t, len(r.commands), r.local, "quiet passes add few events")
}

func TestAFailureOfSupervisionDoesNotKeepNewPartitionsWaiting(t *testing.T) {
	r := newRound(t)
	r.groups = []protocol.Group{group(1, 0)}
	script[protocol.OrphanInput](r.stage, protocol.FindOrphans, fails[protocol.Orphans](errors.New("rate limit")))

	require.True(t, r.next(nil).Recheck, "supervision is tried again")

	require.True(t, r.running["orders/shard/0"])
	require.Contains(t, fmt.Sprint(r.status().Problems), "rate limit")
}

func TestAGroupIsHandedToItsShards(t *testing.T) {
	r := newRound(t)
	r.groups = []protocol.Group{{CreatedAt: origin, Shards: []int64{0, 3}, Size: 2000}}
	r.survey.Suspects, r.orphans = true, protocol.Orphans{Shards: []int64{protocol.DrainerShard}}

	r.next(underWay())

	require.Equal(t, map[string]bool{"orders/queues": true, "orders/shard/0": true, "orders/shard/3": true}, r.running)
}

func TestAnInputThatNoActivityCouldTakeFailsTheStartWithItsCause(t *testing.T) {
	for cause, input := range map[string][]byte{
		"not JSON":    []byte("source:\n  stream: a"),
		"larger than": []byte(`"` + strings.Repeat("<", 500<<10) + `"`),
	} {
		r := newRound(t)
		r.ExecuteWorkflow(protocol.DetectPartitions, input, (*carry)(nil))
		r.requireFailure(protocol.ErrorInvalidPipeline, cause)
		require.Empty(t, r.commands)
	}
}

func TestACancelRecordsTheStopAndSparesAChildBeingStarted(t *testing.T) {
	r := newRound(t)
	r.groups, r.startTakes = []protocol.Group{group(1, 0)}, 2*time.Second
	r.RegisterDelayedCallback(r.CancelWorkflow, time.Second)

	r.run(underWay())

	require.True(t, temporal.IsCanceledError(r.GetWorkflowError()), r.GetWorkflowError())
	require.Equal(t, []protocol.State{protocol.Stopped}, r.states)
	require.Equal(t, protocol.Stopped, r.status().State)
	require.True(t, r.running["orders/shard/0"], "it stops by itself, after recording its position")
}

func TestACancelEndsThePipelineEvenInAnOutage(t *testing.T) {
	r := newRound(t)
	script[protocol.StateInput](r.stage, protocol.SetPipelineState, fails[struct{}](errors.New("unavailable")))
	r.RegisterDelayedCallback(r.CancelWorkflow, time.Second)

	r.run(underWay())

	require.True(t, temporal.IsCanceledError(r.GetWorkflowError()), r.GetWorkflowError())
	require.Less(t, r.elapsed(), resumeDuration)
}

func TestAnOutageShowsInStatusUntilAPassSucceeds(t *testing.T) {
	r := newRound(t)
	outage := fails[protocol.Survey](errors.New("spanner is unavailable"))
	script[protocol.Term](r.stage, protocol.FetchWatermark, outage, outage, outage, returns(r.survey))
	var during protocol.Status
	r.RegisterDelayedCallback(func() { during = r.status() }, 3*time.Second)
	r.signalAt(4*time.Second, protocol.SignalWake)

	r.next(underWay())

	require.Len(t, during.Problems, 1)
	require.Contains(t, during.Problems[0], "check the metadata database: spanner is unavailable")
	require.Empty(t, r.status().Problems)
}

// In a real outage each attempt hangs until its deadline, so a pass takes far longer than the timer.
func TestAnOutageStaysInStatusWhileTheNextRoundIsTrying(t *testing.T) {
	first, outage := newRound(t), fails[protocol.Survey](errors.New("spanner is unavailable"))
	script[protocol.Term](first.stage, protocol.FetchWatermark, outage)
	previous := first.next(underWay())

	second := newRound(t)
	script[protocol.Term](second.stage, protocol.FetchWatermark, outage)
	var during protocol.Status
	second.RegisterDelayedCallback(func() { during = second.status() }, 500*time.Millisecond)
	second.next(previous)

	require.Contains(t, fmt.Sprint(during.Problems), "spanner is unavailable")
}

func TestTextFromOutsideStaysTextInTheUI(t *testing.T) {
	details := describePipeline(protocol.Status{
		State: protocol.Running, Problems: []string{"![x](y)\n<b>"}, Snapshot: []protocol.TableProgress{{Table: "a`b"}},
	})
	require.Contains(t, details, `!\[x\](y) \<b\>`)
	require.Contains(t, details, "`a b`")
}
