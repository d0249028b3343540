package audit

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

func TestCheckEventsFailsOnLossAndOnReordering(t *testing.T) {
	sale := func(product int, sold string, second int64) Event {
		return Event{RowID{"Products", product}, tideline.Update, map[string]string{"Sold": sold}, time.Unix(second, 0)}
	}
	a1 := sale(1, "1", 1)
	b1 := sale(2, "1", 2)
	a2 := sale(1, "2", 3)
	gone := Event{RowID: a1.RowID, Op: tideline.Delete, Commit: time.Unix(4, 0)}
	altered := sale(1, "7", 3)
	written := []Event{a1, b1, a2, gone}

	for name, c := range map[string]struct {
		delivered []Event
		want      Verdict
		failure   string
	}{
		"all in order":         {delivered: written},
		"rows overtake others": {delivered: []Event{a1, a2, gone, b1}},
		"a late repeat":        {delivered: []Event{a1, b1, a2, a1, gone}, want: Verdict{Repeats: 1}},
		"nothing arrives":      {nil, Verdict{Lost: written}, "4 changes were lost"},
		"a repeat hides no loss": {
			[]Event{a1, b1, a1, gone}, Verdict{Lost: []Event{a2}, Repeats: 1}, "1 changes were lost",
		},
		"a row's changes swap": {[]Event{a2, a1, b1, gone}, Verdict{Reordered: []Event{a2}}, "1 reordered"},
		"a repeat mends no order": {
			[]Event{a1, b1, gone, a2, gone}, Verdict{Reordered: []Event{gone}, Repeats: 1}, "1 reordered",
		},
		"a value differs": {
			[]Event{a1, b1, altered, gone}, Verdict{Lost: []Event{a2}, Unknown: []Event{altered}}, "1 never written",
		},
	} {
		t.Run(name, func(t *testing.T) {
			got := CheckEvents(written, c.delivered)
			require.Equal(t, c.want, got)
			if c.failure == "" {
				require.NoError(t, got.Err())
			} else {
				require.ErrorContains(t, got.Err(), c.failure)
			}
		})
	}
}
