package shape

import (
	"encoding/json"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// A cells is a row's values, or nil for no row.
type cells map[string]json.RawMessage

func (c cells) String() string {
	if c == nil {
		return ""
	}
	text, _ := json.Marshal(c)
	return string(text)
}

// conditions have their meaning in Go beside them.
var conditions = map[string]func(state, n string) bool{
	"row.State == 'a'":                   func(state, _ string) bool { return state == `"a"` },
	"row.State != 'a' && row.N > 1":      func(state, n string) bool { return state == `"b"` && n == `"2"` },
	"row.State == null || !(row.N == 1)": func(state, n string) bool { return state == "null" || n == `"2"` },
	"row.Id == 7":                        func(_, _ string) bool { return true },
}

// Keys are independent, so one key's history stands for any stream.
func TestASinkThatAppliesTheShapedChangesHoldsTheShapedRow(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		where := rapid.SampledFrom(slices.Sorted(maps.Keys(conditions))).Draw(t, "where")
		mask := rapid.MapOf(rapid.SampledFrom([]string{"State", "N"}),
			rapid.SampledFrom([]tideline.Mask{"redact", "hash"})).Draw(t, "mask")
		replica := rapid.Bool().Draw(t, "replica")
		oldValues := !replica || rapid.Bool().Draw(t, "old values")
		s, masking := shapeOf(where, mask), shapeOf("", mask)

		var row cells
		var held string
		snapshot := rapid.IntRange(0, 8).Draw(t, "snapshot")
		for step := range 12 {
			if step == snapshot && row != nil {
				read := rowcodec.Change{Change: change(tideline.Insert, row.String(), "")}
				require.NoError(t, s.Read(&read))
				held = string(read.New)
			}
			var c tideline.Change
			c, row = drawChange(t, row, replica)
			if !oldValues {
				c.Old = nil
			}
			if step < snapshot {
				continue
			}
			kept, err := s.Apply([]rowcodec.Change{{Change: c}}, replica)
			require.NoError(t, err)
			for _, c := range kept {
				if !replica {
					require.Equal(t, held == "", c.Op == tideline.Insert, "an event sink's history makes sense")
				}
				held = string(c.New)
			}
			var want rowcodec.Change
			if row != nil && conditions[where](string(row["State"]), string(row["N"])) {
				want.Change = change(tideline.Insert, row.String(), "")
				require.NoError(t, masking.Read(&want))
			}
			require.Equal(t, string(want.New), held)
		}
	})
}

// drawChange returns a change as NEW_ROW_AND_OLD_VALUES has it, and the row after it.
func drawChange(t *rapid.T, row cells, mayReplace bool) (tideline.Change, cells) {
	next := cells{
		"State": json.RawMessage(rapid.SampledFrom([]string{`"a"`, `"b"`, "null"}).Draw(t, "state")),
		"N":     json.RawMessage(rapid.SampledFrom([]string{`"1"`, `"2"`, "null"}).Draw(t, "n")),
	}
	written := rapid.SampledFrom([]string{"State", "N", "delete", "replace"}).Draw(t, "write")
	switch {
	case row == nil, written == "replace" && mayReplace:
		return change(tideline.Insert, next.String(), ""), next
	case next[written] == nil:
		return change(tideline.Delete, "", row.String()), nil
	default:
		updated := maps.Clone(row)
		updated[written] = next[written]
		return change(tideline.Update, updated.String(), cells{written: row[written]}.String()), updated
	}
}
