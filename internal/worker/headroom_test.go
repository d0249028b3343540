package worker

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHeadroomFollowsTheHeapUpAndDown(t *testing.T) {
	resetHeadroom()
	for _, c := range []struct{ kept, room int }{
		{16 << 20, headroom}, {2 * headroom, 2 * headroom}, {5 * headroom, 2 * headroom}, {8 << 20, headroom},
	} {
		kept := make([]byte, c.kept)
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			runtime.GC()
			samples := []metrics.Sample{{Name: "/gc/heap/goal:bytes"}, {Name: "/gc/heap/live:bytes"}}
			metrics.Read(samples)
			require.InEpsilon(t, c.room, samples[0].Value.Uint64()-samples[1].Value.Uint64(), 0.1)
		}, 10*time.Second, 10*time.Millisecond)
		runtime.KeepAlive(kept)
	}
}
