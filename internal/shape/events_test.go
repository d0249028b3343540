package shape

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

func whenOf(text string) *Shape {
	return New(tideline.Source{When: map[string]string{"Orders": text}}, nil)
}

// written returns an update as the default capture type has it, with types for only its own columns.
func written(values, old string) tideline.Change {
	c := change(tideline.Update, values, old)
	c.Partial, c.Capture = true, "OLD_AND_NEW_VALUES"
	c.Columns = []tideline.Column{orders.Columns[0]}
	for name := range c.New.All() {
		c.Columns = append(c.Columns, tideline.Column{Name: name, Type: typeIn(orders.Columns, name)})
	}
	return c
}

// A past has a row before its change, after it and now. An empty one is forgotten.
type past struct {
	before, after, now string
	wants              []Want
}

var later = time.Unix(1_900_000_000, 0).UTC()

func (p *past) read(_ context.Context, wants []Want) (found []Found) {
	p.wants = append(p.wants, wants...)
	for _, want := range wants {
		row := change(tideline.Insert, p.before, "")
		if want.At.IsZero() {
			row.New, row.CommitTime = tideline.Values(p.now), later
		} else if want.At.Equal(want.Change.CommitTime) {
			row.New = tideline.Values(p.after)
		}
		found = append(found, Found{Row: row})
		if len(row.New) == 0 {
			found[len(found)-1].Err = ErrForgotten
		}
	}
	return found
}

// deliver takes a change through the stream's shaping, a queue and a write's.
func deliver(t *testing.T, s *Shape, c tideline.Change, p *past) ([]tideline.Change, error) {
	changes := apply(t, s, c, false)
	for i := range changes {
		require.NoError(t, changes[i].UnmarshalJSON(changes[i].AppendJSON(nil)))
		changes[i].Capture = c.Capture
	}
	return s.Decide(t.Context(), changes, false, p.read)
}

func mustDeliver(t *testing.T, s *Shape, c tideline.Change, p *past) []tideline.Change {
	t.Helper()
	changes, err := deliver(t, s, c, p)
	require.NoError(t, err)
	return changes
}

func TestAnOrderThatIsEditedPaidEditedAndShippedGivesOneEvent(t *testing.T) {
	s := whenOf("op == 'update' && old.State != 'PAID' && row.State == 'PAID'")
	for _, step := range []struct {
		change      tideline.Change
		state, want string
		reads       int
	}{
		{change(tideline.Insert, `{"State":"NEW"}`, ""), "NEW", "nothing", 0},
		{written(`{"N":"2"}`, `{"N":"1"}`), "NEW", "nothing", 1},
		{written(`{"State":"PAID"}`, `{"State":"NEW"}`), "PAID", `update {"State":"PAID"} {"State":"NEW"}`, 0},
		{written(`{"N":"3"}`, `{"N":"2"}`), "PAID", "nothing", 1},
		{written(`{"State":"SHIPPED"}`, `{"State":"PAID"}`), "SHIPPED", "nothing", 0},
		{change(tideline.Delete, "", `{"State":"SHIPPED"}`), "", "nothing", 0},
	} {
		p := &past{after: `{"State":"` + step.state + `"}`}
		assert.Equal(t, step.want, brief(mustDeliver(t, s, step.change, p)))
		assert.Len(t, p.wants, step.reads)
	}
}

func TestWhenSeesTheTransactionAndReadsNothingThatItDoesNotNeed(t *testing.T) {
	s := whenOf("!transaction.system && transaction.tag != 'migration' && (op == 'delete' || row.N > 0)")
	for transaction, want := range map[tideline.Transaction]string{
		{}: "delete", {System: true}: "nothing", {Tag: "migration"}: "nothing",
	} {
		c, p := change(tideline.Delete, "", ""), new(past)
		c.Transaction = transaction
		assert.Equal(t, want, brief(mustDeliver(t, s, c, p)))
		assert.Empty(t, p.wants)
	}
}

func TestWhenJudgesPlainValuesAndDeliversMaskedOnes(t *testing.T) {
	s := New(tideline.Source{
		When:    map[string]string{"Orders": "old.Email != row.Email && old.State == 'NEW' && row.N == 1"},
		Mask:    map[string]masks{"Orders": {"Email": "redact"}},
		Columns: map[string]tideline.Filter{"Orders": {Exclude: []string{"State"}}},
	}, nil)
	c := written(`{"Email":"b","State":"PAID"}`, `{"Email":"a","State":"NEW"}`)
	p := &past{before: `{"Email":"a","N":"1","State":"NEW"}`, after: `{"Email":"b","N":"1","State":"PAID"}`}
	require.Equal(t, `update {"Email":null} {"Email":null}`, brief(mustDeliver(t, s, c, p)))

	_, err := deliver(t, s, c, new(past))
	require.True(t, sink.IsBadChange(err))
	require.Regexp(t, "^source.when.Orders fails.*version_retention_period", sink.Classify(err).Hint)
}

