package rowcodec_test

import (
	"encoding/json"
	"math"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

var header = rowcodec.Header{
	Op: tideline.Insert, CommitTime: time.Date(2026, 12, 1, 0, 0, 0, 123456000, time.UTC),
	Transaction: tideline.Transaction{ID: "txn", Sequence: "00000001"},
}

// encode makes the changes of a table with the key k and the columns v and w, all of one type.
func encode(
	of tideline.Type, h rowcodec.Header, filter tideline.Filter, keys, values string,
) ([]rowcodec.Change, error) {
	layout, err := rowcodec.NewLayout("Orders", []rowcodec.Column{
		{Column: tideline.Column{Name: "k", Type: of}, Key: true},
		{Column: tideline.Column{Name: "v", Type: of}}, {Column: tideline.Column{Name: "w", Type: of}},
	}, schema.Select(tideline.Source{Columns: map[string]tideline.Filter{"orders": filter}}))
	if err != nil {
		return nil, err
	}
	return new(rowcodec.Encoder).Append(nil, layout, &h, rowcodec.Mod{Keys: []byte(keys), New: []byte(values)})
}

func spell(of tideline.Type, value string) (string, error) {
	changes, err := encode(of, header, tideline.Filter{}, `{"k":null}`, `{"v":`+value+`}`)
	if err != nil {
		return "", err
	}
	spelled, _ := changes[0].New.Get("v")
	return string(spelled), nil
}

var spellings = []struct {
	of          tideline.Type
	given, want string
}{
	{"INT64", `9007199254740993`, `"9007199254740993"`},
	{"NUMERIC", `99999999999999999999999999999.999999999`, `"99999999999999999999999999999.999999999"`},
	{"FLOAT64", `1.0`, `1`},
	{"FLOAT64", `-0.0`, `-0`},
	{"FLOAT64", `1e+15`, `1000000000000000`},
	{"FLOAT64", `5e-324`, `5e-324`},
	{"FLOAT64", `"NaN"`, `"NaN"`},
	{"FLOAT32", `3.4028234663852886e+38`, `3.4028235e+38`},
	{"FLOAT32", `"Infinity"`, `"Infinity"`},
	{"STRING", `"\u00e9\/\ud83d\ude00\u000a"`, `"é/😀\n"`},
	{"STRING", `"\\u0041"`, `"\\u0041"`},
	{"TIMESTAMP", `"1-01-01T00:00:00Z"`, `"0001-01-01T00:00:00Z"`},
	{"TIMESTAMP", `"9999-12-31T23:59:59.999999999+00:00"`, `"9999-12-31T23:59:59.999999999Z"`},
	{"JSON", `{"n":9007199254740993}`, `"{\"n\":9007199254740993}"`},
	{"ARRAY<INT64>", `[ "1", "NULL", null ]`, `["1",null,null]`},
	{"ARRAY<STRING>", `["NULL"]`, `["NULL"]`},
	{"ARRAY<BOOL>", `[]`, `[]`},
	{"ARRAY<BOOL>", `null`, `null`},
	{"FUTURE", "{ \"a\":\n[1.50] }", `{"a":[1.50]}`},
}

func TestValuesGetTheirOneSpellingWithoutLoss(t *testing.T) {
	for _, s := range spellings {
		got, err := spell(s.of, s.given)
		require.NoError(t, err, "%s %s", s.of, s.given)
		require.Equal(t, s.want, got, "%s %s", s.of, s.given)
	}
}

func TestAValueOfTheWrongTypeIsRefusedWithoutBeingQuoted(t *testing.T) {
	for of, value := range map[tideline.Type]string{
		"INT64": `"92233720368547758087777"`, "BOOL": `7777`, "STRING": `7777`, "FLOAT32": `7777e99`,
		"TIMESTAMP": `"7777"`, "ARRAY<INT64>": `[7777.5]`, "JSON": `{"7777"`, "DATE": `null,"7777":1`,
	} {
		_, err := spell(of, value)
		require.Error(t, err, of)
		require.NotContains(t, err.Error(), "7777")
	}
}

func TestEqualKeysAreOneRow(t *testing.T) {
	for of, pair := range map[tideline.Type][2]string{
		"FLOAT64": {`-0.0`, `0`}, "INT64": {`1`, `"1"`}, "STRING": {`"\u00e9"`, `"é"`},
		"TIMESTAMP": {`"2026-12-01T01:00:00.50+01:00"`, `"2026-12-01T00:00:00.5Z"`},
	} {
		changes, err := encode(of, header, tideline.Filter{}, `{"k": `+pair[0]+`}`, `{}`)
		require.NoError(t, err)
		require.EqualValues(t, `Orders{"k":`+pair[1]+`}`, changes[0].Row)
	}
}

func TestABoolKeyInQuotesGivesTheSameChange(t *testing.T) {
	for _, word := range []string{"true", "false"} {
		bare, err := encode("BOOL", header, tideline.Filter{}, `{"k":`+word+`}`, `{}`)
		require.NoError(t, err)
		quoted, err := encode("BOOL", header, tideline.Filter{}, `{"k":"`+word+`"}`, `{}`)
		require.NoError(t, err)
		require.Equal(t, bare, quoted, "with its ID, and the row's, of which the key's hash is made")
	}
	_, err := encode("BOOL", header, tideline.Filter{}, `{"k":"yes"}`, `{}`)
	require.Error(t, err)
}

func TestExcludedColumnsLeaveNoTrace(t *testing.T) {
	filter, update := tideline.Filter{Exclude: []string{"W", "k"}}, header
	update.Op, update.Partial = tideline.Update, true

	changes, err := encode("BOOL", update, filter, `{"k":true}`, `{"v":true,"w":true}`)
	require.NoError(t, err)
	require.Equal(t, `{"v":true}`, string(changes[0].New))
	require.Equal(t, []tideline.Column{{Name: "k", Type: "BOOL"}, {Name: "v", Type: "BOOL"}}, changes[0].Columns)

	changes, err = encode("BOOL", update, filter, `{"k":true}`, `{"w":true}`)
	require.NoError(t, err)
	require.Empty(t, changes, "an update of only excluded columns")

	changes, err = encode("BOOL", header, filter, `{"k":true}`, `{"w":true}`)
	require.NoError(t, err)
	require.Equal(t, `{}`, string(changes[0].New), "an insert still makes the row")
}

func TestARowThatWasReadIsSpelledAsAStreamedOne(t *testing.T) {
	cells := []rowcodec.Cell{
		{Column: "w", Value: structpb.NewNumberValue(math.NaN())},
		{Column: "v", Value: structpb.NewNumberValue(float64(float32(0.1)))},
	}
	changes, err := encode("FLOAT32", header, tideline.Filter{}, `{"k":null}`, string(rowcodec.Object(cells)))
	require.NoError(t, err)
	require.Equal(t, `{"v":0.1,"w":"NaN"}`, string(changes[0].New))
}

// Sinks and their users store IDs. This one was computed apart from this code, with Python's hashlib.
func TestTheChangeIDNeverChanges(t *testing.T) {
	changes, err := encode("INT64", header, tideline.Filter{}, `{"k":"42"}`, `{"v":"1"}`)
	require.NoError(t, err)
	require.Equal(t, "9a77b930b3a5b9b97f4707e34256757f", changes[0].ID)
}

func FuzzEncoder(f *testing.F) {
	for _, s := range spellings {
		f.Add(string(s.of), `{"k":null}`, `{"v":`+s.given+`}`)
		f.Add(string(s.of), `{"k":`+s.given+`}`, `{}`)
	}
	f.Fuzz(func(t *testing.T, of, keys, values string) {
		first, err := encode(tideline.Type(of), header, tideline.Filter{}, keys, values)
		if err != nil {
			return
		}
		line := first[0].AppendJSON(nil)
		require.True(t, json.Valid(line), "%s", line)
		require.NotContains(t, string(line), "\n")

		again, err := encode(tideline.Type(of), header, tideline.Filter{}, first[0].Key.String(), string(first[0].New))
		require.NoError(t, err)
		require.Equal(t, first, again, "the one spelling is its own spelling")
	})
}

func TestAChangeDoesNotKeepTheMemoryOfColumnsLeftOut(t *testing.T) {
	large := `{"v":"kept","w":"` + strings.Repeat("x", 1<<20) + `"}`
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	before := heap()
	var kept []rowcodec.Change
	for range 20 {
		changes, err := encode("STRING", header, tideline.Filter{Exclude: []string{"w"}}, `{"k":"1"}`, large)
		require.NoError(t, err)
		kept = append(kept, changes...)
	}
	require.Less(t, heap()-before, 1<<20)
	require.Len(t, kept, 20)
}
