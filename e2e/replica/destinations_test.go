package replica_test

import (
	"encoding/json"
	"fmt"
	"regexp"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/fakebigquery"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// shapedShop delivers a snapshot and then changes, through a filter and a mask.
// What is left are items 2 and 7, with no names.
func shapedShop(t *testing.T, dialect schema.Dialect, config tideline.SinkConfig, env ...string) *shop {
	s := newShop(t, dialect, express, 4, "items")
	s.Settings.Sink = config
	s.Settings.Source.Where = map[string]string{"items": "row.id != 0 && row.stock < 100"}
	s.Settings.Source.Mask = map[string]map[string]tideline.Mask{"items": {"name": tideline.MaskRedact}}
	set := map[schema.Dialect]string{googleSQL: "SET OPTIONS", postgreSQL: "SET"}[dialect]
	require.NoError(t, s.Spanner.UpdateDDL(t.Context(), s.Source,
		"ALTER CHANGE STREAM changes "+set+" (value_capture_type = 'NEW_ROW_AND_OLD_VALUES')"))
	s.StartWorker(env...)
	s.Start()
	s.untilStreaming()
	s.UntilWatermarkPasses(s.apply(spanner.Delete("items", spanner.Key{1}),
		put("items", 2, "item", 5), put("items", 3, "item", 100), put("items", 7, "item", 7)))
	return s
}

var shapedItems = map[string]string{"2": "<nil> 5", "7": "<nil> 7"}

func TestAShapedSnapshotAndItsChangesReachKafkaAsDebeziumWould(t *testing.T) {
	t.Parallel()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "old.items"))
	require.NoError(t, err)
	defer cluster.Close()
	shapedShop(t, postgreSQL, tideline.SinkConfig{
		Type:      "kafka",
		Brokers:   cluster.ListenAddrs(),
		Format:    "debezium",
		Connector: "old",
		Omit:      []string{"valueSchema"},
	})

	consumer, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...), kgo.ConsumeTopics("old.items"))
	require.NoError(t, err)
	defer consumer.Close()
	compacted, ops := make(map[string]string), ""
	for left := cluster.PartitionInfo("old.items", 0).HighWatermark; left > 0; {
		for record := range consumer.PollFetches(t.Context()).RecordsAll() {
			left--
			var key struct{ Payload struct{ ID json.Number } }
			require.NoError(t, json.Unmarshal(record.Key, &key))
			require.Contains(t, string(record.Key), `{"type":"int64","optional":false,"field":"id"}`)
			delete(compacted, key.Payload.ID.String())
			if record.Value == nil {
				continue
			}
			var value struct {
				Op    string
				After map[string]any
			}
			require.NoError(t, json.Unmarshal(record.Value, &value))
			compacted[key.Payload.ID.String()] = fmt.Sprint(value.After["name"], value.After["stock"])
			ops = ops + value.Op
		}
	}
	require.Equal(t, shapedItems, compacted)
	require.Regexp(t, "^rrr[cud]{4}$", ops)
}

// Under `workflow` each change is stored on its way.
func TestDebeziumsRecordsHaveTheCaptureTypeOfTheirOwnCommit(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(1, "old.items"))
	require.NoError(t, err)
	defer cluster.Close()
	s := newShop(t, googleSQL, tideline.SequencingAuto, 1, "items")
	s.Settings.Sink = tideline.SinkConfig{
		Type:      "kafka",
		Brokers:   cluster.ListenAddrs(),
		Format:    "debezium",
		Connector: "old",
	}
	start := s.apply(put("items", 1, "before", 1))
	require.NoError(t, s.Spanner.UpdateDDL(t.Context(), s.Source,
		"ALTER CHANGE STREAM changes SET OPTIONS (value_capture_type = 'NEW_ROW')"))
	s.EndAt(s.apply(put("items", 1, "after", 2)))
	s.Settings.Source.Start, s.Settings.Source.Snapshot = tideline.Moment{Time: start}, false
	s.Run()

	consumer, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...), kgo.ConsumeTopics("old.items"))
	require.NoError(t, err)
	defer consumer.Close()
	require.EqualValues(t, 2, cluster.PartitionInfo("old.items", 0).HighWatermark)
	for _, capture := range []string{"OLD_AND_NEW_VALUES", "NEW_ROW"} {
		records := consumer.PollRecords(t.Context(), 1).Records()
		require.Len(t, records, 1)
		require.Contains(t, string(records[0].Value), `"value_capture_type":"`+capture+`"`)
	}
}

