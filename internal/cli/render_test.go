package cli

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

var noon = time.Date(2026, 12, 1, 12, 0, 0, 0, time.UTC)

func TestOutsideTextCannotSteerATerminal(t *testing.T) {
	const hostile = "é\x1b[2J\n\u009b\u202e\x7f"
	require.Equal(t, `é\x1b[2J\n\u009b\u202e\x7f\xff"`, safe(hostile+"\xff\""))

	var encoded strings.Builder
	require.NoError(t, writeJSON(&encoded, hostile, false))
	require.Equal(t, `"é\u001b[2J\n\u009b\u202e\u007f"`+"\n", encoded.String())

	r := &statusReport{Errors: []string{hostile}, Status: protocol.Status{
		Problems: []string{hostile},
		HeldKeys: 1,
		Held:     []protocol.HeldKey{{Table: hostile, Hint: hostile}},
		Snapshot: []protocol.TableProgress{{Table: hostile}},
	}}
	raw := json.RawMessage(hostile)
	for _, text := range []string{
		renderStatus(r, style{}), renderLine(r), renderCheck(checkResult{Detail: hostile}, false),
		renderKeys([]keyView{{Table: hostile, Key: raw, Error: "x" + hostile, Hint: hostile}}, noon, false),
		renderLetters("p", []letterView{{Table: hostile, Key: raw, Error: hostile}}),
		renderOrders("p", []*keyOrder{{Table: hostile, Key: raw, Error: hostile}}),
	} {
		require.Contains(t, text, `\x1b[2J`)
		require.False(t, strings.ContainsAny(text, "\x1b\u009b\u202e\x7f"), text)
	}
}

func TestStatusLeadsWithItsVerdictAndHasBarsOnlyOnATerminal(t *testing.T) {
	r := &statusReport{Rate: new(12.5), Status: protocol.Status{
		Pipeline: "orders",
		Healthy:  true,
		State:    protocol.Running,
		At:       noon,
		Lag:      tideline.Duration(90 * time.Second),
		Changes:  1234567,
		Snapshot: []protocol.TableProgress{{Table: "Orders", Rows: 5000, Chunks: 4, ChunksDone: 1}},
	}}
	plain := renderStatus(r, style{})
	require.Regexp(t, `(?s)^orders is running and healthy\n.*Lag +1m30s\n.*1,234,567 `+
		`\(12.5 a second delivered\).*Orders  1 of 4 chunks  5,000 rows`, plain)
	require.NotContains(t, plain, "\x1b")
	require.Regexp(t, "(?s)\x1b\\[1;32mrunning.*Orders +25% \\|█{5} {15}\\|  1 of 4",
		renderStatus(r, style{true, true}))
	require.Equal(t, "   0% |"+strings.Repeat(" ", 20)+"|", bar(0, 0))
	require.Equal(t, " 100% |"+strings.Repeat("█", 20)+"|", bar(4, 4))

	r.HeldKeys = 2
	r.Judge()
	require.Regexp(t,
		"^orders is running and needs attention\n\nHeld: .* 2 keys; `tideline keys orders`", renderStatus(r, style{}))
}

func TestAFrameCountsWrappedRowsAndNeverScrolls(t *testing.T) {
	frame := palette(true).bad("0123456789") + "\n" + "日本語日本語\n" + "last\n"
	_, height := fit(frame, 10, 20)
	require.Equal(t, 4, height)
	cut, height := fit(frame, 10, 4)
	require.Equal(t, 4, height)
	require.NotContains(t, cut, "last")
}

func TestAMergedPartitionIsDrawnOnceWithBothParents(t *testing.T) {
	l := lineage{{ID: "root"},
		{ID: "old", Parents: []string{"root"}},
		{ID: "older", Parents: []string{"old"}},
		{ID: "a", Parents: []string{"older"}},
		{ID: "b", Parents: []string{"a"}}, {ID: "c", Parents: []string{"a"}}, {ID: "d", Parents: []string{"b", "c"}}}
	for i := range l {
		l[i].State = metadata.Finished
	}
	require.Regexp(t, `\nolder .*\n└─ a .*\n   ├─ b .*\n   │  └─ d .*merge of b \+ c\n   └─ c .*merged into d\n$`,
		l.recent().tree(noon))
	require.Contains(t, l.mermaid(), "  p_b --> p_d\n  p_c --> p_d\n")
}

