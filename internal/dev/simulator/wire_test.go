package simulator_test

import (
	"encoding/json"
	"io"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	sim "github.com/tideline-cdc/tideline/internal/dev/simulator"
)

func TestWireFormatEqualsTheEmulators(t *testing.T) {
	for name, dialect := range map[string]sim.Dialect{"googlesql": sim.GoogleSQL, "postgresql": sim.PostgreSQL} {
		t.Run(name, func(t *testing.T) {
			data, err := os.ReadFile("testdata/" + name + ".json")
			require.NoError(t, err)
			want := &spannerpb.PartialResultSet{}
			require.NoError(t, protojson.Unmarshal(data, want))

			// Only times and transaction IDs are taken from the capture.
			r := serve(t, sim.New(sim.Config{Dialect: dialect}))
			var captured []record
			for _, value := range want.GetValues() {
				captured = append(captured, r.decode(want.GetMetadata().GetRowType().GetFields()[0].GetType(), value))
			}
			tl := sim.New(sim.Config{Dialect: dialect, Start: captured[0].Start}, "A", "B")
			table := sim.NewTable("t", sim.Key("k", sim.Int64), sim.Col("a", sim.String), sim.Col("b", sim.Int64))
			steps := []sim.Record{
				table.Insert(
					"A",
					sim.Row{"k": 1, "a": "x"},
				),
				table.Update("A", sim.Row{"k": 1, "a": "x", "b": 2}),
				table.Delete("A", sim.Row{"k": 1}),
			}
			rest := captured[2:]
			for _, capture := range []sim.Capture{
				sim.OldAndNewValues, sim.NewValues, sim.NewRow, sim.NewRowAndOldValues,
			} {
				for _, step := range steps {
					step.Capture = capture
					tl.Transact(rest[0].Commit, sim.Transaction{ID: rest[0].Transaction, Records: []sim.Record{step}})
					rest = rest[1:]
				}
			}
			tl.Heartbeat(rest[0].Timestamp, "B")
			r.Stream = server.Attach(r.Database, tl)
			r.SetRetention(math.MaxInt64)

			got := &spannerpb.PartialResultSet{}
			for _, token := range []string{sim.Root, "A", "B"} {
				messages, _, end := drain(r.bare(token, tl.Config().Start, tl.Last()))
				require.Equal(t, io.EOF, end)
				require.Len(t, messages, 1)
				require.NotContains(t, string(messages[0].GetResumeToken()), "emulator")
				got.Metadata, got.Values = messages[0].GetMetadata(), append(got.Values, messages[0].GetValues()...)
			}
			require.JSONEq(t, protojson.Format(want), protojson.Format(got))
		})
	}
}

func TestEveryTypeArrivesAsDocumented(t *testing.T) {
	moment := time.Date(2026, 1, 2, 3, 4, 5, 6, time.UTC)
	const id = "6f9619ff-8b86-d011-b42d-00c04fc964ff"
	cases := map[string]struct {
		typ         sim.Type
		given, want any
	}{
		"flag":   {sim.Bool, true, true},
		"big":    {sim.Int64, math.MaxInt64, "9223372036854775807"},
		"bare":   {sim.Int64, json.Number("7"), 7.0},
		"single": {sim.Float32, float32(1.5), 1.5},
		"nan":    {sim.Float64, math.NaN(), "NaN"},
		"whole":  {sim.Float64, 2, 2.0},
		"floats": {sim.Array(sim.Float64), []any{math.Inf(1), math.Inf(-1), nil}, []any{"Infinity", "-Infinity", nil}},
		"price": {
			sim.Numeric,
			"1.10",
			"1.10",
		},
		"words":  {sim.Array(sim.String), []any{"<é\x00\"", nil}, []any{"<é\x00\"", nil}},
		"blob":   {sim.Bytes, []byte{0xff}, "/w=="},
		"doc":    {sim.JSON, `{"a":1}`, `{"a":1}`},
		"day":    {sim.Date, moment, "2026-01-02"},
		"moment": {sim.Timestamp, moment, "2026-01-02T03:04:05.000000006Z"},
		"uuid": {
			sim.UUID,
			id,
			id,
		},
		"message": {sim.Proto("x.M"), []byte{8, 1}, "CAE="},
		"choice":  {sim.Enum("x.E"), 2, "2"},
		"novel":   {sim.Type{Code: "GEOGRAPHY"}, "POINT(1 2)", "POINT(1 2)"},
	}
	table, given, want := sim.NewTable("sales.typed", sim.Key("k", sim.String)), sim.Row{"k": nil}, sim.Row{}
	for name, c := range cases {
		table.Columns = append(table.Columns, sim.Col(name, c.typ))
		given[name], want[name] = c.given, c.want
	}
	eachForm(t, func(t *testing.T, config sim.Config) {
		tl := sim.New(config, "P")
		at := tl.Commit(tl.At(1), table.Insert("P", given))
		r := serve(t, tl)
		require.Equal(t, []mod{{sim.Row{"k": nil}, want, sim.Row{}}}, r.read("P", at, at)[0].Mods)

		messages, _, _ := drain(r.bare("P", at, at))
		value := messages[0].GetValues()[0]
		described := protojson.Format(value)
		if config.Mutable {
			described = protojson.Format(r.decodeProto(value))
			require.Regexp(t, `"code":\s+999`, described)
		} else {
			require.Contains(t, described, "GEOGRAPHY")
		}
		require.Contains(t, described, "x.M")
		require.Equal(t, config.Dialect == sim.PostgreSQL, strings.Contains(described, "PG_NUMERIC"))
	})
}

