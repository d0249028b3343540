package engine

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/control/supervisor"
)

func TestFiftyPipelinesOnAnyNumberOfWorkersStayWithinTemporalsVisibilityLimit(t *testing.T) {
	for _, workers := range []int{1, 5, 100} {
		synctest.Test(t, func(t *testing.T) {
			const seconds = 600
			looks := 0
			ask := func(context.Context, string) ([]supervisor.Poller, error) {
				looks++
				pollers := make([]supervisor.Poller, workers)
				for i := range pollers {
					pollers[i].At = time.Now()
				}
				return pollers, nil
			}
			p := peers{queues: make(map[string]*look)}
			for range seconds {
				for range 50 {
					require.Len(t, p.of(t.Context(), ask, "tideline-shards", time.Time{}), workers)
				}
				time.Sleep(time.Second)
			}
			require.LessOrEqual(t, workers*looks, 2*seconds, "%d workers", workers)
			require.GreaterOrEqual(t, looks, seconds/60, "a worker that joins must be noticed")
		})
	}
}
