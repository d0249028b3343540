package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

// line is a change as the file sink writes it.
func line(key int, second int64) string {
	c := tideline.Change{
		Key: tideline.Key{
			{Column: tideline.Column{Name: "id"}, Value: json.RawMessage(strconv.Quote(strconv.Itoa(key)))},
		},
		CommitTime: time.Unix(second, 0),
	}
	return string(c.AppendJSON(nil))
}

func read(t *testing.T, lines ...string) ([]arrival, error) {
	path := filepath.Join(t.TempDir(), "output")
	require.NoError(t, os.WriteFile(path, []byte(strings.Join(lines, "\n")), 0o600))
	return tidelineLines.consume(path)
}

func TestChecksFailOnLossReorderingAndRepeats(t *testing.T) {
	a1, a2, b1 := line(1, 10), line(1, 20), line(2, 15)
	for name, c := range map[string]struct {
		lines                      []string
		complete, inOrder, exactly bool
	}{
		"keys interleaved":       {[]string{b1, a1, a2}, true, true, true},
		"one read again":         {[]string{a1, a2, a1, b1}, true, true, false},
		"one key reordered":      {[]string{a2, b1, a1}, true, false, false},
		"one lost":               {[]string{a1, b1}, false, false, false},
		"one lost, one repeated": {[]string{a1, b1, b1}, false, false, false},
		"one invented":           {[]string{a1, a2, b1, line(3, 30)}, false, false, false},
		"nothing":                {nil, false, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			arrivals, err := read(t, c.lines...)
			require.NoError(t, err)
			got := audit(arrivals)
			require.Equal(t, c.complete, got.complete(3) == nil, "complete")
			require.Equal(t, c.inOrder, got.inOrder(3) == nil, "in order")
			require.Equal(t, c.exactly, got.exactly(3) == nil, "exactly")
		})
	}
}

func TestATornLineFailsTheCheck(t *testing.T) {
	whole := line(1, 10)
	_, err := read(t, whole, whole[:len(whole)-20])
	require.ErrorContains(t, err, "line 2")
}

func TestCommitOrderSpansKeys(t *testing.T) {
	arrivals, err := read(t, line(2, 10), line(1, 10), line(1, 20), line(2, 15))
	require.NoError(t, err)
	require.NoError(t, inCommitOrder(arrivals[:3]))
	require.Error(t, inCommitOrder(arrivals))
}
