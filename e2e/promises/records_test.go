package promises_test

import (
	"encoding/json"
	"math"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

func of(b *bed, table string) []tideline.Change {
	return slices.DeleteFunc(slices.Clone(b.Sink.Changes()), func(c tideline.Change) bool { return c.Table != table })
}

// The workflow setting stores each change and reads it back, so it is the one
// that could lose something of a value.
func TestValuesArriveExactlyInEveryForm(t *testing.T) {
	t.Parallel()
	col := simulator.Col
	everything := simulator.NewTable("shop.everything", simulator.Key("id", simulator.Int64),
		col("bare", simulator.Int64), col("bytes", simulator.Bytes),
		col("date", simulator.Date), col("enum", simulator.Enum("x.E")),
		col("flag", simulator.Bool), col("floats", simulator.Array(simulator.Float64)),
		col("json", simulator.JSON), col("none", simulator.JSON),
		col("numeric", simulator.Numeric), col("proto", simulator.Proto("x.M")), col("small", simulator.Float32),
		col("texts", simulator.Array(simulator.String)), col("time", simulator.Timestamp), col("uuid", simulator.UUID))
	const want = `{"bare":"9007199254740993","bytes":"AP8=","date":"0001-01-01","enum":"2","flag":true,` +
		`"floats":[0.1,"NaN","-Infinity",null],"json":"null","none":null,` +
		`"numeric":"99999999999999999999999999999.999999999",` +
		`"proto":"CAE=","small":1.5,"texts":["NULL",null,"é\"\n<😀"],"time":"2024-01-02T03:04:05.000000006Z",` +
		`"uuid":"123e4567-e89b-12d3-a456-426614174000"}`
	for name, config := range forms {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.New(t, tideline.SequencingAuto)
			tl := simulator.New(config, "P")
			var bare any = json.Number("9007199254740993")
			if config.Mutable { // a proto has no bare number that is not a float
				bare = 9007199254740993
			}
			tl.Transact(tl.At(1), simulator.Transaction{ID: "txn",
				Tag:    "app=shop",
				System: true,
				Records: []simulator.Record{everything.Insert("P", row{
					"id":      math.MinInt64,
					"bare":    bare,
					"bytes":   []byte{0, 255},
					"date":    "0001-01-01",
					"enum":    2,
					"flag":    true,
					"floats":  []any{0.1, math.NaN(), math.Inf(-1), nil},
					"json":    "null",
					"numeric": "99999999999999999999999999999.999999999",
					"proto":   []byte{8, 1}, "small": 1.5, "texts": []any{"NULL", nil, "é\"\n<😀"},
					"time": time.Date(2024, 1, 2, 3, 4, 5, 6, time.UTC), "uuid": "123e4567-e89b-12d3-a456-426614174000",
				})}})
			b.Simulate(tl)
			b.EndAt(tl.Last())

			b.Run()

			got := of(b, "shop.everything")
			require.Len(t, got, 1)
			require.JSONEq(t, want, string(got[0].New))
			require.Equal(t, `{"id":"-9223372036854775808"}`, got[0].Key.String())
			require.Equal(t, tideline.Transaction{
				ID:              "txn",
				Tag:             "app=shop",
				Sequence:        tl.Changes()[0].Sequence,
				System:          true,
				Records:         1,
				Partitions:      1,
				LastInPartition: true,
			}, got[0].Transaction)
			require.Contains(t, got[0].Columns, tideline.Column{Name: "floats", Type: "ARRAY<FLOAT64>"})
		})
	}
}

