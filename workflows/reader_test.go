package workflows

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/mock"
	"github.com/stretchr/testify/require"
	enumspb "go.temporal.io/api/enums/v1"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/converter"
	"go.temporal.io/sdk/temporal"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

type read = protocol.PartitionResult

var (
	shardInput = protocol.ShardInput{Ref: ref, Shard: 3}
	readToEnd  = read{Outcome: protocol.Finished}
	unserved   = read{Outcome: protocol.Waiting, Detail: "another mask key"}
)

func newShard(t *testing.T) *stage { return newStage(t, "orders/shard/3") }

func (s *stage) read(turns ...turn[read]) {
	script[protocol.ShardInput](s, protocol.StreamShard, turns...)
	s.ExecuteWorkflow(protocol.ReadShard, shardInput)
}

func (s *stage) admit(hashes ...string) func() {
	var keys []protocol.Key
	for _, hash := range hashes {
		keys = append(keys, protocol.Key{Table: "T", Hash: hash})
	}
	return func() { s.SignalWorkflow(protocol.SignalAdmit, keys) }
}

func activityQueue(into *string) func(*activity.Info, context.Context, converter.EncodedValues) {
	return func(info *activity.Info, _ context.Context, _ converter.EncodedValues) { *into = info.TaskQueue }
}

func TestKeysAreAdmittedOnceWhileTheReadGoesOn(t *testing.T) {
	s := newShard(t)
	script[protocol.ShardInput](s, protocol.StreamShard, returns(readToEnd))
	s.OnActivity(protocol.StreamShard, mock.Anything, mock.Anything).After(time.Minute).Return(readToEnd, nil)
	s.RegisterDelayedCallback(s.admit("a", "b", "a"), time.Second)

	s.ExecuteWorkflow(protocol.ReadShard, shardInput)

	require.NoError(t, s.GetWorkflowError())
	require.Equal(t, []string{"StreamShard", "start orders/key/T/a", "start orders/key/T/b"}, s.commands)
	require.Equal(t, seconds(0, 1, 1), s.times)
}

func TestAnActiveKeyIsSignalledAndAClosedOneAdmittedAgain(t *testing.T) {
	s := newShard(t)
	s.running["orders/key/T/active"], s.closing["orders/key/T/closing"] = true, 1

	s.read(returns(readToEnd, s.admit("active", "closing")))

	require.Equal(t, []string{
		"StreamShard", "start orders/key/T/active", "start orders/key/T/closing",
		"wake orders/key/T/active", "wake orders/key/T/closing", "start orders/key/T/closing",
	}, s.commands)
	require.True(t, s.running["orders/key/T/closing"])
}

func TestAKeyThatNeverStopsClosingIsLeftToSupervision(t *testing.T) {
	s := newShard(t)
	s.closing["orders/key/T/a"] = 1000

	s.read(returns(readToEnd, s.admit("a")))

	require.NoError(t, s.GetWorkflowError())
	require.Len(t, s.timesOf("start"), maxAdmissions)
}

func TestAWorkerThatCanServeIsWaitedForOnTimersThatAWakeUpEnds(t *testing.T) {
	s, shut := newShard(t), returns(unserved)
	var during read
	s.RegisterDelayedCallback(func() { during = statusOf[read](s) }, 10*time.Second)
	s.signalAt(14*time.Second, protocol.SignalWake)

	s.read(shut, shut, shut, shut, shut, shut, returns(readToEnd))

	require.Equal(t, seconds(0, 0.5, 1.5, 3.5, 7.5, 12.5, 14), s.timesOf("StreamShard"))
	require.Equal(t, unserved, during)
}

func TestAWakeUpDuringAReadIsNotLost(t *testing.T) {
	s := newShard(t)
	s.read(returns(unserved, s.signal(protocol.SignalWake)), returns(readToEnd))
	require.Equal(t, seconds(0, 0), s.timesOf("StreamShard"))
}

func TestAFailedReadShowsItsCauseAndADeadWorkersIsTakenOverAtOnce(t *testing.T) {
	s, failed := newShard(t), fails[read](errors.New("no access"))
	var during read
	s.RegisterDelayedCallback(func() { during = statusOf[read](s) }, 2*time.Second)

	s.read(failed, failed, fails[read](temporal.NewTimeoutError(enumspb.TIMEOUT_TYPE_HEARTBEAT, nil)),
		returns(readToEnd))

	require.Equal(t, seconds(0, 1, 3, 3), s.timesOf("StreamShard"))
	require.Equal(t, read{Outcome: protocol.Blocked, Detail: "no access"}, during)
}

