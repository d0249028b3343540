package shape

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/jsonscan"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

var orders = schema.Table{Name: "Orders", PrimaryKey: []string{"Id"}, Columns: []tideline.Column{
	{Name: "Id", Type: "INT64"},
	{Name: "State", Type: "STRING"},
	{Name: "N", Type: "INT64"},
	{Name: "Email", Type: "STRING"},
	{Name: "Total", Type: "NUMERIC"},
	{Name: "F", Type: "FLOAT64"},
	{Name: "Ok", Type: "BOOL"},
	{Name: "At", Type: "TIMESTAMP"},
	{Name: "Day", Type: "DATE"},
	{Name: "Raw", Type: "BYTES"},
	{Name: "Doc", Type: "JSON"},
	{Name: "Tags", Type: "ARRAY<STRING>"},
	{Name: "in", Type: "BOOL"},
}}

type masks = map[string]tideline.Mask

func shapeOf(where string, mask masks) *Shape {
	source := tideline.Source{Mask: map[string]masks{"orders": mask}}
	if where != "" {
		source.Where = map[string]string{"ORDERS": where}
	}
	return New(source, func() (string, error) { return "key", nil })
}

func change(op tideline.Op, values, old string) tideline.Change {
	c := tideline.Change{
		ID: "id", Table: orders.Name, Op: op, Columns: orders.Columns, CommitTime: time.Unix(1_800_000_000, 0).UTC(),
		Key: tideline.Key{{Column: orders.Columns[0], Value: json.RawMessage(`"7"`)}},
	}
	if values != "" {
		c.New = tideline.Values(values)
	}
	if old != "" {
		c.Old = tideline.Values(old)
	}
	return c
}

func apply(t *testing.T, s *Shape, c tideline.Change, replica bool) []tideline.Change {
	t.Helper()
	kept, err := s.Apply([]rowcodec.Change{{Change: c}}, replica)
	require.NoError(t, err)
	if len(kept) == 0 {
		return nil
	}
	require.Equal(t, []any{c.ID, c.Key, c.CommitTime}, []any{kept[0].ID, kept[0].Key, kept[0].CommitTime})
	return []tideline.Change{kept[0].Change}
}

func brief(changes []tideline.Change) string {
	if len(changes) == 0 {
		return "nothing"
	}
	return strings.Join(strings.Fields(fmt.Sprintf("%s %s %s", changes[0].Op, changes[0].New, changes[0].Old)), " ")
}

func TestAFilterReadsEveryTypeAndTreatsNullAsSQLDoes(t *testing.T) {
	const (
		yes, no, fails = "insert", "nothing", "undecided"
		row            = `{"At":"2026-12-01T00:00:00Z","Day":"2026-12-01",` +
			`"Doc":"{\"a\":{\"b\":2}}","Email":null,"F":"NaN","N":"9007199254740993",` +
			`"Ok":true,"Raw":"AQI=","State":"PA\"ID\\","Tags":["a,]",null],"Total":"10.5","in":false}`
	)
	for where, want := range map[string]string{
		`row.State == 'PA"ID\\'`: yes, `row.state != 'PA"ID\\'`: no, "row.Id == 7": yes, "row.Id % 2 == 0": no,
		"row.N == 9007199254740993":                   yes,
		"row.N == 9007199254740992":                   no,
		"row.Total > 10":                              yes,
		"row.Ok && !row['in']":                        yes,
		"row.At >= timestamp('2026-12-01T00:00:00Z')": yes,
		"row.Day < '2027-01-01'":                      yes,
		`row.Raw == b'\x01\x02'`:                      yes,
		"row.Doc.a.b == 2":                            yes,
		"has(row.Doc.z)":                              no,
		"'a,]' in row.Tags":                           yes,
		"row.Tags.exists(t, t == 'b')":                no,
		"row.F > 0.0":                                 no,

		"row.Email == 'a'":                    no,
		"row.Email != 'a'":                    no,
		"!(row.Email == 'a')":                 no,
		"!(row.Email in ['a'])":               no,
		"size(row.Email) >= 0":                no,
		"row.Email == row.Email":              no,
		"row.Email == 'a' || row.Ok":          yes,
		"!(row.Email == 'a' && !row.Ok)":      yes,
		"!(row.Email == 'a' || !row.Ok)":      no,
		"row.Email == null":                   yes,
		"null != row.Email":                   no,
		"has(row.Email)":                      no,
		"has(row.State) && row.State != null": yes,

		"1 / (row.Id - 7) > 0":                   fails,
		"row.Doc.z == 1":                         fails,
		"row.Doc.a":                              fails,
		"row.Gone == null":                       fails,
		"row.State > 1":                          fails,
		"row.State ==":                           fails,
		"row.Email == 'a' || int(row.State) > 0": fails,
		"int(row.State) > 0 || row.Email == 'a'": fails,
		"int(row.State) > 0 || row.Ok":           yes,
	} {
		got := brief(apply(t, shapeOf(where, nil), change(tideline.Insert, row, ""), false))
		assert.Equal(t, want, strings.Fields(got)[0], where)
	}
}

