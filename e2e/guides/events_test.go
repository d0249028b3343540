package guides_test

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/sinktest"
)

func (g *guide) received() (events []string) {
	for _, c := range g.Sink.Changes() {
		events = append(events, strings.TrimSpace(fmt.Sprintf("%s %s", c.Op, c.New)))
	}
	return events
}

// kafka starts a cluster in the place of a guide's, and returns its address.
func (g *guide) kafka(topics ...string) string {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(2, topics...))
	require.NoError(g.T, err)
	g.T.Cleanup(cluster.Close)
	g.rename("kafka.example.com:9092", cluster.ListenAddrs()[0])
	return cluster.ListenAddrs()[0]
}

func TestFeedASearchIndex(t *testing.T) {
	g := follow(t, "search-index")
	g.rename("https://search.example.com/changes", g.Sink.URL)
	g.save()
	g.run()
	var last time.Time
	for _, state := range []string{"PAID", "CANCELLED", "NEW"} {
		last = g.commit(set(1, "State", state))
	}
	g.Until("a watermark covers them", func() bool {
		through, _ := g.Sink.Watermark()
		return through.After(last)
	})
	const row = `{"CustomerId":"1","State":%q,"Total":"20"}`
	require.Equal(t, []string{
		fmt.Sprintf("insert "+row, "NEW"), fmt.Sprintf("update "+row, "PAID"), "delete",
		fmt.Sprintf("insert "+row, "NEW"),
	}, g.received())
}

func TestStartAWorkflowWhenARowChanges(t *testing.T) {
	g := follow(t, "start-a-workflow")
	g.save()
	g.run()
	for _, write := range [][2]string{{"Total", "21"}, {"State", "PAID"}, {"Total", "22"}, {"State", "SHIPPED"}} {
		g.commit(set(1, write[0], write[1]))
	}
	g.commit(order(2, "PAID"), spanner.Insert("Customers", []string{"Id"}, []any{2}))
	g.tideline("wait", "paid")
	g.Until("Temporal lists it", func() bool {
		listed, err := g.shell(`temporal workflow list --query "TaskQueue = 'fulfilment'"`)
		return err == nil && strings.Contains(listed, "Fulfil")
	})
	require.Equal(t, 1, strings.Count(g.run(), "paid/change/"))
}

// The emulator has no TTL, and drops a transaction's tag.
func TestTheConditionsOfThatGuideChooseWhatItSays(t *testing.T) {
	type row struct {
		ID    int64
		State spanner.NullString
	}
	none, paid := row{ID: 1}, row{1, spanner.NullString{StringVal: "PAID", Valid: true}}
	changes := []tideline.Change{
		sinktest.Insert("Orders", paid), sinktest.Update("Orders", none, paid), sinktest.Update("Orders", paid, paid),
		sinktest.Delete("Orders", paid), sinktest.Delete("Orders", paid),
	}
	changes[2].Transaction.Tag = "migration"
	changes[3].Transaction.System = true
	page, err := os.ReadFile("../../docs/guides/start-a-workflow.md")
	require.NoError(t, err)
	var chosen []string
	for _, match := range regexp.MustCompile("(?m)`(.*)` \\|$").FindAllStringSubmatch(string(page), -1) {
		s := shape.New(tideline.Source{When: map[string]string{"Orders": strings.ReplaceAll(match[1], `\|`, "|")}}, nil)
		require.NoError(t, s.Err())
		var passed string
		for i, c := range changes {
			kept, err := s.Apply([]rowcodec.Change{{Change: c}}, false)
			require.NoError(t, err)
			if len(kept) > 0 {
				require.False(t, shape.IsUndecided(&kept[0].Change))
				passed += fmt.Sprint(i)
			}
		}
		chosen = append(chosen, passed)
	}
	require.Equal(t, []string{"01", "0124", "0134"}, chosen)
}

func TestFeedSeveralConsumersFromOneStream(t *testing.T) {
	g := follow(t, "several-consumers")
	g.kafka("shop-events")
	g.rename("https://partner.example.com/changes", g.Sink.URL)
	g.save()
	g.save()
	g.run()
	g.commit(set(1, "State", "PAID"), spanner.Update("Customers", []string{"Id", "Email"}, []any{1, "a@example.com"}))
	topic := g.run()
	require.Contains(t, topic, `"new":{"CustomerId":"1","State":"PAID","Total":"20"}`)
	require.Contains(t, topic, `"new":{"Email":"a@example.com","Name":"Ann"}`)
	g.tideline("wait", "partner")
	require.Equal(t, []string{`update {"Email":null}`}, g.received())
}

func TestTakeOverFromDataflowOrDebezium(t *testing.T) {
	g := follow(t, "take-over")
	broker := g.kafka("shop-connector.Orders", "shop-connector.Customers")
	safe := g.commit(set(1, "State", "PAID"))
	g.rename("2026-12-01T09:00:00Z", safe.Format(time.RFC3339Nano))
	g.save()
	g.run()
	g.run()
	topic, err := g.shell("kcat -C -e -q -t shop-connector.Orders -b " + broker)
	require.NoError(t, err)
	require.Equal(t, 1, strings.Count(topic, "\n"))
	require.Contains(t, topic, `"after":{"Id":1,"CustomerId":1,"State":"PAID","Total":"20"}`)

	g.tideline("stop", "takeover")
	g.migrate("CREATE TABLE METADATA_TABLE (State STRING(MAX), Watermark TIMESTAMP) PRIMARY KEY (State)")
	columns := []string{"State", "Watermark"}
	g.commit(spanner.Insert("METADATA_TABLE", columns, []any{"FINISHED", safe.Add(-time.Hour)}),
		spanner.Insert("METADATA_TABLE", columns, []any{"RUNNING", safe}))
	var least time.Time
	require.NoError(t, g.db.Single().Query(t.Context(), spanner.NewStatement(g.next("sql"))).Do(
		func(row *spanner.Row) error { return row.Columns(&least) }))
	require.True(t, least.Equal(safe))
}

func TestBeOnCall(t *testing.T) {
	g := follow(t, "on-call")
	g.rename("https://example.com/changes", g.Sink.URL)
	g.save()
	require.Contains(t, g.run(), "orders is running and healthy")

	g.Sink.Refuse(http.StatusUnprocessableEntity, func(tideline.Change) bool { return true })
	g.commit(set(1, "State", "PAID"))
	g.untilStatusSays("orders", "Held")
	require.Contains(t, g.run(), "refused")
	require.Contains(t, g.run(), "Orders")
	g.Sink.SetRule(nil)
	g.run()
	g.Until("the dead letter is delivered", func() bool { return len(g.Sink.Changes()) == 1 })

	require.Regexp(t, "(?s)Paused.*Resumed", g.run())
	require.NotEmpty(t, g.run())
	g.migrate(g.next("sql"))
	require.Contains(t, g.run(), `"healthy"`)
	g.untilStatusSays("orders", "orders is stopped")
}