func TestATypedKeyIsSpelledAsTheStreamSpellsIt(t *testing.T) {
	table := schema.Table{Name: "T", PrimaryKey: []string{"at", "n"}, Columns: []tideline.Column{
		{Name: "n", Type: tideline.TypeNumeric}, {Name: "at", Type: tideline.TypeTimestamp},
	}}
	for _, args := range [][]string{
		{"2026-12-01T13:00:00.50+01:00", "01.50"},
		{"N=1.5", "at=2026-12-01T12:00:00.5Z"},
		{`{"n":1.5,"at":"2026-12-01T12:00:00.5Z"}`},
	} {
		row, err := parseRow(table, args)
		require.NoError(t, err)
		require.Equal(t, `{"n":"1.5","at":"2026-12-01T12:00:00.5Z"}`, row.Key.String())
	}
	for _, args := range [][]string{{"1.5"}, {"n=1", "n=2"}, {"noon", "1"}, {`{"n":1,"x":2}`}} {
		_, err := parseRow(table, args)
		require.Error(t, err, args)
	}
}

func TestAnAmbiguousPrefixChoosesNothing(t *testing.T) {
	self := func(id string) string { return id }
	chosen, err := choose([]string{"ab1", "ab2", "c"}, self, []string{"c", "AB2", "c"}, "key", "")
	require.NoError(t, err)
	require.Equal(t, []string{"ab2", "c"}, chosen)
	_, err = choose([]string{"ab1", "ab2"}, self, []string{"ab"}, "key", "")
	require.Equal(t, exitBadInput, codeOf(err))
	_, err = choose([]string{"ab1"}, self, []string{""}, "key", "")
	require.Equal(t, exitNotFound, codeOf(err))
}

func TestSkippingIsNotAdvisedInAnOutage(t *testing.T) {
	healthy := keyView{}
	outage := keyView{Class: tideline.Transient}
	refused := keyView{Class: tideline.BadChange}
	require.Empty(t, advice("orders", []keyView{healthy}))
	require.Contains(t, advice("orders", []keyView{healthy, outage}), "outage")
	require.NotContains(t, advice("orders", []keyView{healthy, outage}), "keys skip")
	require.Contains(t, advice("orders", []keyView{outage, refused}), "keys skip orders ID")
}

func TestACopySaysHowLongItStillTakes(t *testing.T) {
	require.Equal(t, "Copying: 250,000 of 1,000,000 rows (25%), 5,000 a second, about 2m30s left",
		renderCopying(250_000, 1_000_000, 5000))
	require.Equal(t, "Copying: 12 of 12 rows (100%)",
		renderCopying(12, 10, 0), "the table has shrunk since it was read")
	require.Equal(t, "Copying: 7 rows", renderCopying(7, 0, 1))
}

func TestDifferencesNameEachSettingAndShowNoToken(t *testing.T) {
	stored := tideline.Pipeline{
		Name:       "old",
		Shards:     2,
		Sequencing: tideline.SequencingWorkflow,
		Sink:       tideline.SinkConfig{URL: "https://h/?token=a"},
	}
	wanted := tideline.Pipeline{
		Name:       "new",
		Sequencing: tideline.SequencingExpress,
		Sink:       tideline.SinkConfig{URL: "https://h/?token=b"},
	}
	wanted.Source.Where = map[string]string{"Orders": "row.N > 1"}
	var lines []string
	for _, d := range differences(stored, wanted) {
		lines = append(lines, d.String())
	}
	require.Equal(t, []string{
		`~ sequencing: "workflow" -> "express"`, "- shards: 2",
		"~ sink.url (its value is not shown)", `+ source.where.Orders: "row.N > 1"`,
	}, lines)
}