func TestARowThatCrossesTheFilterIsInsertedOrDeleted(t *testing.T) {
	const paid, open = `{"N":"2","State":"PAID"}`, `{"N":"2","State":"OPEN"}`
	s := shapeOf("row.State == 'PAID'", nil)
	for name, c := range map[string]struct {
		change          tideline.Change
		event, replicas string
	}{
		"inserted outside": {change(tideline.Insert, open, ""), "nothing", "delete"},
		"enters": {
			change(tideline.Update, paid, `{"N":"1","State":"OPEN"}`), "insert " + paid, "insert " + paid,
		},
		"stays": {
			change(tideline.Update, paid, `{"N":"1"}`),
			"update " + paid + ` {"N":"1"}`,
			"update " + paid + ` {"N":"1"}`,
		},
		"leaves":          {change(tideline.Update, open, `{"State":"PAID"}`), "delete " + paid, "delete " + paid},
		"stays outside":   {change(tideline.Update, open, `{"N":"1"}`), "nothing", "nothing"},
		"may have left":   {change(tideline.Update, open, ""), "nothing", "delete"},
		"deleted inside":  {change(tideline.Delete, "", paid), "delete " + paid, "delete " + paid},
		"deleted outside": {change(tideline.Delete, "", open), "nothing", "nothing"},
		"deleted unseen":  {change(tideline.Delete, "", ""), "delete", "delete"},
	} {
		assert.Equal(t, c.event, brief(apply(t, s, c.change, false)), name)
		assert.Equal(t, c.replicas, brief(apply(t, s, c.change, true)), name)
	}
}

func TestAFilterOnTheKeyNeedsNoWholeRows(t *testing.T) {
	partial := change(tideline.Update, `{"N":"1"}`, "")
	partial.Partial = true
	require.Equal(t, []tideline.Change{partial}, apply(t, shapeOf("row.Id == 7", nil), partial, true))
	require.Empty(t, apply(t, shapeOf("row.Id != 7", nil), partial, true))
	require.Empty(t, apply(t, shapeOf("row.Id != 7", nil), change(tideline.Delete, "", ""), true))
}

// From: printf 42 | openssl dgst -sha256 -hmac key
const hashOf42 = `"f2991b7ce981d0b5adc5e6a0f31acaeb407bfc21354bbcc31a0c43eaffa83d65"`

func TestMasksCoverNewAndOldValuesAndEqualValuesHashAlike(t *testing.T) {
	s := shapeOf("", masks{"email": "redact", "State": "hash", "N": "hash", "Total": "hash", "Tags": "hash"})
	c := change(tideline.Update, `{"Email":"a@b","N":"42","Ok":true,"State":"42","Tags":["42",null],"Total":"42.00"}`,
		`{"Email":"c@d","N":null,"State":"42"}`)
	before := string(c.AppendJSON(nil))
	got := apply(t, s, c, true)[0]
	require.Equal(t, strings.ReplaceAll(`{"Email":null,"N":#,"Ok":true,"State":#,"Tags":[#,null],"Total":#}`,
		"#", hashOf42), string(got.New))
	require.Equal(t, `{"Email":null,"N":null,"State":`+hashOf42+`}`, string(got.Old))
	require.Contains(t, got.Columns, tideline.Column{Name: "N", Type: tideline.TypeString})
	require.Equal(t, before, string(c.AppendJSON(nil)), "shared memory is left alone")
}