func TestRecordsAreDecodedByTheirOwnColumnsKeysAndCaptureTypes(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		id := simulator.Key("id", simulator.Int64)
		text := func(name string) simulator.Column { return simulator.Col(name, simulator.String) }
		tl := timeline("P")
		tl.Commit(tl.At(1), simulator.NewTable("altered", id, text("a")).Insert("P", row{"id": 1, "a": "x"}))
		tl.Commit(tl.At(2),
			simulator.NewTable("altered", id, text("a"), text("added")).Update("P", row{"id": 1, "added": "y"}))
		tl.Commit(tl.At(3), simulator.NewTable("altered", id, simulator.Col("added", simulator.Bool)).Insert("P",
			row{"id": 2, "added": true}))
		tl.Commit(tl.At(4), simulator.NewTable("future", id, simulator.Col("v", simulator.Type{Code: "HOLOGRAM"})).
			Insert("P", row{"id": 1, "v": "3d"}))
		pairs := simulator.NewTable("pairs", simulator.Key("a", simulator.String), simulator.Key("b", simulator.String))
		tl.Commit(tl.At(5),
			pairs.Insert("P", row{"a": "a", "b": nil}, row{"a": "a", "b": ""}, row{"a": "a", "b": "null"}))
		three := simulator.NewTable("three", id, text("a"), text("b"), text("c"))
		captures := []simulator.Capture{
			simulator.OldAndNewValues, simulator.NewValues, simulator.NewRow, simulator.NewRowAndOldValues,
		}
		for i, capture := range captures {
			for step, record := range []simulator.Record{
				three.Insert("P", row{"id": i, "a": "a", "b": "b", "c": "c"}),
				three.Update("P", row{"id": i, "b": "new"}),
				three.Update("P", row{"id": i, "b": nil}),
			} {
				record.Capture = capture
				tl.Commit(tl.At(float64(10+3*i+step)), record)
			}
		}
		b.Simulate(tl)
		b.EndAt(tl.Last())

		b.Run()

		b.RequireDeliveredOnce(tl)
		require.Contains(t, of(b, "future")[0].Columns, tideline.Column{Name: "v", Type: "HOLOGRAM"})
		for _, c := range of(b, "three") {
			require.Equal(t, c.Op == tideline.Update && idOf(c) < 2, c.Partial)
			_, hasOthers := c.New.Get("a")
			require.Equal(t, !c.Partial, hasOthers, "a column that was not written is absent, not NULL")
		}
		if b.Settings.Sequencing == tideline.SequencingWorkflow {
			b.Until("each of the three keys has a workflow ID of its own", func() bool {
				return len(slices.Compact(
					slices.Sorted(slices.Values(b.Workflows("WorkflowId STARTS_WITH '"+b.Name+"/key/pairs/'"))))) == 3
			})
		}
	})
}

func TestPipelineOptionsReachSpannerAndFilterChanges(t *testing.T) {
	testbed.InKeyedSettings(t, func(t *testing.T, b *bed) {
		audit := simulator.NewTable("audit", simulator.Key("id", simulator.Int64))
		tl := timeline("P")
		tl.Commit(tl.At(1), items.Insert("P", row{"id": 1, "n": 1, "note": "secret"}), audit.Insert("P", row{"id": 1}))
		tl.Commit(tl.At(2), items.Update("P", row{"id": 1, "note": "still secret"}))
		tl.Commit(tl.At(3), items.Delete("P", row{"id": 1}))
		stream := b.Simulate(tl)
		source := &b.Settings.Source
		source.Role = "reader"
		source.Priority = tideline.PriorityLow
		source.HeartbeatInterval = tideline.Duration(2 * time.Second)
		source.Tables.Exclude = []string{"AUDIT"}
		source.Columns = map[string]tideline.Filter{"items": {Exclude: []string{"note"}}}
		b.StartWorker()
		b.Start()

		b.UntilWatermarkPasses(tl.Last())

		changes := b.Sink.Changes()
		require.Len(t, changes, 2)
		require.Equal(t, `{"n":"1"}`, string(changes[0].New))
		require.Equal(t, `{"n":"1"}`, string(changes[1].Old))
		query := stream.Queries("P")[0]
		require.Equal(t, "reader", query.Role)
		require.Equal(t, spannerpb.RequestOptions_PRIORITY_LOW, query.Priority)
		require.Equal(t, 2*time.Second, query.Heartbeat)
	})
}
