package delivery

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPartitionsWaitForEachOtherOnlyWhileManyAreFinishing(t *testing.T) {
	var r rush
	at := func(milliseconds int64) time.Time { return time.UnixMilli(1e12 + milliseconds) }
	for second := range int64(3) {
		for range rushRate {
			require.Zero(t, r.delay(at(1000*second+100)))
		}
	}
	require.Equal(t, 400*time.Millisecond, r.delay(at(2100)), "one too many")
	require.Equal(t, 200*time.Millisecond, r.delay(at(2300)), "it leaves with the other")
	require.Equal(t, 300*time.Millisecond, r.delay(at(3200)), "the rush lasts into the next second")
	require.Zero(t, r.delay(at(4000)), "and no longer")

	for range 2 * rushRate {
		r.delay(at(5000))
	}
	require.Zero(t, r.delay(at(60_000)), "an old rush is forgotten")
}
