package gate_test

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/order/gate"
	"github.com/tideline-cdc/tideline/internal/order/position"
)

func at(n int) time.Time { return time.Unix(1e9, int64(n)) }

// An event is a source partition's data record, or its move-out to a destination.
type event struct {
	at          int
	destination string
}

// The model is the list of the source's events that are not handed over yet.
func TestAMoveInWaitsExactlyUntilItsSourceHasHandedOver(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		move := event{1 + random.IntN(5), "us"}
		events := []event{move}
		for range 10 {
			events = append(events, event{random.IntN(8), []string{"", "other"}[random.IntN(2)]})
		}
		random.Shuffle(len(events), func(i, j int) { events[i], events[j] = events[j], events[i] })
		slices.SortStableFunc(events, func(a, b event) int { return a.at - b.at })

		var source gate.Progress
		for i, e := range events {
			if e.destination == "" {
				source.Position.See(at(e.at), position.RecordID(i))
			} else {
				source.Position.MoveOut(at(e.at), e.destination)
			}
			require.Equal(t, e.at >= move.at, gate.Reached(at(move.at))(source), "seed %d", seed)
			require.Equal(t, !slices.Contains(events[i+1:], move), gate.MovedOut(at(move.at), "us")(source), "seed %d",
				seed)
			require.False(t, gate.Finished(source))
		}
	}
}

func TestAFinishedPartitionHoldsNoGate(t *testing.T) {
	for _, condition := range []gate.Condition{gate.Finished, gate.Reached(at(5)), gate.MovedOut(at(5), "us")} {
		require.True(t, condition(gate.Progress{Finished: true}))
	}
}

func TestAnUndiscoveredParentShutsTheGateUntilTheReadPositionComesToIt(t *testing.T) {
	g := gate.Gate{At: at(5), On: []string{"done", "slow", "unknown"}, Until: gate.Finished}
	known := map[string]gate.Progress{"done": {Finished: true}, "slow": {}}

	require.Equal(t, []string{"slow", "unknown"}, g.Waiting(known, at(4)))
	require.Equal(t, []string{"slow"}, g.Waiting(known, at(5)))
	require.Equal(t, []string{"done", "slow", "unknown"}, g.On)
}