func TestWholeRowsAreFilledMaskedAndNeverPassOffALaterRow(t *testing.T) {
	s := New(tideline.Source{WholeRows: new(true), Mask: map[string]masks{"Orders": {"Email": "redact"}}}, nil)
	c := written(`{"N":"2"}`, `{"N":"1"}`)
	p := &past{after: `{"Email":"a@b","State":"NEW"}`}
	got := mustDeliver(t, s, c, p)
	require.Equal(t, `update {"Email":null,"N":"2","State":"NEW"} {"N":"1"}`, brief(got))
	require.False(t, got[0].Partial || s.HasMissed(got))
	require.Equal(t, []string{"N"}, p.wants[0].Has)

	got = mustDeliver(t, s, c, &past{now: `{"Email":"a@b","N":"9","State":"PAID"}`})
	require.Equal(t, `update {"Email":null,"N":"2","State":"PAID"} {"N":"1"}`, brief(got))
	require.Equal(t, later, got[0].FilledAt)
	require.True(t, s.HasMissed(got))

	p = new(past)
	mustDeliver(t, s, change(tideline.Update, `{"N":"2"}`, ""), p)
	require.Empty(t, p.wants, "a whole row costs no read")
}

func TestAFilterKnowsWhenARowLeavesUnderAnyCaptureType(t *testing.T) {
	const paid, open = `{"N":"2","State":"PAID"}`, `{"N":"2","State":"OPEN"}`
	s := shapeOf("row.State == 'PAID'", nil)
	as := func(capture string, c tideline.Change) tideline.Change {
		c.Capture = capture
		return c
	}
	for name, c := range map[string]struct {
		change tideline.Change
		past   past
		want   string
	}{
		"edited inside":  {written(`{"N":"2"}`, `{"N":"1"}`), past{after: paid}, "update " + paid + ` {"N":"1"}`},
		"edited outside": {written(`{"N":"2"}`, `{"N":"1"}`), past{after: open}, "nothing"},
		"enters":         {written(`{"State":"PAID"}`, `{"State":"OPEN"}`), past{after: paid}, "insert " + paid},
		"leaves":         {written(`{"State":"OPEN"}`, `{"State":"PAID"}`), past{}, `delete {"State":"PAID"}`},
		"leaves unseen":  {as("NEW_VALUES", written(`{"State":"OPEN"}`, "")), past{before: paid}, "delete"},
		"leaves whole":   {as("NEW_ROW", change(tideline.Update, open, "")), past{before: paid}, "delete"},
		"stays out":      {as("NEW_ROW", change(tideline.Update, open, "")), past{before: open}, "nothing"},
		"deleted out":    {as("NEW_ROW", change(tideline.Delete, "", "")), past{before: open}, "nothing"},
		"deleted in":     {as("NEW_ROW", change(tideline.Delete, "", "")), past{before: paid}, "delete"},
		"has left since": {
			written(`{"State":"PAID"}`, `{"State":"OPEN"}`), past{now: open}, `update {"State":"PAID"}`,
		},
	} {
		assert.Equal(t, c.want, brief(mustDeliver(t, s, c.change, &c.past)), name)
	}
}

func TestAPathMasksMembersOfADocumentOnce(t *testing.T) {
	s := shapeOf("", masks{"Doc.card.number": "hash", "doc.Items.note": "redact"})
	column := func(document string) string {
		text, _ := json.Marshal(strings.ReplaceAll(document, "#", hashOf42))
		return `{"Doc":` + string(text) + `}`
	}
	for document, want := range map[string]string{
		`{"card": {"number": "42", "kind": "x"}, "n": 1}`: `{"card":{"number":#,"kind":"x"},"n":1}`,
		`{"card":[{"number":42.0},{"number":[42,null]}]}`: `{"card":[{"number":#},{"number":[#,null]}]}`,
		`{"card":{"number":{"digits":"42"}}}`:             `{"card":{"number":null}}`,
		`{"items":[{"note":"a"},7,{"other":"b"}]}`:        `{"items":[{"note":null},7,{"other":"b"}]}`,
		`{"card":"42"}`: `{"card":"42"}`,
	} {
		c := change(tideline.Update, column(document), column(document))
		got := apply(t, s, c, true)[0]
		assert.Equal(t, []string{column(want), column(want)}, []string{string(got.New), string(got.Old)})
		assert.Equal(t, got, reshaped(t, c, s, s))
	}
	require.Equal(t, `insert {"Doc":null}`, brief(apply(t, s, change(tideline.Insert, column("no JSON"), ""), true)))
	require.Equal(t, masks{"Doc": ".a .b ", "N": "hash"},
		schema.MasksByColumn(masks{"Doc": "pass", "Doc.a": "hash", "Doc.b": "redact", "N": "hash"}))
}

func TestAHashedKeyLeavesNothingOfThePlainOne(t *testing.T) {
	c := change(tideline.Insert, `{"N":"1"}`, "")
	c.Key[0].Value = json.RawMessage(`"42"`)
	got, err := shapeOf("row.Id == 42", masks{"Id": "hash"}).Apply([]rowcodec.Change{{Change: c}}, false)
	require.NoError(t, err)
	require.Equal(t, `{"Id":`+hashOf42+`}`, got[0].Key.String())
	require.Equal(t, rowcodec.RowOf("Orders", got[0].Key.String()), got[0].Row)
	require.Equal(t, tideline.Column{Name: "Id", Type: tideline.TypeString}, got[0].Key[0].Column)
	require.Contains(t, got[0].Columns, got[0].Key[0].Column)
	require.Regexp(t, "^[0-9a-f]{32}$", got[0].ID)
}
