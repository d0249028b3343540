package decode_test

import (
	"errors"
	"math"
	"math/big"
	"reflect"
	"testing"
	"time"

	"cloud.google.com/go/civil"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/decode"
)

// changeOf has the key id, and the column v unless the value is empty.
func changeOf(of tideline.Type, value string) tideline.Change {
	id := tideline.Column{Name: "id", Type: tideline.TypeInt64}
	c := tideline.Change{
		Table: "T", Key: tideline.Key{{Column: id, Value: []byte(`"7"`)}},
		New: tideline.Values(`{}`), Columns: []tideline.Column{id, {Name: "v", Type: of}},
	}
	if value != "" {
		c.New = tideline.Values(`{"v":` + value + `}`)
	}
	return c
}

// decodeInto decodes the column v into a field that holds initial.
func decodeInto(t *testing.T, initial reflect.Value, of tideline.Type, value string) (field any, present bool) {
	row := reflect.New(
		reflect.StructOf([]reflect.StructField{{Name: "Field", Type: initial.Type(), Tag: `spanner:"v"`}}))
	row.Elem().Field(0).Set(initial)
	columns, err := decode.New(changeOf(of, value), row.Interface())
	require.NoError(t, err, "%s %s", of, value)
	return row.Elem().Field(0).Interface(), columns.Has("V")
}

const someUUID = "9a31411b-caca-4ff1-86e9-39fbd2bc3f39"

// Each type as a change spells it, and as the client's null type holds it.
var nullable = []struct {
	of       tideline.Type
	spelling string
	want     any
}{
	{tideline.TypeBool, `false`, spanner.NullBool{Valid: true}},
	{tideline.TypeInt64, `"-9223372036854775807"`, spanner.NullInt64{Int64: -math.MaxInt64, Valid: true}},
	{tideline.TypeFloat32, `7.038531e-26`, spanner.NullFloat32{Float32: 7.038531e-26, Valid: true}},
	{tideline.TypeFloat32, `"Infinity"`, spanner.NullFloat32{Float32: float32(math.Inf(1)), Valid: true}},
	{tideline.TypeFloat64, `5e-324`, spanner.NullFloat64{Float64: 5e-324, Valid: true}},
	{tideline.TypeFloat64, `"-Infinity"`, spanner.NullFloat64{Float64: math.Inf(-1), Valid: true}},
	{tideline.TypeNumeric, `"-0.000000001"`, spanner.NullNumeric{Numeric: *big.NewRat(-1, 1e9), Valid: true}},
	{tideline.TypePGNumeric, `"NaN"`, spanner.PGNumeric{Numeric: "NaN", Valid: true}},
	{tideline.TypeString, `"é\n\u0000"`, spanner.NullString{StringVal: "é\n\x00", Valid: true}},
	{tideline.TypeBytes, `"AP8="`, []byte{0, 255}},
	{tideline.TypeDate, `"0001-01-01"`, spanner.NullDate{Date: civil.Date{Year: 1, Month: 1, Day: 1}, Valid: true}},
	{
		tideline.TypeTimestamp,
		`"2026-12-01T09:30:00.000000001Z"`,
		spanner.NullTime{Time: time.Date(2026, 12, 1, 9, 30, 0, 1, time.UTC), Valid: true},
	},
	{tideline.TypeJSON, `"null"`, spanner.NullJSON{Valid: true}},
	{tideline.TypePGJSONB, `"{\"a\": true}"`, spanner.PGJsonB{Value: map[string]any{"a": true}, Valid: true}},
	{tideline.TypeUUID, `"` + someUUID + `"`, spanner.NullUUID{UUID: uuid.MustParse(someUUID), Valid: true}},
	{tideline.TypeProto, `"CAE="`, []byte{8, 1}},
	{tideline.TypeEnum, `"2"`, spanner.NullInt64{Int64: 2, Valid: true}},
}

func TestEveryTypeTellsAValueFromNULLFromAbsent(t *testing.T) {
	for _, n := range nullable {
		want := reflect.ValueOf(n.want)
		null := reflect.Zero(want.Type())

		got, present := decodeInto(t, null, n.of, n.spelling)
		require.Equal(t, n.want, got, n.of)
		require.True(t, present)

		got, present = decodeInto(t, want, n.of, `null`)
		require.True(t, present)
		if value, ok := got.(spanner.NullableValue); ok {
			require.True(t, value.IsNull(), n.of)
		} else {
			require.Nil(t, got, n.of)
		}

		got, present = decodeInto(t, want, n.of, ``)
		require.Equal(t, n.want, got, n.of)
		require.False(t, present)
	}
}

