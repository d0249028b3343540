package workflows

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/engine/write"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

type applied = protocol.KeyResult

var (
	keyInput = protocol.KeyInput{Ref: ref, Key: protocol.Key{Table: "T", Hash: "h"}}
	emptied  = applied{Outcome: protocol.Finished, Applied: 1}
	more     = applied{Outcome: protocol.Again, Applied: 100}
)

func refused(head, failures int64) applied {
	return applied{
		Outcome: protocol.Blocked, Class: tideline.BadChange, Detail: "refused", Head: head, Failures: failures,
		Pause: tideline.Duration(write.RetryDelay(tideline.BadChange, int(failures))),
	}
}

func newKey(t *testing.T) *stage { return newStage(t, "orders/key/T/h") }

// apply runs the key's workflow, and returns the head that each turn was asked to skip.
func (s *stage) apply(turns ...turn[applied]) (skips []int64) {
	inputs := script[protocol.ApplyInput](s, protocol.ApplyQueue, turns...)
	s.ExecuteWorkflow(protocol.SequenceKey, keyInput)
	for _, in := range *inputs {
		skips = append(skips, in.Skip)
	}
	return skips
}

func TestAKeyDrainsItsQueueWithoutWaitingAndCompletes(t *testing.T) {
	s := newKey(t)
	s.apply(returns(more), returns(more), returns(emptied))

	var got applied
	require.NoError(t, s.GetWorkflowResult(&got))
	require.Equal(t, applied{Outcome: protocol.Finished, Applied: 201}, got)
	require.Equal(t, seconds(0, 0, 0), s.times)
}

func TestAKeyLooksAgainIfWokenBeforeItCompletes(t *testing.T) {
	for _, last := range []applied{emptied, {Outcome: protocol.Halted}} {
		s := newKey(t)
		s.apply(returns(last, s.signal(protocol.SignalWake), s.signal(protocol.SignalWake)),
			returns(last, s.signal(protocol.SignalSkip)))
		require.NoError(t, s.GetWorkflowError())
		require.Len(t, s.commands, 2, last.Outcome)
	}
}

func TestARefusedChangeIsRetriedWithBackOffOrAtOnceOnRetry(t *testing.T) {
	s := newKey(t)
	var during applied
	s.RegisterDelayedCallback(func() { during = statusOf[applied](s) }, 10*time.Second)
	s.signalAt(30*time.Second, protocol.SignalRetry)

	s.apply(returns(refused(5, 1)), returns(refused(5, 2)),
		returns(refused(5, 500)), returns(refused(5, 501)), returns(emptied))

	require.Equal(t, seconds(0, 2, 6, 26, 30), s.times)
	require.Equal(t, refused(5, 500), during)
}

func TestWhatNeedsAnOperatorIsRetriedSlowly(t *testing.T) {
	s, denied := newKey(t), refused(5, 1)
	denied.Pause = tideline.Duration(write.RetryDelay(tideline.NeedsOperator, 1))
	s.apply(returns(denied), returns(emptied))
	require.Equal(t, 5*time.Second, s.elapsed())
}

func TestAFailedActivityIsRetriedAndShown(t *testing.T) {
	s, outage := newKey(t), fails[applied](errors.New("metadata is unavailable"))
	var during applied
	s.RegisterDelayedCallback(func() { during = statusOf[applied](s) }, 500*time.Millisecond)

	s.apply(outage, outage, returns(emptied))

	require.Equal(t, seconds(0, 0.25, 0.75), s.times)
	require.Equal(t, applied{Outcome: protocol.Blocked, Detail: "metadata is unavailable"}, during)
}

func TestASkipTakesExactlyOneChange(t *testing.T) {
	skipped := applied{Outcome: protocol.Again}
	stuck := returns(refused(5, 9))
	next := returns(refused(6, 9))
	for name, c := range map[string]struct {
		turns func(skip func()) []turn[applied]
		want  []int64
	}{
		"the next change fails too": {func(func()) []turn[applied] {
			return []turn[applied]{stuck, returns(skipped), next}
		}, []int64{0, 5, 0, 0}},
		"the signal is sent twice": {func(skip func()) []turn[applied] {
			return []turn[applied]{stuck, returns(skipped, skip), next}
		}, []int64{0, 5, 0, 0}},
		"the activity dies": {func(func()) []turn[applied] {
			return []turn[applied]{stuck, fails[applied](errors.New("lost")), next, next}
		}, []int64{0, 5, 5, 0, 0}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newKey(t)
			s.signalAt(time.Second, protocol.SignalSkip)
			require.Equal(t, c.want, s.apply(append(c.turns(s.signal(protocol.SignalSkip)), returns(emptied))...))
		})
	}
}

func TestASkipOfAHealthyKeyIsNotSavedForALaterFailure(t *testing.T) {
	s := newKey(t)
	skips := s.apply(returns(more, s.signal(protocol.SignalSkip)),
		returns(more), returns(refused(5, 1)), returns(emptied))
	require.Equal(t, []int64{0, 0, 0, 0}, skips)
}

