package partition

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/checkpoint"
	"github.com/tideline-cdc/tideline/internal/lane"
	"github.com/tideline-cdc/tideline/internal/position"
)

// A markedFeed keeps the time of each mark that it is sent.
type markedFeed struct {
	lane.Feed
	times []time.Time
}

func (*markedFeed) Add(*record) error { return nil }

func (f *markedFeed) Send(mark checkpoint.Mark) { f.times = append(f.times, mark.Position.Time) }

// A merge may stop between any two commit times, also among records that came together.
func TestUnderAMergeEachCommitTimeGetsAMark(t *testing.T) {
	for merged, want := range map[bool][]time.Time{true: {at(10), at(11), at(12)}, false: nil} {
		feed := new(markedFeed)
		r := &Reader{scan: *newScan(), feed: feed}
		r.scan.ungated = merged
		for i, second := range []int{11, 11, 12, 13} {
			require.NoError(t, r.apply(t.Context(), new(data(second, position.RecordID(i+1)))))
		}
		require.Equal(t, want, feed.times)
	}
}