func TestEveryTypeIsDecodedInAnArray(t *testing.T) {
	for _, n := range nullable {
		want, of := reflect.ValueOf(n.want), "ARRAY<"+n.of+">"
		none := reflect.Zero(reflect.SliceOf(want.Type()))
		array := reflect.Append(none, want, reflect.Zero(want.Type()))
		got, _ := decodeInto(t, none, of, `[`+n.spelling+`,null]`)
		require.Equal(t, array.Interface(), got, of)
		got, _ = decodeInto(t, array, of, `null`)
		require.Nil(t, got, of)
		got, _ = decodeInto(t, none, of, `[]`)
		require.NotNil(t, got, of)
	}
}

func TestPlainFieldsPointersAndGeneratedTypesWork(t *testing.T) {
	got, _ := decodeInto(t, reflect.ValueOf(0.0), tideline.TypeFloat64, `"NaN"`)
	require.True(t, math.IsNaN(got.(float64)))
	got, _ = decodeInto(t, reflect.ValueOf(new("old")), tideline.TypeString, `null`)
	require.Nil(t, got)
	got, _ = decodeInto(t, reflect.ValueOf(spannerpb.TypeCode(0)), tideline.TypeEnum, `"2"`)
	require.Equal(t, spannerpb.TypeCode_INT64, got)

	var row struct{ V durationpb.Duration }
	_, err := decode.New(changeOf(tideline.TypeProto, `"CAE="`), &row)
	require.NoError(t, err)
	require.Equal(t, time.Second, row.V.AsDuration())
}

func TestKeyNewAndOldEachTakeTheirOwnValues(t *testing.T) {
	type keyed struct {
		ID     int64  `spanner:"id;readonly"`
		Hidden string `spanner:"v"`
	}
	type row struct {
		keyed
		V       string `spanner:"->"`
		Skipped string `spanner:"-"`
	}
	c := changeOf(tideline.TypeString, `"new"`)
	c.Old = tideline.Values(`{"v":"old"}`)
	var key, before, after row
	require.NoError(t, decode.Key(c, &key))
	_, err := decode.Old(c, &before)
	require.NoError(t, err)
	columns, err := decode.New(c, &after)
	require.NoError(t, err)
	require.Equal(t, []row{{keyed: keyed{ID: 7}}, {keyed: keyed{ID: 7}, V: "old"}, {keyed: keyed{ID: 7}, V: "new"}},
		[]row{key, before, after})
	require.Equal(t, decode.Columns{"id", "v"}, columns)
}

func TestAColumnWithoutAFieldIsSkippedWhateverItsType(t *testing.T) {
	var row struct{ ID int64 }
	_, err := decode.New(changeOf("FUTURE", `{"a":[1]}`), &row)
	require.NoError(t, err)
	require.EqualValues(t, 7, row.ID)
}

var errPicky = errors.New("hunter2 is refused")

type picky struct{}

func (*picky) DecodeSpanner(any) error { return errPicky }

func TestAnErrorNamesTheColumnAndNotItsValue(t *testing.T) {
	for want, test := range map[string]struct {
		change tideline.Change
		into   any
	}{
		"cannot support NULL":         {changeOf(tideline.TypeString, `null`), new(struct{ V string })},
		"cannot be used for decoding": {changeOf(tideline.TypeString, `"hunter2"`), new(struct{ V int64 })},
		"INT64: its value does not":   {changeOf(tideline.TypeInt64, `"hunter2"`), new(struct{ V int64 })},
		"FLOAT32: its value does not": {changeOf(tideline.TypeFloat32, `["hunter2"]`), new(struct{ V float32 })},
		"STRING: its value does not":  {changeOf(tideline.TypeString, `"hunter2"`), new(struct{ V picky })},
	} {
		_, err := decode.New(test.change, test.into)
		require.ErrorContains(t, err, "decode T.v")
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
	}
	type twice struct {
		V string
		W string `spanner:"V"`
	}
	_, err := decode.New(changeOf(tideline.TypeString, `""`), new(struct{ V picky }))
	require.ErrorIs(t, err, errPicky)
	for _, into := range []any{new(twice), new(struct{ *picky }), nil, struct{}{}, new(int), (*struct{})(nil)} {
		require.ErrorContains(t, decode.Key(changeOf(tideline.TypeBool, ``), into), "decode T: ")
	}
}