func TestGooglesClientDecodesTheProtoColumn(t *testing.T) {
	r := serve(t, fiveRows(sim.Config{Mutable: true}))
	var message spannerpb.ChangeStreamRecord
	require.NoError(t, r.client.Single().Query(r.ctx, r.statement("P", r.Timeline.At(1), r.Timeline.At(1))).
		Do(func(row *spanner.Row) error { return row.Column(0, &message) }))
	require.Equal(t, "notes", message.GetDataChangeRecord().GetTable())
}

func TestUnknownFieldsAreSentAndChangeNothingElse(t *testing.T) {
	eachForm(t, func(t *testing.T, config sim.Config) {
		usual := serve(t, fiveRows(config))
		config.UnknownFields, config.Start = true, usual.Timeline.Config().Start
		r := serve(t, fiveRows(config))
		require.Equal(t, usual.readAll(config.Start), r.readAll(config.Start))

		messages, _, _ := drain(r.bare("P", config.Start, r.Timeline.Last()))
		var sent proto.Message = messages[0].GetValues()[0]
		if config.Mutable {
			sent = r.decodeProto(messages[0].GetValues()[0])
		}
		wire, err := proto.Marshal(sent)
		require.NoError(t, err)
		require.Contains(t, string(wire), "added_later")
	})
}

func TestMalformedRecordIsServedInItsPlace(t *testing.T) {
	tl := fiveRows(sim.Config{Dialect: sim.PostgreSQL})
	tl.Malformed(tl.At(2.5), "P")
	messages, _, _ := drain(serve(t, tl).bare("P", tl.At(2), tl.At(3)))
	var valid []bool
	for _, value := range messages[0].GetValues() {
		valid = append(valid, json.Valid([]byte(value.GetStringValue())))
	}
	require.Equal(t, []bool{true, false, true}, valid)
}

func TestLargeCellArrivesWholeInSmallChunks(t *testing.T) {
	cell := strings.Repeat("é€", 10<<20/len("é€"))
	for _, name := range []string{"structs", "proto bytes"} {
		tl := sim.New(forms[name], "P")
		at := tl.Commit(
			tl.At(1),
			notes.Insert("P", sim.Row{"id": 1}),
			notes.Insert("P", sim.Row{"id": 2, "note": cell}),
		)
		r := serve(t, tl)
		require.True(t, cell == r.read("P", at, at)[1].Mods[0].New["note"])
		messages, values, end := drain(r.bare("P", at, at))
		require.Equal(t, io.EOF, end)
		require.Equal(t, 2, values)
		for _, message := range messages {
			require.Less(t, proto.Size(message), 1<<20+1024)
			require.Equal(t, message.GetChunkedValue(), len(message.GetResumeToken()) == 0)
		}
	}
}
