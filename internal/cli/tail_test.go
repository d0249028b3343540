package cli

import (
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

func orderChange(op tideline.Op, id, newValues, oldValues string) tideline.Change {
	key := tideline.Column{Name: "OrderId", Type: tideline.TypeInt64}
	c := tideline.Change{
		Table: "Orders", Op: op, Key: tideline.Key{{Column: key, Value: []byte(`"` + id + `"`)}},
		CommitTime: time.Date(2026, 12, 1, 9, 30, 0, 123456000, time.UTC),
		Columns: []tideline.Column{
			key, {Name: "Total", Type: tideline.TypeNumeric}, {Name: "Note", Type: tideline.TypeString},
		},
	}
	if newValues != "" {
		c.New = tideline.Values(newValues)
	}
	if oldValues != "" {
		c.Old = tideline.Values(oldValues)
	}
	return c
}

func printed(t *testing.T, asJSON bool, changes ...tideline.Change) string {
	var out strings.Builder
	printer := newTailPrinter(&out, asJSON, false)
	require.NoError(t, printer.print(changes))
	require.NoError(t, printer.flush())
	return out.String()
}

func TestTailShowsATransactionAsBracketedLines(t *testing.T) {
	require.Equal(t, `2026-12-01T09:30:00.123456Z ┌ insert Orders(OrderId=43)  Total=5  Note="NULL"
2026-12-01T09:30:00.123456Z │ update Orders(OrderId=42)  Total=24.9 → 19.9  Note="gift" → NULL
2026-12-01T09:30:00.123456Z └ delete Orders(OrderId=7)  Total=12
`, printed(t, false,
		orderChange(tideline.Insert, "43", `{"Note":"NULL","Total":"5"}`, ""),
		orderChange(tideline.Update, "42", `{"Note":null,"Total":"19.9"}`, `{"Note":"gift","Total":"24.9"}`),
		orderChange(tideline.Delete, "7", "", `{"Total":"12"}`)))
}

func TestTailCutsALongValueBetweenCharacters(t *testing.T) {
	line := printed(t, false, orderChange(tideline.Insert, "1", `{"Note":"`+strings.Repeat("é", 5000)+`"}`, ""))
	require.True(t, strings.HasSuffix(line, "é…(9,803 more bytes)\n"), line)
}

func TestNoRowCanSteerTheTerminalThroughTail(t *testing.T) {
	for _, text := range []string{`\u001b[2J\nforged`, "\u009b2J", "\u202e", "\x7f", "\u2028"} {
		c := orderChange(tideline.Insert, "1", `{"Note":"<é`+text+`"}`, "")
		for _, asJSON := range []bool{false, true} {
			line := strings.TrimSuffix(printed(t, asJSON, c), "\n")
			require.False(t, strings.ContainsFunc(line, func(r rune) bool { return !unicode.IsGraphic(r) }), "%q", line)
			require.Contains(t, line, "<é")
			if asJSON {
				require.JSONEq(t, string(c.AppendJSON(nil)), line)
			}
		}
	}
}