func TestAShapedSnapshotAndItsChangesReachBigQuery(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	server, err := fakebigquery.Start()
	require.NoError(t, err)
	defer server.Stop()
	const name = "projects/local/datasets/shop"
	dataset := server.CreateDataset(name)
	shapedShop(t, googleSQL, tideline.SinkConfig{Type: "bigquery", Dataset: name}, server.Env()...)

	latest := make(map[string]string)
	for _, row := range dataset.Rows("items_changelog") {
		latest[fmt.Sprint(row["id"])] = fmt.Sprint(row["name"], row["stock"])
		if row["_metadata_spanner_mod_type"] == "DELETE" {
			delete(latest, fmt.Sprint(row["id"]))
		}
	}
	require.Equal(t, shapedItems, latest)
	require.Contains(t, dataset.Tables(), "items_latest")
}

func TestBigQueryWithoutReadsRefusesAStreamWithoutWholeRowsAndItsDDLMendsThat(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	server, err := fakebigquery.Start()
	require.NoError(t, err)
	defer server.Stop()
	s := newShop(t, postgreSQL, express, 1, "items")
	s.Settings.Source.WholeRows = new(false)
	s.Settings.Sink = tideline.SinkConfig{Type: "bigquery", Dataset: "projects/local/datasets/shop"}
	dataset := server.CreateDataset(s.Settings.Sink.Dataset)
	s.StartWorker(server.Env()...)
	s.Start()
	_, err = s.Result()
	require.ErrorContains(t, err, "captures OLD_AND_NEW_VALUES")
	require.NoError(t, s.Spanner.UpdateDDL(t.Context(), s.Source,
		regexp.MustCompile(`ALTER CHANGE STREAM .*?\)`).FindString(err.Error())))
	s.Start()
	s.Until("the row arrives", func() bool { return dataset.Count() == 1 })
}

func TestABigQueryReplicaFollowsTheDefaultStreamThroughARewindAndABackfill(t *testing.T) {
	t.Parallel()
	server, err := fakebigquery.Start()
	require.NoError(t, err)
	defer server.Stop()
	b := testbed.New(t, tideline.SequencingAuto)
	db := b.CreateSource(schema.GoogleSQL,
		"CREATE TABLE Orders (Id INT64, State STRING(MAX), Note STRING(MAX)) PRIMARY KEY (Id)",
		"CREATE CHANGE STREAM changes FOR ALL")
	commit := func(mutations ...*spanner.Mutation) time.Time {
		at, err := db.Apply(t.Context(), mutations)
		require.NoError(t, err)
		return at
	}
	put := func(id int, column, value string) *spanner.Mutation {
		return spanner.InsertOrUpdate("Orders", []string{"Id", column}, []any{id, value})
	}
	run := func(args ...string) {
		_, err := b.Tideline(args...)
		require.NoError(t, err)
	}
	b.Settings.Source.Start.Time = commit(put(1, "State", "NEW"), put(2, "State", "NEW"), put(3, "State", "NEW"))
	b.Settings.Source.Snapshot = true
	b.Settings.Source.Where = map[string]string{"Orders": "row.State != 'CANCELLED'"}
	b.Settings.Sink = tideline.SinkConfig{Type: "bigquery", Dataset: "projects/local/datasets/shop", Mode: "replica"}
	dataset := server.CreateDataset(b.Settings.Sink.Dataset)
	noted := commit(put(1, "Note", "gift"), put(2, "Note", "soon"))
	commit(spanner.Delete("Orders", spanner.Key{2}), put(3, "State", "CANCELLED"))
	b.StartWorker(server.Env()...)
	b.StartWorker(server.Env()...)
	b.Start()
	b.UntilWatermarkPasses(time.Now())
	want := []fakebigquery.Row{{"Id": int64(1), "State": "NEW", "Note": "gift"}}
	require.Equal(t, want, dataset.Rows("Orders"))

	b.Stop()
	sent := dataset.Count()
	run("rewind", b.Name, "--to", noted.Format(time.RFC3339Nano))
	b.Start()
	b.UntilWatermarkPasses(time.Now())
	run("backfill", b.Name, "Orders")
	require.Greater(t, dataset.Count(), sent)
	require.Equal(t, want, dataset.Rows("Orders"))
}
