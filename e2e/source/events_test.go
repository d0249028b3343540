package source_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func set(table string, id int, column string, value any) *spanner.Mutation {
	return spanner.Update(table, []string{"Id", column}, []any{id, value})
}

func (b *bed) events(table string) (events []string) {
	for _, c := range b.Sink.Changes() {
		if c.Table == table {
			require.False(b.T, c.Partial || !c.FilledAt.IsZero())
			events = append(events, strings.TrimSpace(fmt.Sprintf("%s %s", c.Op, c.New)))
		}
	}
	return events
}

func TestConsumersGetWholeRowsTransitionsAndWatermarksFromTheDefaultStream(t *testing.T) {
	t.Parallel()
	for dialect, sequencing := range map[schema.Dialect]tideline.Sequencing{
		schema.GoogleSQL: tideline.SequencingAuto, schema.PostgreSQL: tideline.SequencingTransaction,
	} {
		t.Run(string(sequencing), func(t *testing.T) {
			testbed.LongIf(t, dialect == schema.PostgreSQL)
			t.Parallel()
			tables := []string{"Search", "Paid", "Open"}
			b := newBed(t, sequencing, dialect, "FOR ALL", tables...)
			b.Settings.Source.WholeRows = new(true)
			b.Settings.Source.Mask = map[string]map[string]tideline.Mask{"Search": {"Email": tideline.MaskRedact}}
			b.Settings.Source.When = map[string]string{
				"Paid": "op == 'update' && old.State != 'PAID' && row.State == 'PAID'",
			}
			b.Settings.Source.Where = map[string]string{"Open": "row.State != 'SHIPPED'"}
			b.Settings.Sink.Watermarks = tideline.Duration(time.Second)
			var last time.Time
			for _, table := range tables {
				b.apply(put(table, 1, "NEW", 1, "a@b"))
				b.apply(set(table, 1, "ItemCount", 2))
				b.apply(set(table, 1, "State", "PAID"))
				b.apply(set(table, 1, "ItemCount", 3))
				b.apply(set(table, 1, "State", "SHIPPED"))
				last = b.apply(set(table, 1, "ItemCount", 4))
			}
			b.Sink.Refuse(http.StatusServiceUnavailable, func(c tideline.Change) bool { return c.Table == "Paid" })
			b.EndAt(last)
			b.StartWorker()
			b.StartWorker()
			b.Start()
			b.Until("a watermark has come", func() bool {
				through, _ := b.Sink.Watermark()
				return !through.IsZero()
			})
			b.Sink.SetRule(nil)
			b.Complete()

			row := func(op, email string, count int, state string) string {
				return fmt.Sprintf(`%s {"Email":%s,"ItemCount":"%d","State":%q}`, op, email, count, state)
			}
			require.Equal(t, []string{
				row("insert", "null", 1, "NEW"), row("update", "null", 2, "NEW"), row("update", "null", 2, "PAID"),
				row("update", "null", 3, "PAID"), row("update", "null", 3, "SHIPPED"),
				row("update", "null", 4, "SHIPPED"),
			}, b.events("Search"))
			require.Equal(t, []string{row("update", `"a@b"`, 2, "PAID")}, b.events("Paid"))
			require.Equal(t, []string{
				row("insert", `"a@b"`, 1, "NEW"), row("update", `"a@b"`, 2, "NEW"), row("update", `"a@b"`, 2, "PAID"),
				row("update", `"a@b"`, 3, "PAID"), "delete",
			}, b.events("Open"))
			through, late := b.Sink.Watermark()
			require.True(t, through.Equal(last), "the last watermark is the end")
			require.Zero(t, late)
		})
	}
}

func TestAHashedKeyIsDeliveredAndStoredOnlyAsItsHash(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := newBed(t, tideline.SequencingAuto, schema.GoogleSQL, "FOR ALL", "Users")
	b.apply(put("Users", 424242, "NEW"))
	b.Settings.Source.Start, b.Settings.Source.Snapshot = tideline.Moment{}, true
	b.Settings.Source.Mask = map[string]map[string]tideline.Mask{"Users": {"Id": tideline.MaskHash}}
	b.Settings.Source.WholeRows = new(true)
	output, err := b.Tideline("check", b.File())
	require.Error(t, err)
	require.Contains(t, string(output), "a row whose key is hashed cannot be read from the source")

	b.Settings.Source.WholeRows = nil
	b.Sink.Refuse(http.StatusBadRequest, func(c tideline.Change) bool { return c.Op == tideline.Update })
	b.StartWorker()
	b.Start()
	b.Until("the row is copied", func() bool { return len(b.Sink.Changes()) == 1 })
	last := b.apply(set("Users", 424242, "State", "PAID"))
	b.UntilStatus("its key is held", func(s protocol.Status) bool { return s.HeldKeys == 1 })
	keys, err := b.Store().Keys(t.Context(), b.Name)
	require.NoError(t, err)
	key := fmt.Sprintf(`{"Id":%q}`, hashOf("424242"))
	require.Equal(t, key, keys[0].KeyJSON)

	b.Settings.Source.Mask = nil
	b.Stop()
	b.Start()
	_, err = b.Result()
	require.ErrorContains(t, err, "can change only while none of its changes is queued")

	b.Settings.Source.Mask = map[string]map[string]tideline.Mask{"Users": {"Id": tideline.MaskHash}}
	b.Sink.SetRule(nil)
	b.EndAt(last)
	b.Run()
	require.Len(t, b.Sink.Changes(), 2)
	for _, c := range b.Sink.Changes() {
		require.Equal(t, key, c.Key.String())
	}
}
