package wire

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream"
)

// samples has a value of each type as Spanner gives it, and its spelling in a change.
var samples = []struct {
	wire     object
	name     tideline.Type
	value    any
	spelling string
}{
	{code("BOOL"), "BOOL", true, `true`},
	{code("INT64"), "INT64", "-9223372036854775808", `"-9223372036854775808"`},
	{code("FLOAT32"), "FLOAT32", 0.10000000149011612, `0.1`},
	{code("FLOAT64"), "FLOAT64", 1.7976931348623157e308, `1.7976931348623157e+308`},
	{code("FLOAT64"), "FLOAT64", "-Infinity", `"-Infinity"`},
	{
		code("NUMERIC"),
		"NUMERIC",
		"99999999999999999999999999999.999999999",
		`"99999999999999999999999999999.999999999"`,
	},
	{object{"code": "NUMERIC", "type_annotation": "PG_NUMERIC"}, "PG_NUMERIC", "NaN", `"NaN"`},
	{code("STRING"), "STRING", "é\"\\\n<😀\x00", `"é\"\\\n<😀\u0000"`},
	{code("STRING"), "STRING", strings.Repeat("long", 40), `"` + strings.Repeat("long", 40) + `"`},
	{code("STRING"), "STRING", nil, `null`},
	{code("BYTES"), "BYTES", "AP/+gA==", `"AP/+gA=="`},
	{code("PROTO"), "PROTO", "CAE=", `"CAE="`},
	{code("ENUM"), "ENUM", "2", `"2"`},
	{code("UUID"), "UUID", "9a31411b-caca-4ff1-86e9-39fbd2bc3f39", `"9a31411b-caca-4ff1-86e9-39fbd2bc3f39"`},
	{code("DATE"), "DATE", "0001-01-01", `"0001-01-01"`},
	{code("TIMESTAMP"), "TIMESTAMP", "2026-12-01T01:00:00.120+01:00", `"2026-12-01T00:00:00.12Z"`},
	{code("JSON"), "JSON", "null", `"null"`},
	{
		object{"code": "JSON", "type_annotation": "PG_JSONB"},
		"PG_JSONB",
		`{"n": 9007199254740993}`,
		`"{\"n\": 9007199254740993}"`,
	},
	{code("INTERVAL"), "INTERVAL", "P1Y", `"P1Y"`},
}

func TestEveryTypeHasOneSpellingAloneAndInAnArray(t *testing.T) {
	inEachForm(t, func(t *testing.T, f form) {
		for _, s := range samples {
			c := f.decode(t, insertOf(s.wire, s.value)).Changes[0]
			require.Equal(t, `{"v":`+s.spelling+`}`, string(c.New))
			require.Equal(t, s.name, c.Columns[1].Type)

			c = f.decode(t, insertOf(object{
				"code":               "ARRAY",
				"array_element_type": s.wire,
			}, []any{nil, s.value})).Changes[0]
			require.Equal(t, `{"v":[null,`+s.spelling+`]}`, string(c.New))
			require.Equal(t, "ARRAY<"+s.name+">", c.Columns[1].Type)
		}
	})
}

func TestAbsentNULLAndJSONNullStayApart(t *testing.T) {
	inEachForm(t, func(t *testing.T, f form) {
		columns := []any{
			column("k", code("INT64"), 1),
			column("absent", code("JSON"), 2),
			column("json", code("JSON"), 3),
			column("sql", code("JSON"), 4),
		}
		c := f.decode(t,
			data("UPDATE", columns, mod(object{"k": "1"}, object{"json": "null", "sql": nil}, object{}))).Changes[0]
		require.Equal(t, `{"json":"null","sql":null}`, string(c.New))
		require.Nil(t, c.Old)
		require.True(t, c.Partial)
	})
}

func TestKeysThatLookAlikeAreDifferentRows(t *testing.T) {
	inEachForm(t, func(t *testing.T, f form) {
		var mods []any
		for _, second := range []any{nil, "", "null"} {
			mods = append(mods, mod(object{"k1": "a", "k2": second}, object{}, object{}))
		}
		changes := f.decode(t,
			data("INSERT", []any{column("k1", code("STRING"), 1), column("k2", code("STRING"), 2)}, mods...)).Changes
		ids := make(map[string]bool)
		for i, want := range []string{`null`, `""`, `"null"`} {
			require.EqualValues(t, `T{"k1":"a","k2":`+want+`}`, changes[i].Row)
			ids[changes[i].ID] = true
		}
		require.Len(t, ids, 3)
	})
}

func TestEachRecordIsDecodedByItsOwnColumnList(t *testing.T) {
	inEachForm(t, func(t *testing.T, f form) {
		records, err := plainDecoder().
			decode(f.message(f.row(insertOf(code("STRING"), "NaN")), f.row(insertOf(code("BOOL"), true))))
		require.NoError(t, err)
		require.Equal(t, tideline.TypeString, records[0].Changes[0].Columns[1].Type)
		require.Equal(t, tideline.TypeBool, records[1].Changes[0].Columns[1].Type)
	})
}

