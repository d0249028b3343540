package tideline_test

import (
	"bytes"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

var orderID = tideline.Column{Name: "OrderId", Type: tideline.TypeInt64}

var update = tideline.Change{
	ID: "5d1c0e7a9b3f48c2a6e4d8f0b2c47e19", Table: "Orders", Op: tideline.Update,
	Key: tideline.Key{{Column: orderID, Value: []byte(`"42"`)}},
	New: tideline.Values(`{"Note":null,"Total":"19.9"}`), Old: tideline.Values(`{"Note":"gift","Total":"24.9"}`),
	Partial: true, CommitTime: time.Date(2026, 12, 1, 9, 30, 0, 123456000, time.UTC),
	Transaction: tideline.Transaction{
		ID:              "MTIzNDU2Nzg5",
		Tag:             "app=checkout",
		Sequence:        "00000000",
		Records:         3,
		Partitions:      2,
		LastInPartition: true,
	},
	Columns: []tideline.Column{
		orderID, {Name: "Total", Type: tideline.TypeNumeric}, {Name: "Note", Type: tideline.TypeString},
	},
}

// Users' programs and stored queues depend on these lines. Fields may only be added.
var golden = []struct {
	change tideline.Change
	line   string
}{
	{update, `{"id":"5d1c0e7a9b3f48c2a6e4d8f0b2c47e19","table":"Orders","op":"update","key":{"OrderId":"42"},` +
		`"new":{"Note":null,"Total":"19.9"},"old":{"Note":"gift","Total":"24.9"},"partial":true,"snapshot":false,` +
		`"commitTime":"2026-12-01T09:30:00.123456000Z","transaction":{"id":"MTIzNDU2Nzg5","tag":"app=checkout",` +
		`"sequence":"00000000","system":false,"records":3,"partitions":2,"lastInPartition":true},` +
		`"types":{"OrderId":"INT64","Total":"NUMERIC","Note":"STRING"}}`},
	{
		tideline.Change{
			ID:          "1",
			Table:       "sales.Orders",
			Op:          tideline.Delete,
			Key:         tideline.Key{{Column: orderID, Value: []byte(`null`)}},
			Snapshot:    true,
			CommitTime:  time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC),
			Transaction: tideline.Transaction{Tag: "a\"\n<é", System: true, Last: true},
			Columns:     []tideline.Column{orderID},
		},
		`{"id":"1","table":"sales.Orders","op":"delete","key":{"OrderId":null},` +
			`"new":null,"old":null,"partial":false,"snapshot":true,` +
			`"commitTime":"2026-12-01T00:00:00.000000000Z","transaction":{"id":"","tag":"a\"\n<é",` +
			`"sequence":"","system":true,"records":0,"partitions":0,"lastInPartition":false,"last":true},` +
			`"types":{"OrderId":"INT64"}}`,
	},
}

func TestTheChangeJSONNeverChanges(t *testing.T) {
	for _, g := range golden {
		require.Equal(t, g.line, string(g.change.AppendJSON(nil)))
		var read tideline.Change
		require.NoError(t, json.Unmarshal([]byte(strings.Replace(g.line, "{", `{"future":[1],`, 1)), &read))
		require.Equal(t, g.change, read)
	}
}

func TestAChangeStoredWithoutCountsIsStillRead(t *testing.T) {
	stored := strings.Replace(golden[0].line, `,"records":3,"partitions":2,"lastInPartition":true`, "", 1)
	want := update
	want.Transaction.Records = 0
	want.Transaction.Partitions = 0
	want.Transaction.LastInPartition = false
	var read tideline.Change
	require.NoError(t, json.Unmarshal([]byte(stored), &read))
	require.Equal(t, want, read)
}

func TestTheReferenceShowsARealChange(t *testing.T) {
	reference, err := os.ReadFile("docs/reference/change-json.md")
	require.NoError(t, err)
	_, example, _ := bytes.Cut(reference, []byte("```json"))
	example, _, _ = bytes.Cut(example, []byte("```"))
	var line bytes.Buffer
	require.NoError(t, json.Compact(&line, example))
	require.Equal(t, string(update.AppendJSON(nil)), line.String())
}

func TestCommitTimesSortAsText(t *testing.T) {
	var lines []string
	for i, after := range []time.Duration{0, 1, 10, 100 * time.Millisecond, time.Second - 1, time.Second} {
		zone := time.FixedZone("", -i*3600)
		c := tideline.Change{CommitTime: update.CommitTime.Truncate(time.Second).Add(after).In(zone)}
		lines = append(lines, string(c.AppendJSON(nil)))
	}
	require.True(t, slices.IsSorted(lines), lines)
}

func TestValuesTellAbsentFromNULLFromJSONNull(t *testing.T) {
	values := tideline.Values(`{"nested":{"absent":1},"sql":null,"json":"null","big":9007199254740993}`)
	for column, want := range map[string]string{
		"absent": ``,
		"sql":    `null`,
		"json":   `"null"`,
		"big":    `9007199254740993`,
	} {
		got, present := values.Get(column)
		require.Equal(t, want, string(got))
		require.Equal(t, want != "", present)
	}
	require.Error(t, json.Unmarshal([]byte(`[1]`), &values))
}

func FuzzChangeUnmarshalJSON(f *testing.F) {
	for _, g := range golden {
		f.Add([]byte(g.line))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		var first, second tideline.Change
		if first.UnmarshalJSON(input) != nil {
			return
		}
		if year := first.CommitTime.UTC().Year(); year < 0 || year > 9999 { // no time of Spanner's
			return
		}
		line := first.AppendJSON(nil)
		require.NotContains(t, string(line), "\n")
		require.NoError(t, second.UnmarshalJSON(line))
		require.Equal(t, string(line), string(second.AppendJSON(nil)))
	})
}

func BenchmarkChangeUnmarshalJSON(b *testing.B) {
	body := []byte(
		`{"id":"0123456789abcdef0123456789abcdef","table":"items","op":"update","key":{"id":"12345"},"new":{"a":"` +
			strings.Repeat("x", 200) +
			`"},"old":null,"partial":false,"snapshot":false,"commitTime":"2026-12-01T10:00:00.123456000Z",` +
			`"transaction":{"id":"abcdefghijklmnop","tag":"","sequence":"00000001","system":false,` +
			`"records":400,"partitions":8,"lastInPartition":false},"types":{"id":"INT64","a":"STRING"}}`)
	b.ReportAllocs()
	for b.Loop() {
		var c tideline.Change
		require.NoError(b, c.UnmarshalJSON(body))
	}
}