func TestASkipBeforeTheFailingChangeIsKnownWaitsToNameIt(t *testing.T) {
	s := newKey(t)
	s.signalAt(0, protocol.SignalSkip)
	require.Equal(t, []int64{0, 5}, s.apply(returns(refused(5, 9)), returns(emptied)))
	require.Zero(t, s.elapsed())
}

// throttle has the first write answered with Retry-After, and returns when each write was made.
func (s *stage) throttle(retryAfter time.Duration, meanwhile ...func()) *[]time.Duration {
	writes, throttled := new([]time.Duration), refused(5, 1)
	throttled.Class, throttled.RetryAfter = tideline.Transient, tideline.Duration(retryAfter)
	fake(s, protocol.ApplyQueue, func(in protocol.ApplyInput) (applied, error) {
		if in.Idle {
			return applied{Outcome: protocol.Waiting}, nil
		}
		*writes = append(*writes, s.elapsed())
		if len(*writes) == 1 && retryAfter > 0 {
			return returns(throttled, meanwhile...)()
		}
		return emptied, nil
	})
	return writes
}

func TestRetryAfterIsHonouredThroughWakeUpsWhileTheKeyStaysAlert(t *testing.T) {
	s := newKey(t)
	writes := s.throttle(50 * time.Second)
	s.signalAt(25*time.Second, protocol.SignalWake)

	s.ExecuteWorkflow(protocol.SequenceKey, keyInput)

	require.Equal(t, seconds(0, 50), *writes)
	require.Equal(t, seconds(0, 20, 25, 45, 50), s.times, "it must notice a stop within 30 s")
}

func TestAnOperatorsRetryOverridesRetryAfter(t *testing.T) {
	s := newKey(t)
	writes := s.throttle(time.Hour)
	s.signalAt(3*time.Second, protocol.SignalRetry)
	s.ExecuteWorkflow(protocol.SequenceKey, keyInput)
	require.Equal(t, seconds(0, 3), *writes)
}

func TestRetryAfterOutlivesAContinueAsNew(t *testing.T) {
	first := newKey(t)
	first.throttle(time.Minute, first.growHistory)
	first.ExecuteWorkflow(protocol.SequenceKey, keyInput)
	var next protocol.KeyInput
	first.continued(protocol.SequenceKey, &next)

	second := newKey(t)
	second.SetStartTime(first.Now())
	writes := second.throttle(0)
	second.ExecuteWorkflow(protocol.SequenceKey, next)

	require.Equal(t, seconds(60), *writes)
}

func TestAHotKeyContinuesAsNewWithItsCount(t *testing.T) {
	s := newKey(t)
	s.apply(returns(more), returns(more, s.signal(protocol.SignalWake), s.growHistory))

	var next protocol.KeyInput
	s.continued(protocol.SequenceKey, &next)
	require.Equal(t, keyInput.Ref, next.Ref)
	require.Equal(t, keyInput.Key, next.Key)
	require.EqualValues(t, 200, next.Last.Applied)
}

func TestASkipOutlivesAContinueAsNew(t *testing.T) {
	first := newKey(t)
	first.apply(returns(refused(5, 9), first.signal(protocol.SignalSkip), first.growHistory))
	var next protocol.KeyInput
	first.continued(protocol.SequenceKey, &next)

	second := newKey(t)
	inputs := script[protocol.ApplyInput](second, protocol.ApplyQueue, returns(more), returns(emptied))
	second.ExecuteWorkflow(protocol.SequenceKey, next)

	require.Equal(t, []protocol.ApplyInput{
		{Ref: ref, Key: keyInput.Key, Skip: 5, Ordered: true}, {Ref: ref, Key: keyInput.Key},
	}, *inputs)
}

func TestAHeldKeyCanBeCancelled(t *testing.T) {
	s := newKey(t)
	s.RegisterDelayedCallback(s.CancelWorkflow, time.Second)
	s.apply(returns(refused(5, 9)))
	require.True(t, temporal.IsCanceledError(s.GetWorkflowError()), s.GetWorkflowError())
	require.Len(t, s.commands, 1)
}

func TestAFailedWriteIsAFailedActivityWhoseAdviceFitsTheCause(t *testing.T) {
	for held, advises := range map[bool]func(require.TestingT, any, any, ...any){
		true:  require.Contains,
		false: require.NotContains,
	} {
		s, result := newKey(t), refused(7, 1)
		result.Held = held
		var during applied
		// Late in the pause, since timers go by the wall clock while an activity runs.
		s.RegisterDelayedCallback(func() { during = statusOf[applied](s) }, time.Duration(result.Pause)*9/10)

		s.apply(fails[applied](temporal.NewApplicationError("refused", protocol.ErrorWriteFailed, result)),
			returns(emptied))

		require.Equal(t, result, during)
		advises(t, describeKey(protocol.KeyInput{Last: during}), "skip")
	}
}