func TestATableThatIsLeftOutStillMovesThePosition(t *testing.T) {
	inEachForm(t, func(t *testing.T, f form) {
		d := newDecoder(tideline.Source{Tables: tideline.Filter{Exclude: []string{"t"}}})
		records, err := d.decode(f.message(f.row(insertOf(code("BOOL"), "not even a BOOL"))))
		require.NoError(t, err)
		require.Empty(t, records[0].Changes)
		require.Equal(t, commitTime, records[0].Time)
		require.Equal(t, tideline.Transaction{ID: "txn", Sequence: "00000001", Records: 3, Partitions: 2},
			records[0].Transaction)
	})
}

func TestTheRowOfATableWithoutKeyColumnsArrives(t *testing.T) {
	inEachForm(t, func(t *testing.T, f form) {
		for _, keys := range []object{nil, {}} {
			c := f.decode(t, data("INSERT", []any{column("level", code("INT64"), 1)},
				mod(keys, object{"level": "3"}, nil))).Changes[0]
			require.Contains(t, string(c.AppendJSON(nil)), `"key":{},"new":{"level":"3"}`)
			require.EqualValues(t, "T{}", c.Row)
		}
		_, err := plainDecoder().decode(
			f.message(f.row(with(insertOf(code("BOOL"), true), "mods", []any{mod(nil, object{"v": true}, nil)}))))
		require.ErrorContains(t, err, `column "k" is missing`)
	})
}

func TestPartitionRecordsAreDecoded(t *testing.T) {
	at, all := commitTime.Format(time.RFC3339Nano), forms(rand.New(rand.NewPCG(2, 2)))
	children := object{"child_partitions_record": object{"start_timestamp": at, "child_partitions": []any{
		object{"token": "C", "parent_partition_tokens": []any{"A", "B"}},
		object{"token": "D", "parent_partition_tokens": []any{nil}},
	}}}
	for _, name := range []string{"struct", "json"} {
		want := stream.Record{
			Kind: stream.Children,
			Time: commitTime,
			Partitions: []stream.Partition{
				{Token: "C", Parents: []string{"A", "B"}}, {Token: "D", Parents: []string{""}},
			},
		}
		require.Equal(t, want, all[name].decode(t, children), name)
	}
	require.Equal(t, stream.Record{Kind: stream.PartitionEnd, Time: commitTime},
		all["proto"].decode(t, object{"partition_end_record": object{"end_timestamp": at}}))
	require.Equal(t,
		stream.Record{Kind: stream.PartitionStart, Time: commitTime, Partitions: []stream.Partition{{Token: "A"}}},
		all["proto"].decode(t,
			object{"partition_start_record": object{"start_timestamp": at, "partition_tokens": []any{"A"}}}))
	require.Equal(t, stream.Record{Kind: stream.Move, Time: commitTime, MoveIn: []string{"A"}, MoveOut: []string{"B"}},
		all["proto"].decode(t, object{"partition_event_record": object{
			"commit_timestamp": at,
			"move_in_events":   []any{object{"source_partition_token": "A"}},
			"move_out_events":  []any{object{"destination_partition_token": "B"}},
		}}))
}

func TestAMalformedRecordIsAnErrorThatQuotesNoRowData(t *testing.T) {
	const secret = "hunter2"
	row := func() object { return insertOf(code("STRING"), secret) }
	inEachForm(t, func(t *testing.T, f form) {
		for name, bad := range map[string]*structpb.Value{
			"not an INT64":    f.row(insertOf(code("INT64"), secret)),
			"not a FLOAT64":   f.row(insertOf(code("FLOAT64"), secret)),
			"not a TIMESTAMP": f.row(insertOf(code("TIMESTAMP"), secret)),
			"not an array":    f.row(insertOf(object{"code": "ARRAY", "array_element_type": code("STRING")}, secret)),
			"no key":          f.row(with(row(), "mods", []any{mod(object{}, object{"v": secret}, object{})})),
			"no mods":         f.row(with(row(), "mods", []any{})),
			"no transaction":  f.row(with(row(), "server_transaction_id", "")),
			"no time":         f.row(with(row(), "commit_timestamp", nil)),
			"unknown op":      f.row(with(row(), "mod_type", "MERGE")),
			"unknown kind":    f.row(object{"future_record": object{"v": secret}}),
			"broken text":     structpb.NewStringValue(`{"data_change_record":{"mods":"` + secret),
		} {
			records, err := plainDecoder().decode(f.message(f.row(row()), bad, f.row(row())))
			require.ErrorIs(t, err, ErrMalformed, name)
			require.NotContains(t, err.Error(), secret, name)
			require.Len(t, records, 1, "%s: only what came before it is returned", name)
		}
	})
}

func capture(dialect string) []byte {
	var message spannerpb.PartialResultSet
	if err := protojson.Unmarshal(must(os.ReadFile("testdata/"+dialect+".json")), &message); err != nil {
		panic(err)
	}
	return must(proto.Marshal(&message))
}

func TestTheEmulatorsOwnRecordsAreDecoded(t *testing.T) {
	for _, dialect := range []string{"googlesql", "postgresql"} {
		records, err := plainDecoder().decode(capture(dialect))
		require.NoError(t, err)
		var got strings.Builder
		for _, record := range records {
			for _, c := range record.Changes {
				fmt.Fprintf(&got, "%s %s %s %s\n", c.Columns[1].Type, c.Op, c.Key, c.New)
			}
		}
		require.Equal(t, string(must(os.ReadFile("testdata/"+dialect+".txt"))), got.String())
	}
}
