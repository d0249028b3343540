package pipelinefile

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
)

const (
	source  = "source:\n  database: projects/p/instances/i/databases/shop\n  stream: Everything\n"
	minimal = source + "sink:\n  type: jsonl\n  path: orders.jsonl\n"
	clean   = source + `  start: 2026-12-01T00:00:00Z
  snapshot: true
  tables:
    include: [Orders]
sink:
  type: jsonl
  path: größe😀.jsonl
onBadChange: deadLetter
resumeDuration: 90s
limits:
  queuedBytes: 268435456
`
)

// validSinks has every field of every type.
var validSinks = []string{
	`{type: jsonl, path: a/b.jsonl, timeout: 1s}`,
	`{type: webhook, url: "https://example.com/a?b=c", signingSecret: ` +
		`hook, headers: {X-Team: a b}, secretHeaders: {Authorization: token}}`,
	`{type: spanner, database: projects/p/instances/i/databases/copy, ` +
		`rename: {s.A: B}, fixedSchema: true, allowConstraints: true}`,
	`{type: postgres, url: "postgres://u@h:5432/d?user=a@b", passwordSecret: ` +
		`pg, rename: {A: "b c"}, fixedSchema: true, allowConstraints: true}`,
	`{type: bigtable, table: projects/p/instances/i/tables/T, appProfile: one, rename: {A: B}, fixedSchema: true}`,
	`{type: firestore, database: projects/p/databases/(default), rename: {A: B}}`,
	`{type: pubsub, topic: projects/p/topics/changes, endpoint: "us-east1-pubsub.googleapis.com:443", orderingKeys: 8}`,
	`{type: mine, options: {a: " x\n", A: ""}}`,
}

func withSink(sink string) string { return source + "sink: " + sink + "\n" }

func mustParse(t *testing.T, text string) tideline.Pipeline {
	t.Helper()
	p, err := Parse([]byte(text))
	require.NoError(t, err)
	return p
}

func TestEveryDefaultIsFilledIn(t *testing.T) {
	require.Equal(t, tideline.Pipeline{
		Source: tideline.Source{
			Database: "projects/p/instances/i/databases/shop", Stream: "Everything",
			HeartbeatInterval: tideline.Duration(5 * time.Second),
		},
		Metadata: tideline.Metadata{Database: "projects/p/instances/i/databases/tideline"},
		Sink: tideline.SinkConfig{
			Type:    "jsonl",
			Path:    "orders.jsonl",
			Timeout: tideline.Duration(30 * time.Second),
		},
		Sequencing:  tideline.SequencingAuto,
		OnBadChange: tideline.Hold, Shards: 8,
		ResumeDuration:  tideline.Duration(5 * time.Second),
		FailoverTimeout: tideline.Duration(6 * time.Second),
		Limits:          tideline.Limits{KeysInFlight: 20, HeldKeys: 200, QueuedBytes: 1 << 30},
	}, mustParse(t, minimal))
}

func TestOnlyWorkflowSequencingFailsOverSlowlyByDefault(t *testing.T) {
	for sequencing, want := range map[string]time.Duration{
		"auto":        6 * time.Second,
		"workflow":    20 * time.Second,
		"express":     6 * time.Second,
		"transaction": 6 * time.Second,
	} {
		require.EqualValues(t, want, mustParse(t, minimal+"sequencing: "+sequencing).FailoverTimeout, sequencing)
	}
}