func TestMaskingFailsClosed(t *testing.T) {
	row := []rowcodec.Change{{Change: change(tideline.Insert, `{"State":"x"}`, "")}}
	_, err := shapeOf("", masks{"Id": "hash"}).Apply(row, true)
	require.ErrorContains(t, err, "a key column cannot be masked")

	row = []rowcodec.Change{{Change: change(tideline.Insert, `{"State":"x"}`, "")}}
	_, err = New(tideline.Source{Mask: map[string]masks{"Orders": {"State": "hash"}}}, func() (string, error) {
		return sink.Secret("unset")
	}).Apply(row, false)
	require.Contains(t, sink.Classify(err).Hint, "TIDELINE_SECRET_UNSET")
}

func TestAFilterCanReadAColumnThatIsNotDelivered(t *testing.T) {
	for _, filter := range []tideline.Filter{{Exclude: []string{"state"}}, {Include: []string{"N"}}} {
		source := tideline.Source{
			Where:   map[string]string{"Orders": "row.State == 'PAID' && row.Id > 0"},
			Columns: map[string]tideline.Filter{"orders": filter},
		}
		s := New(source, nil)
		require.True(t, schema.Select(s.Widen(source)).Column("Orders", "State"))
		require.False(t, schema.Select(source).Column("Orders", "State"))

		got := apply(t, s, change(tideline.Update, `{"N":"1","State":"PAID"}`, `{"State":"PAID"}`), true)
		require.Equal(t, `update {"N":"1"}`, brief(got))
		require.NotContains(t, got[0].Columns, orders.Columns[1])
		require.Contains(t, got[0].Columns, orders.Columns[0])
	}
}

// oneByOne makes a history of a function that reads whole rows.
func oneByOne(read func(context.Context, *tideline.Change, time.Time) (tideline.Change, error)) History {
	return func(ctx context.Context, wants []Want) (found []Found) {
		for _, want := range wants {
			row, err := read(ctx, want.Change, want.At)
			found = append(found, Found{Row: row, Err: err})
		}
		return found
	}
}

// held returns the change as a key's queue gives it back.
func held(t *testing.T, s *Shape, c tideline.Change) (stored []tideline.Change, text string) {
	encoded := apply(t, s, c, false)[0].AppendJSON(nil)
	stored = make([]tideline.Change, 1)
	require.NoError(t, stored[0].UnmarshalJSON(encoded))
	require.True(t, IsUndecided(&stored[0]))
	return stored, string(encoded)
}

func TestARowOnWhichTheFilterFailsIsHeldMaskedUntilAnotherFilterDecides(t *testing.T) {
	mask := masks{"Email": "hash"}
	broken := shapeOf("10 / row.N > 1", mask)
	stored, text := held(t, broken, change(tideline.Insert, `{"Email":"42","N":"0"}`, ""))
	require.NotContains(t, text, `"42"`)

	_, err := broken.Decide(t.Context(), stored, false, nil)
	refusal := sink.Classify(err)
	require.Equal(t, []any{tideline.BadChange, "id"}, []any{refusal.Class, refusal.ChangeID})
	require.Contains(t, refusal.Hint, "source.where.ORDERS fails on this row, at line 1, column 4")
	require.ErrorContains(t, err, "division by zero")

	for _, mended := range []*Shape{shapeOf("row.N == 0", mask), nil} {
		decided, err := mended.Decide(t.Context(), stored, false, nil)
		require.NoError(t, err)
		require.Equal(t, `insert {"Email":`+hashOf42+`,"N":"0"}`, brief(decided))
		require.Equal(t, orders.Columns, decided[0].Columns)
	}

	stored[0].Transaction.Last = true
	decided, err := shapeOf("row.N != 0", mask).Decide(t.Context(),
		append([]tideline.Change{change(tideline.Delete, "", "")}, stored...), false, nil)
	require.NoError(t, err)
	require.Len(t, decided, 1)
	require.True(t, decided[0].Transaction.Last, "the transaction still ends")
}