func TestAReadThatLastedResetsTheBackOffThoughItFailed(t *testing.T) {
	s, failed := newShard(t), fails[read](errors.New("cut off"))
	s.commandTakes = map[int]time.Duration{4: time.Hour}
	s.read(failed, failed, failed, failed, returns(readToEnd))
	require.Equal(t, seconds(0, 1, 3, 7, 3608), s.timesOf("StreamShard"))
}

func TestAHaltedShardClosesUnlessItWasWokenMeanwhile(t *testing.T) {
	s, halted := newShard(t), read{Outcome: protocol.Halted}
	s.read(returns(halted, s.signal(protocol.SignalWake)), returns(halted))
	require.NoError(t, s.GetWorkflowError())
	require.Equal(t, []string{"StreamShard", "StreamShard"}, s.commands)
}

func TestAShardContinuesAsNewOnlyOnceEveryAdmissionIsConfirmed(t *testing.T) {
	s := newShard(t)
	s.startTakes = 10 * time.Second
	s.RegisterDelayedCallback(s.admit("during a start"), 5*time.Second)
	s.RegisterDelayedCallback(s.admit("during the sleep"), 20100*time.Millisecond)

	s.read(returns(unserved, s.admit("during the read"), s.growHistory))

	var next protocol.ShardInput
	s.continued(protocol.ReadShard, &next)
	require.Equal(t, shardInput, next)
	require.Equal(t, map[string]bool{
		"orders/key/T/during the read":  true,
		"orders/key/T/during a start":   true,
		"orders/key/T/during the sleep": true,
	}, s.running)
}

func TestCancellingAShardDoesNotCancelItsKeys(t *testing.T) {
	s := newShard(t)
	s.startTakes = 10 * time.Second
	s.RegisterDelayedCallback(s.CancelWorkflow, time.Second)

	s.read(returns(unserved, s.admit("a")))

	require.True(t, temporal.IsCanceledError(s.GetWorkflowError()), s.GetWorkflowError())
	require.True(t, s.running["orders/key/T/a"])
}

func TestAKeyThatNoWorkflowIDCouldNameIsDropped(t *testing.T) {
	s := newShard(t)
	s.read(returns(readToEnd, s.admit(strings.Repeat("h", 2000), "", "good")))
	require.Equal(t, map[string]bool{"orders/key/T/good": true}, s.running)
}

func TestAShardWithNoWorkClosesUnlessItWasWokenMeanwhile(t *testing.T) {
	s := newStage(t, "orders/shard/3")
	var queue string
	s.SetOnActivityStartedListener(activityQueue(&queue))
	script[protocol.ShardInput](s, protocol.StreamShard,
		returns(readToEnd, s.signal(protocol.SignalWake)), returns(readToEnd))

	s.ExecuteWorkflow(protocol.ReadShard, protocol.ShardInput{Ref: ref, Shard: 3})

	require.NoError(t, s.GetWorkflowError())
	require.Equal(t, []string{"StreamShard", "StreamShard"}, s.commands)
	require.Equal(t, "queue-shards", queue)
}

func TestAShardIsOfferedAgainAtOnceWithTheExcuseOfTheWorkerBefore(t *testing.T) {
	s, excuse := newShard(t), &protocol.Excuse{Worker: "w1", Reason: "no access"}
	excused := fails[read](temporal.NewNonRetryableApplicationError(excuse.Reason, protocol.ErrorExcused, nil, excuse))
	turns := append(slices.Repeat([]turn[read]{excused}, protocol.MostOffers+1), returns(readToEnd))
	inputs := script[protocol.ShardInput](s, protocol.StreamShard, turns...)

	s.ExecuteWorkflow(protocol.ReadShard, shardInput)

	require.Equal(t, seconds(0, 0, 0, 0, 0, 0, 0.5, 0.5), s.timesOf("StreamShard"))
	require.Equal(t, shardInput, (*inputs)[0])
	require.Equal(t, protocol.ShardInput{Ref: ref, Shard: 3, Excuse: excuse}, (*inputs)[1])
}
