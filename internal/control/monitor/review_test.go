package monitor

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/control/status"
)

func TestAnyNumberOfPipelinesStayWithinSpannersAdminLimit(t *testing.T) {
	const seconds = 3600
	reviewsOf := func(pipelines int) (reviews int) {
		var last time.Time
		for at := last; at.Sub(time.Time{}) < seconds*time.Second; at = at.Add(status.PulseInterval) {
			if isReviewDue(last, at, pipelines) {
				last = at
				reviews += pipelines
			}
		}
		return reviews
	}
	for _, pipelines := range []int{1, 50, 500} {
		require.LessOrEqual(t, reviewsOf(pipelines), 2*seconds, "%d pipelines", pipelines)
	}
	require.GreaterOrEqual(t, reviewsOf(1), seconds/10)
}