func TestAMaskedInputOfAHeldRowComesFromTheSourceAndIsNeverQuoted(t *testing.T) {
	mask := masks{"Email": "redact"}
	row := change(tideline.Insert, `{"Email":"secret@b"}`, "")
	source := func(_ context.Context, _ *tideline.Change, at time.Time) (tideline.Change, error) {
		require.Equal(t, row.CommitTime, at)
		return row, nil
	}
	broken := shapeOf("{'a': true}[row.Email]", mask)
	stored, text := held(t, broken, row)
	_, err := broken.Decide(t.Context(), stored, false, oneByOne(source))
	require.True(t, sink.IsBadChange(err))
	require.NotContains(t, text+err.Error(), "secret")

	for _, mask := range []masks{mask, nil} { // its NULL is not the row's, even once the mask is gone
		decided, err := shapeOf("row.Email.endsWith('@b')", mask).Decide(t.Context(), stored, false, oneByOne(source))
		require.NoError(t, err)
		require.Equal(t, `insert {"Email":null}`, brief(decided))
	}

	forgetful := func(_ context.Context, _ *tideline.Change, at time.Time) (tideline.Change, error) {
		if at.IsZero() {
			return row, nil
		}
		return tideline.Change{}, ErrForgotten
	}
	mended := shapeOf("row.Email != ''", mask)
	_, err = mended.Decide(t.Context(), stored, false, oneByOne(forgetful))
	require.Contains(t, sink.Classify(err).Hint, "version_retention_period")
	decided, err := mended.Decide(t.Context(), stored, true, oneByOne(forgetful))
	require.NoError(t, err, "a replica can go by the present row")
	require.Len(t, decided, 1)

	outage := sink.Transient(errors.New("down"), "the source is down")
	_, err = mended.Decide(t.Context(), stored, true,
		oneByOne(func(context.Context, *tideline.Change, time.Time) (tideline.Change, error) { return row, outage }))
	require.Equal(t, tideline.Transient, sink.Classify(err).Class)
}

func TestAnExpressionsCostIsBounded(t *testing.T) {
	s := shapeOf("row.State.matches('^"+strings.Repeat("a?", 500)+"b')", nil)
	require.Empty(t, apply(t, s, change(tideline.Insert, `{"State":"c"}`, ""), false))
	stored, _ := held(t, s, change(tideline.Insert, `{"State":"`+strings.Repeat("c", 100_000)+`"}`, ""))
	_, err := s.Decide(t.Context(), stored, false, nil)
	require.Contains(t, sink.Classify(err).Hint, "limit of 1000000 steps")
}