func TestAFileAsPeopleSaveItGivesTheSamePipeline(t *testing.T) {
	want := mustParse(t, clean)
	utf16 := func(order unicode.Endianness, bom unicode.BOMPolicy) string {
		text, err := unicode.UTF16(order, bom).NewEncoder().String(clean)
		require.NoError(t, err)
		return text
	}
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	indented, err := json.MarshalIndent(want, "", "\t")
	require.NoError(t, err)
	quoted, err := json.Marshal(clean)
	require.NoError(t, err)
	for name, text := range map[string]string{
		"byte order mark": "\ufeff" + clean,
		"CRLF":            edit("\n", "\r\n"),
		"CR":              edit("\n", "\r"),
		"UTF-16 LE":       utf16(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16 BE":       utf16(unicode.BigEndian, unicode.UseBOM),
		"trailing blanks": edit("\n", " \t\n\t\n"),
		"hard spaces":     edit(" ", "\u00a0"),
		"padded values":   edit("Everything", `" Everything\u200b "`, "stream:", "stream :"),
		"letter case": edit("source", "SOURCE", "type: jsonl",
			"Type: JSONL", "deadLetter", "DEAD_LETTER", "true", "Yes"),
		"snake and kebab":     edit("onBadChange", "on_bad_change", "resumeDuration", "resume-duration"),
		"units":               edit("90s", "1 minute 30 Seconds", "268435456", "256 MiB"),
		"offset":              edit("2026-12-01T00:00:00Z", "2026-12-01 05:30 +0530"),
		"one name for a list": edit("[Orders]", "Orders"),
		"empty fields":        clean + "name:\nmetadata: {}\nsequencing: null\nfailoverTimeout: ''\n",
		"document markers":    "---\n" + clean + "---\n",
		"schema":              "$schema: pipeline.schema.json\n" + clean,
		"JSON":                string(indented),
		"JSON escapes":        strings.NewReplacer("/", `\/`, "😀", `\ud83d\ude00`).Replace(string(indented)),
		"JSON trailing comma": strings.Replace(string(indented), "\n}", ",\n}", 1),
		"code fence":          "```yaml\n" + clean + "```\n",
		"JSON comment":        "// shop\n" + string(indented),
		"JSON floats":         strings.NewReplacer("456", "456.0", ": 200", ": 200.0").Replace(string(indented)),
		"JSON string":         string(quoted),
	} {
		t.Run(name, func(t *testing.T) { require.Equal(t, want, mustParse(t, text)) })
	}
}

func TestAnErrorNamesLineFieldAndCause(t *testing.T) {
	edit := func(from, to string) string { return strings.Replace(minimal, from, to, 1) }
	inSource := func(lines string) string { return edit("sink:", lines+"\nsink:") }
	for _, c := range []struct{ text, want string }{
		{"# nothing\n", "the pipeline is empty"},
		{"[a]", "line 1: want lines of `name: value`"},
		{edit("stream", "straem"), `line 3: source.straem: unknown field; did you mean "stream"?`},
		{edit("  path", "path"), "line 6: path: unknown field; it belongs under sink"},
		{edit("  stream: Everything\n", ""), "line 1: source.stream: missing"},
		{edit("Everything", "a(); DROP"), "line 3: source.stream: want a name"},
		{edit("Everything", "[a]"), "line 3: source.stream: want a single value"},
		{edit("projects/p/", ""), "line 2: source.database: want projects/PROJECT"},
		{edit("  stream", "\tstream"), "line 3: YAML is indented with spaces"},
		{edit("  database", "\tdatabase"), "line 2: YAML is indented with spaces"},
		{edit("  path", " path") + "name: a\n", "line 6: not valid YAML"},
		{edit("orders.jsonl", `"orders.jsonl`) + "name: a\n", "line 6: not valid YAML"},
		{edit("Everything", "*all"), "line 3: a value that starts with *"},
		{edit("orders", "caf\xe9"), "line 6: this is not UTF-8"},
		{strings.Join(strings.Split(minimal, ""), "\x00"), "line 1: this is not UTF-8"}, // UTF-16 with no mark
		{edit("orders", "a\x1b"), "line 6: this is not UTF-8 text, or has a control character"},
		{edit("path: ", "path ") + "name: a\n", "line 6: not valid YAML"},
		{edit("orders.jsonl", "“a.jsonl”"), "line 6: sink.path: the value is in curly quotes"},
		{edit("orders.jsonl", "!env A"), "line 6: sink.path: YAML tags"},
		{edit("orders", "../orders"), "line 6: sink.path: it must stay under"},
		{edit("type: jsonl", "type: jsnol"), `did you mean the type "jsonl"?`},
		{source, "sink.type: missing"},
		{
			minimal + "sequencing: transaction\nonBadChange: deadLetter\n",
			"line 8: onBadChange: deadLetter would take one change out of its transaction",
		},
		{inSource("  where: {Orders: }"), "line 4: source.where.Orders: missing"},
		{inSource("  where: row.Paid"), "line 4: source.where: want lines of `name: value`"},
		{inSource("  where: {Orders: ! row.Gone}"), "line 4: source.where.Orders: YAML drops this !"},
		{inSource("  where:\n    Größe: &a ! (row.N == 1)"), "line 5: source.where.Größe: YAML drops this !"},
		{inSource("  mask: {Orders: {}}"), "line 4: source.mask.Orders: names no column"},
		{
			inSource("  mask: {Orders: {Email: }}"),
			"line 4: source.mask.Orders.Email: missing; want redact, hash or pass",
		},
		{
			inSource("  mask: {Orders: {Email: hashed}}"),
			`line 4: source.mask.Orders.Email: unknown value; did you mean "hash"?`,
		},
		{minimal + "  url: http://a\n", "line 7: sink.url: does not apply to a sink of type jsonl"},
		{minimal + "Sink: {}\n", "line 7: sink: given twice; the first is on line 4"},
		{minimal + "---\n" + minimal, "line 7: a second document"},
		{minimal + "name: a/b\n", "line 7: name: a pipeline's name"},
		{minimal + "audit: {every: 1h}\n", "line 7: audit: this is for a replica, and a jsonl sink keeps none"},
		{minimal + "backfills: manuel\n", `line 7: backfills: unknown value; did you mean "manual"?`},
		{minimal + "audit: {repair: maybe}\n", "line 7: audit.repair: "},
		{minimal + "audit: {every: 0s}\n", "audit.every: 0s is out of range"},
		{minimal + "audit: {rate: 5}\n", "audit.rate: 5 is too few"},
		{minimal + "sequencing: expres\n", `line 7: sequencing: unknown value; did you mean "express"?`},
		{minimal + "resumeDuration: 5\n", "line 7: resumeDuration: the number needs a unit, such as 5s"},
		{minimal + "resumeDuration: 0s\n", "line 7: resumeDuration: 0s is out of range"},
		{minimal + "failoverTimeout: 11m\n", "line 7: failoverTimeout: 11m0s is out of range"},
		{minimal + "limits: {heldKeys: 0}\n", "line 7: limits.heldKeys: want at least 1"},
		{minimal + "limits: {heldKeys: 1.000}\n", "line 7: limits.heldKeys: want a whole number"},
		{minimal + "limits: {queuedBytes: 99999999TiB}\n", "line 7: limits.queuedBytes: the size is too large"},
		{inSource("  start: 2026-12-01 10:00:00"), "line 4: source.start: the time has no time zone"},
		{inSource("  start: 1h ago\n  end: 2h ago"), "line 5: source.end: the end is before source.start, on line 4"},
		{
			inSource("  start: 2026-12-01T10:00:00Z\n  end: 2026-12-01T10:30:00+01:00"),
			"line 5: source.end: the end is before",
		},
		{inSource("  tables:\n    include:\n    - A\n    - B, C"), "line 7: source.tables.include[1]: want one name"},
		{inSource("  columns: {A: {}, a: {}}"), "line 4: source.columns.a: given twice"},
		{
			withSink("{type: spanner, database: projects/p/instances/i/databases/shop}"),
			"sink.database: this is the source database",
		},
		{
			withSink("{type: firestore, database: projects/p/databases/d, rename: {A: x, B: X}}"),
			"sink.rename.B: tables A and B have the same new name",
		},
		{withSink(`{type: webhook, url: "ftp://a"}`), "sink.url: want a URL"},
		{withSink(`{type: webhook, url: "http://a", headers: {A B: c}}`), "not a header's name"},
		{
			withSink(`{type: webhook, url: "http://a", headers: {A: "b\r\nC: d"}}`),
			"sink.headers.A: the value holds a line break",
		},
		{withSink(`{type: webhook, url: "http://a", headers: {Webhook-ID: b}}`), "Tideline sets this header"},
		{withSink(`{type: webhook, url: "http://a", headers: {A: b}, secretHeaders: {a: c}}`), "in sink.headers too"},
		{"{\n\"name\": \"a\",\n\"name\": \"b\"}", "line 3: name: given twice"},
		{"{\n\"name\": \"a\"\n\"source\": {}}", "line 3: not valid YAML or JSON"},
		{"{}\n{}", "line 2: there is more after the closing brace"},
	} {
		_, err := Parse([]byte(c.text))
		assert.ErrorContains(t, err, c.want)
	}
}

func TestASecretInTheFileIsRefusedAndNotEchoed(t *testing.T) {
	for sink, want := range map[string]string{
		`{type: postgres, url: "postgres://u:hunter2@h/d"}`:                          "sink.passwordSecret",
		`{type: postgres, url: "postgres://u:1/hunter2@h/d"}`:                        "sink.passwordSecret",
		`{type: postgres, url: "postgres://u@h/d?pass%77ord=hunter2"}`:               "sink.passwordSecret",
		`{type: postgres, url: "postgres://u@h/d?passfile=hunter2"}`:                 "sink.passwordSecret",
		`{type: postgres, url: "host=h password=hunter2"}`:                           "want a URL",
		`{type: postgres, url:postgres://u:hunter2@h/d}`:                             "space after the colon",
		`{type: webhook, url: "https://u:hunter2@h/"}`:                               "sink.secretHeaders",
		`{type: webhook, url: "https://h", headers: {authorization: hunter2}}`:       "sink.secretHeaders",
		`{type: webhook, url: "https://h", headers: {X-Api-Key: hunter2}}`:           "sink.secretHeaders",
		`{type: webhook, url: "https://h", signingSecret: whsec_hunter2}`:            "not its value",
		`{type: webhook, url: "https://h", secretHeaders: {Cookie: Bearer hunter2}}`: "not its value",
	} {
		_, err := Parse([]byte(withSink(sink)))
		require.ErrorContains(t, err, want, sink)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestAFilePastALimitIsRefused(t *testing.T) {
	var aliases strings.Builder
	aliases.WriteString(source + "  columns:\n    T: &f {include: [" + strings.Repeat("C,", 5000) + "C]}\n")
	for i := range 5000 {
		fmt.Fprintf(&aliases, "    T%d: *f\n", i)
	}
	for _, c := range []struct{ text, want string }{
		{minimal + strings.Repeat("#", MaxBytes), "larger than the limit"},
		{withSink("{type: mine, options: {a: " + strings.Repeat("<", MaxBytes/2) + "}}"), "larger than the limit"},
		{strings.Repeat("[", 100_000), "nested deeper"},
		{strings.Repeat("- ", 100), "nested deeper"},
		{strings.Repeat(`{"a":`, 40_000), "nested deeper"},
		{aliases.String(), "aliases expand"},
		{"source: &s {columns: {A: {include: *s}}}", "want a list"},
	} {
		_, err := Parse([]byte(c.text))
		assert.ErrorContains(t, err, c.want)
	}
}

func TestMomentsAreReadExactlyOrRefused(t *testing.T) {
	noon := time.Date(2026, 12, 1, 12, 0, 0, 0, time.UTC)
	for text, want := range map[string]tideline.Moment{
		"NOW":                            {Relative: true},
		"1.5h ago":                       {Relative: true, Ago: 90 * time.Minute},
		" 2  Days ago":                   {Relative: true, Ago: 48 * time.Hour},
		"010s ago":                       {Relative: true, Ago: 10 * time.Second},
		"2026-12-01t12:00:00.000000001z": {Time: noon.Add(1)},
		"2026-12-01 12:00 UTC":           {Time: noon},
		"2026-12-01 04:00:00-08":         {Time: noon},
		"2026-12-01 13:00:00 +0100 CET":  {Time: noon},
	} {
		got, err := ParseMoment(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
	for _, text := range []string{
		"", "1h", "-1h ago", "5 ago", "1 month ago", "300000 weeks ago",
		"01/02/2026", "1764547200", "2026-12-01", "2026-12-01-05",
		"2026-02-30T00:00:00Z", "2026-12-01 01:00 PM", "2026-12-01 12:00 CST",
		"0001-01-01T00:00:00Z", "9999-12-31T23:00:00-05:00",
	} {
		_, err := ParseMoment(text)
		assert.Error(t, err, text)
	}
}

func TestNearestSuggestsOnlyWhatIsClose(t *testing.T) {
	for name, want := range map[string]string{
		"json":       "jsonl",
		"PostgreSQL": "postgres",
		"web_hok":    "webhook",
		"kinesis":    "",
		"":           "",
	} {
		got, ok := Nearest(name, builtin.Types())
		require.Equal(t, want, got)
		require.Equal(t, want != "", ok)
	}
}

func TestNamesAreSafeInIDsAndCommandLines(t *testing.T) {
	for _, name := range []string{"a", "9.a_B-c", strings.Repeat("a", 100)} {
		require.NoError(t, ValidateName(name))
	}
	for _, name := range []string{"", "-a", "a/b", "a b", "a\n", "é", strings.Repeat("a", 101)} {
		require.Error(t, ValidateName(name), name)
	}
}

// fullTemplate is the template with every commented field switched on.
func fullTemplate() string {
	return regexp.MustCompile(`(?m)^( *)# ( *\w+:)`).ReplaceAllString(Template, "$1$2")
}

func TestTheTemplateShowsTheRealDefaults(t *testing.T) {
	asWritten, full := mustParse(t, Template), mustParse(t, fullTemplate())
	require.Equal(t, "reader", full.Source.Role)
	require.Equal(t, asWritten.Source.HeartbeatInterval, full.Source.HeartbeatInterval)
	full.Name, full.Source = "", asWritten.Source
	require.Equal(t, asWritten, full)
}

func validFiles() []string {
	files := []string{clean, fullTemplate()}
	for _, sink := range validSinks {
		files = append(files, withSink(sink))
	}
	return files
}

func FuzzAPipelineSurvivesItsOwnJSON(f *testing.F) {
	for _, seed := range validFiles() {
		p, err := Parse([]byte(seed))
		require.NoError(f, err)
		encoded, err := json.Marshal(p)
		require.NoError(f, err)
		f.Add([]byte(seed))
		f.Add(encoded)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := Parse(data)
		if err != nil {
			var problem *Error
			require.ErrorAs(t, err, &problem)
			require.NotContains(t, err.Error(), "\x1b")
			return
		}
		encoded, err := json.Marshal(p)
		require.NoError(t, err)
		require.Equal(t, p, mustParse(t, string(encoded)))
		var decoded tideline.Pipeline
		require.NoError(t, json.Unmarshal(encoded, &decoded))
		require.Equal(t, p, decoded)
	})
}