func TestCheckShowsThePlaceOfAnError(t *testing.T) {
	check := func(s *Shape) error {
		return s.Check(orders, false, func(name string, _ []string) string { return "; near " + name })
	}
	require.NoError(t, check(shapeOf("row.State == 'PAID' && row.Total > 5", masks{"Email": "hash", "Doc": "redact"})))
	require.EqualError(t, check(shapeOf("row.Ok &&\n row.Stat == 1", nil)),
		"source.where.ORDERS: line 2, column 5: the stream watches no column \"Stat\" of Orders; "+
			"near Stat\n |  row.Stat == 1\n | ....^")
	digits := "[0,1,2,3,4,5,6,7,8,9]"
	for where, want := range map[string]string{
		"row.State == 1": "line 1, column 11: " +
			"found no matching overload for '_==_' applied to '(string, int)'",
		"row.State = 'PAID'": "where SQL has =",
		"State == 'PAID'": "line 1, column 1: undeclared reference to 'State'; " +
			"write a column as row.Name",
		"row.N + 1":                        "gives int; want true or false",
		"size(row) > 0":                    "line 1, column 6: row must be followed by a column",
		"row.Tags.exists(row, row.Ok)":     "row must be followed by a column",
		"row.State.matches('(')":           "line 1, column 19: invalid matches argument",
		"row.At > timestamp('yesterday')":  "invalid timestamp argument",
		strings.Repeat("!", 5000) + "true": "exceeds limit",
		"size(" + strings.Repeat(digits+".map(x, ", 7) + "1" + strings.Repeat(")", 8) + " > 0": "the limit is 1000000",
	} {
		assert.ErrorContains(t, check(shapeOf(where, nil)), want)
	}
	require.ErrorContains(t, check(shapeOf("", masks{"ID": "redact"})), "a key column cannot be masked")
	require.ErrorContains(t, check(shapeOf("", masks{"Doc": "hash"})), "use redact")
	require.ErrorContains(t, check(shapeOf("", masks{"Email.a": "hash"})), "a path leads only into JSON")
	require.NoError(t, check(shapeOf("", masks{"Doc.a": "hash", "Id": "hash"})))
	require.NoError(t,
		check(whenOf("op in ['update'] && old.N < row.N && !transaction.system && transaction.tag != ''")))
	for when, want := range map[string]string{
		"op == 'UPDATE'":        "column 7: op is 'insert', 'update' or 'delete'",
		"op in ['insert', 'x']": "op is 'insert', 'update' or 'delete'",
		"old.Stat == 'x'":       `source.when.Orders: line 1, column 4: the stream watches no column "Stat"`,
		"old.N == 'x'":          "no matching overload",
		"transaction.id == ''":  "transaction has only tag and system",
		"old == null":           "old must be followed by a column",
	} {
		assert.ErrorContains(t, check(whenOf(when)), want)
	}
	require.ErrorContains(t, check(shapeOf("old.N == 1", nil)), "undeclared reference to 'old'")
}

func FuzzMasksChangeOnlyTheirColumns(f *testing.F) {
	for _, seed := range []string{
		`{}`, `{"a":1}`, `{"a\\":"\\\"","\u0062":[[],{"c":"]}"}],"":null}`,
		`{"a":1,"A":2,"c":3}`, `{"c":1,"a":2,"b":3}`, `{"a":"`, `{"`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var values tideline.Values
		if values.UnmarshalJSON(text) != nil {
			return
		}
		got := map[string]json.RawMessage{}
		for name, value := range jsonscan.Members(values) {
			got[string(name)] = value
		}
		require.Equal(t, maps.Collect(values.All()), got)

		masked, err := new(Shape).maskValues(nil,
			&table{rules: []rule{{[]byte("a"), omit}, {[]byte("b"), tideline.MaskRedact}}}, nil, values, nil)
		require.NoError(t, err)
		require.True(t, values == nil || json.Valid(masked), "%s", masked)
		maps.DeleteFunc(got, func(name string, _ json.RawMessage) bool { return name == "a" || name == "A" })
		for _, name := range []string{"b", "B"} {
			if got[name] != nil {
				got[name] = json.RawMessage("null")
			}
		}
		require.Equal(t, got, maps.Collect(masked.All()))
	})
}

func BenchmarkApply(b *testing.B) {
	row := change(tideline.Update,
		`{"At":"2026-12-01T00:00:00Z","Email":"someone@example.com","N":"12","State":"PAID","Total":"10.5"}`,
		`{"N":"11"}`)
	for name, s := range map[string]*Shape{
		"none": nil, "filter": shapeOf("row.State == 'PAID'", nil), "redact": shapeOf("", masks{"Email": "redact"}),
		"filter and hash": shapeOf("row.State == 'PAID'", masks{"Email": "hash"}),
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			record := make([]rowcodec.Change, 1)
			for b.Loop() {
				record[0].Change = row
				if kept, err := s.Apply(record, false); err != nil || len(kept) != 1 {
					b.Fatal(kept, err)
				}
			}
		})
	}
}
