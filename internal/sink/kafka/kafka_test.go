package kafka

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

var (
	shop    = sourceOf("Orders Id:INT64:K Region:STRING Note:STRING", "sales.Lines Id:INT64:K Region:STRING")
	produce = []kmsg.Key{kmsg.Produce}
)

func order(id int, region, note string) tideline.Change {
	return shop.change("Orders", tideline.Update, fmt.Sprintf(`{"Id":"%d"}`, id),
		fmt.Sprintf(`{"Region":%q,"Note":%q}`, region, note))
}

func shopSink(t *testing.T, cluster *kfake.Cluster, config tideline.SinkConfig) *Sink {
	config.Brokers = cluster.ListenAddrs()
	return openSink(t, sink.Env{Source: shop}, config)
}

func write(t *testing.T, s *Sink, changes ...tideline.Change) error {
	return s.Write(t.Context(), changes)
}

func TestKeysKeepTheirOrderWithoutRepeatsThroughLeaderChangesAndLostAnswers(t *testing.T) {
	cluster := startCluster(t, kfake.NumBrokers(3))
	// The low limit makes several batches of each write, so several are in flight.
	require.NoError(t, cluster.CreateTopic("shop.Orders", 4, map[string]string{limitSetting: "2000"}))
	var requests, weak atomic.Int64
	cluster.Fault(kfake.Fault{Keys: produce, Count: -1, Observe: true, When: func(r kmsg.Request) bool {
		request := r.(*kmsg.ProduceRequest)
		var batch kmsg.RecordBatch
		if batch.ReadFrom(request.Topics[0].Partitions[0].Records) != nil ||
			batch.ProducerID < 0 || request.Acks != -1 {
			weak.Add(1)
		}
		requests.Add(1)
		return true
	}})
	s := shopSink(t, cluster, tideline.SinkConfig{})
	const writers, keys, rounds, steps = 3, 4, 4, 10
	for round := range rounds {
		cluster.ShufflePartitionLeaders()
		// The first is answered as a failure, but the broker has appended it.
		lost := cluster.Fault(kfake.Fault{Keys: produce, Err: kerr.RequestTimedOut},
			kfake.Fault{Keys: produce, Err: kerr.NotEnoughReplicas})
		var writes errgroup.Group
		for writer := range writers {
			var changes []tideline.Change
			for i := range keys * steps {
				changes = append(changes, order(writer*keys+i%keys, "eu", fmt.Sprint(round*steps+i/keys)))
			}
			writes.Go(func() error { return write(t, s, changes...) })
		}
		require.NoError(t, writes.Wait())
		require.Positive(t, lost.Hits())
	}
	next := make(map[string]int)
	for _, record := range recordsIn(t, cluster, "shop.Orders") {
		var change struct{ New struct{ Note string } }
		require.NoError(t, json.Unmarshal(record.Value, &change))
		require.Equal(t, fmt.Sprint(next[string(record.Key)]), change.New.Note)
		next[string(record.Key)]++
	}
	for id := range writers * keys {
		require.Equal(t, rounds*steps, next[fmt.Sprintf(`{"table":"Orders","key":{"Id":"%d"}}`, id)])
	}
	require.Positive(t, requests.Load())
	require.Zero(t, weak.Load(), "requests that are not idempotent, or do not wait for all replicas")
}

func TestARecordTooLargeIsNamedAndNothingOvertakesIt(t *testing.T) {
	cluster := startCluster(t)
	require.NoError(t, cluster.CreateTopic("shop.Orders", 1, map[string]string{limitSetting: "4000"}))
	s := shopSink(t, cluster, tideline.SinkConfig{})
	first := order(1, "eu", "a")
	large := order(1, "eu", strings.Repeat("s3cr3t", 700))
	later := order(1, "eu", "later")
	require.NoError(t, write(t, s, first))
	require.Equal(t, large.ID,
		refusal(t, write(t, s, large, later), tideline.BadChange, "max.message.bytes of 4000", "Orders").ChangeID)
	require.Len(t, recordsIn(t, cluster, "shop.Orders"), 1)

	admin, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...))
	require.NoError(t, err)
	defer admin.Close()
	raise := kmsg.NewPtrIncrementalAlterConfigsRequest()
	raise.Resources = []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "shop.Orders",
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: limitSetting, Value: new("4000000")}},
	}}
	_, err = raise.RequestWith(t.Context(), admin)
	require.NoError(t, err)
	require.NoError(t, write(t, s, large, order(1, "eu", strings.Repeat("x", 3_000_000))),
		"the same sink follows a raised limit")
	require.Len(t, recordsIn(t, cluster, "shop.Orders"), 3)
}

func TestNothingOvertakesARecordThatTheBrokerRefuses(t *testing.T) {
	cluster := startCluster(t)
	require.NoError(t, cluster.CreateTopic("shop.Orders", 1, map[string]string{limitSetting: "1000"}))
	s := shopSink(t, cluster, tideline.SinkConfig{})
	require.NoError(t, write(t, s, order(1, "eu", "first")))
	cluster.Fault(kfake.Fault{Keys: produce, Err: kerr.InvalidRecord})
	var changes []tideline.Change
	for i := range 500 {
		changes = append(changes, order(1, "eu", fmt.Sprint(i)))
	}
	refusal(t, write(t, s, changes...), tideline.BadChange, "invalid")
	require.Len(t, recordsIn(t, cluster, "shop.Orders"), 1)
}

func TestAMissingTopicHoldsItsTable(t *testing.T) {
	cluster := startCluster(t, kfake.AllowAutoTopicCreation())
	s := shopSink(t, cluster, tideline.SinkConfig{})
	line := shop.change("sales.Lines", tideline.Insert, `{"Id":"1"}`, "{}")
	refusal(t, s.Check(t.Context()), tideline.NeedsOperator, "shop.Orders, shop.sales.Lines")
	require.NoError(t, cluster.CreateTopic("shop.Orders", 1, nil))
	require.Equal(t, "sales.Lines", refusal(t, write(t, s, order(1, "eu", "a"), line),
		tideline.NeedsOperator, `"shop.sales.Lines" does not exist`).Table)
	require.Empty(t, recordsIn(t, cluster, "shop.Orders"))
	require.NoError(t, write(t, s, order(1, "eu", "a")))

	require.NoError(t, cluster.CreateTopic("shop.sales.Lines", 1, nil))
	require.NoError(t, s.Check(t.Context()))
	require.NoError(t, write(t, s, line))
	require.NoError(t, cluster.DeleteTopic("shop.Orders"))
	require.Equal(t, "Orders",
		refusal(t, write(t, s, order(2, "eu", "a")), tideline.NeedsOperator, `"shop.Orders" does not exist`).Table)
	require.NoError(t, cluster.CreateTopic("shop.Orders", 1, nil))
	require.NoError(t, write(t, s, order(2, "eu", "a")))
}

func TestColumnsChooseTopicAndKey(t *testing.T) {
	cluster := startCluster(t, kfake.SeedTopics(1, "Orders.eu", "__consumer_offsets"))
	s := shopSink(t, cluster, tideline.SinkConfig{Topic: "{table}.{region}", Key: "{Region}/{Id}"})
	var warning sink.Warning
	require.ErrorAs(t, s.Check(t.Context()), &warning)
	require.Contains(t, warning, "not in the primary key")

	remove := shop.change("Orders", tideline.Delete, `{"Id":"2"}`, "")
	for cause, change := range map[string]tideline.Change{
		"does not exist": order(3, "s3cr3t", ""),
		"no valid topic": order(4, "s3cr3t/../x", ""),
		"does not carry": remove,
	} {
		require.Equal(t, change.ID,
			refusal(t, write(t, s, order(1, "eu", "a"), change), tideline.BadChange, cause).ChangeID)
	}
	refusal(t, write(t, shopSink(t, cluster, tideline.SinkConfig{Topic: "{Region}"}),
		order(1, "__consumer_offsets", "")), tideline.BadChange, "no valid topic")

	remove.Old = tideline.Values(`{"Region":"eu"}`)
	require.NoError(t, write(t, s, order(1, "eu", "a"), remove))
	records := recordsIn(t, cluster, "Orders.eu")
	require.Len(t, records, 2)
	require.Equal(t, []string{"eu/1", "eu/2"}, []string{string(records[0].Key), string(records[1].Key)})
	refusal(t, shopSink(t, cluster, tideline.SinkConfig{Key: "{Note}"}).Check(t.Context()),
		tideline.NeedsOperator, `"Note"`, `"sales.Lines"`)
}

func TestTheOnlyRowOfATableWithoutAKeyStaysInOnePartition(t *testing.T) {
	cluster := startCluster(t, kfake.SeedTopics(8, "shop.Settings"))
	src := sourceOf("Settings Mode:STRING")
	s := openSink(t, sink.Env{Source: src}, tideline.SinkConfig{Brokers: cluster.ListenAddrs(), Format: debeziumFormat})
	for range 4 {
		require.NoError(t, write(t, s, src.change("Settings", tideline.Insert, "{}", `{"Mode":"a"}`),
			src.change("Settings", tideline.Delete, "{}", "")))
	}
	require.EqualValues(t, 8, cluster.PartitionInfo("shop.Settings", 0).HighWatermark)
}

func TestAWriteEndsWithItsContextWhileTheBrokerHangs(t *testing.T) {
	cluster := startCluster(t, kfake.NumBrokers(1), kfake.SeedTopics(1, "shop.Orders"))
	s := shopSink(t, cluster, tideline.SinkConfig{})
	ctx, cancel := context.WithCancel(t.Context())
	cluster.ControlKey(int16(kmsg.Produce), func(kmsg.Request) (kmsg.Response, error, bool) {
		time.AfterFunc(10*time.Millisecond, cancel)
		return nil, nil, true // and never answers
	})
	err := s.Write(ctx, []tideline.Change{order(1, "eu", "a")})
	require.ErrorIs(t, refusal(t, err, tideline.Transient).Err, context.Canceled)
	require.NoError(t, write(t, s, order(1, "eu", "a")))
	require.Len(t, recordsIn(t, cluster, "shop.Orders"), 1)
}

// holdBack keeps the next produce request from the broker, and ends the context
// that it returns. Calling deliver then hands the request over, as a slow network would.
func holdBack(t *testing.T, cluster *kfake.Cluster) (ctx context.Context, deliver func()) {
	ctx, cancel := context.WithCancel(t.Context())
	held := make(chan *kmsg.ProduceRequest, 1)
	cluster.ControlKey(int16(kmsg.Produce), func(request kmsg.Request) (kmsg.Response, error, bool) {
		held <- request.(*kmsg.ProduceRequest)
		cancel()
		return nil, nil, true
	})
	return ctx, func() {
		client, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...), kgo.DisableClientMetrics())
		require.NoError(t, err)
		defer client.Close()
		request := <-held
		// The fake keeps one epoch for a producer, but a broker keeps one in each partition.
		stored := recordsIn(t, cluster, "shop.Orders")
		_, err = request.RequestWith(t.Context(), client.SeedBrokers()[0])
		require.NoError(t, err)
		for _, partition := range request.Topics[0].Partitions {
			var late kmsg.RecordBatch
			require.NoError(t, late.ReadFrom(partition.Records))
			assert.True(t, slices.ContainsFunc(stored, func(r *kgo.Record) bool {
				return r.Partition == partition.Partition &&
					r.ProducerID == late.ProducerID && r.ProducerEpoch > late.ProducerEpoch
			}), "partition %d would take the late request", partition.Partition)
		}
	}
}

func TestARequestThatWasGivenUpOnCannotLandLast(t *testing.T) {
	for name, c := range map[string]struct {
		partitions       int32
		timeouts, atOnce int
	}{"in several partitions": {4, 1, 1}, "nor can its retries": {1, 3, 12}} {
		t.Run(name, func(t *testing.T) {
			cluster := startCluster(t, kfake.NumBrokers(1), kfake.SeedTopics(c.partitions, "shop.Orders"))
			s := shopSink(t, cluster, tideline.SinkConfig{})
			const rows = 12
			version := func(note string) (changes []tideline.Change) {
				for id := range rows {
					changes = append(changes, order(id, "eu", note))
				}
				return changes
			}
			require.NoError(t, write(t, s, version("0")...))
			var late []func()
			for range c.timeouts {
				ctx, deliver := holdBack(t, cluster)
				refusal(t, s.Write(ctx, version("1")), tideline.Transient)
				late = append(late, deliver)
			}
			var retries errgroup.Group
			retries.SetLimit(c.atOnce)
			for _, change := range version("1") { // as the writer splits a write that timed out
				retries.Go(func() error { return write(t, s, change) })
			}
			require.NoError(t, retries.Wait())
			require.NoError(t, write(t, s, version("2")...))
			for _, deliver := range late {
				deliver()
			}

			notes := make(map[string]string)
			for _, record := range recordsIn(t, cluster, "shop.Orders") {
				var change struct{ New struct{ Note string } }
				require.NoError(t, json.Unmarshal(record.Value, &change))
				require.Len(t, record.Headers, 3)
				notes[string(record.Key)] += change.New.Note
			}
			require.Len(t, notes, rows)
			for key, history := range notes {
				require.Equal(t, "012", history, key)
			}
			require.Empty(t, s.unanswered.topics)
		})
	}
}

func TestCheckWarnsOfPartialRowsAndRefusesAWrongKeyOrder(t *testing.T) {
	cluster, src := startCluster(t, kfake.SeedTopics(1, "all")), sourceOf("T a:INT64:K b:INT64:K")
	check := func(order map[string][]string) error {
		return openSink(t, sink.Env{Source: src}, tideline.SinkConfig{
			Brokers:  cluster.ListenAddrs(),
			Topic:    "all",
			Format:   debeziumFormat,
			KeyOrder: order,
		}).Check(t.Context())
	}
	require.NoError(t, check(map[string][]string{"T": {"b", "a"}}))
	refusal(t, check(map[string][]string{"T": {"b", "b"}}), tideline.NeedsOperator, "a, b")
	refusal(t, check(map[string][]string{"T": {"b"}}), tideline.NeedsOperator, "a, b")
	refusal(t, check(map[string][]string{"U": {"b"}}), tideline.NeedsOperator, `no table "U"`)
	src.origin.WholeRowsDDL = "ALTER CHANGE STREAM Everything"
	var warning sink.Warning
	require.ErrorAs(t, check(nil), &warning)
	require.Contains(t, warning, src.origin.WholeRowsDDL)
}

func TestUnusableSettingsAreRefused(t *testing.T) {
	const googles = "bootstrap.c.us-east1.managedkafka.p.cloud.goog:9092"
	require.Empty(t, problemsOf(tideline.SinkConfig{
		Brokers:  []string{googles},
		SASL:     googleSASL,
		Username: "a@p.iam.gserviceaccount.com",
	}))
	for want, config := range map[string]tideline.SinkConfig{
		"sink.brokers: missing":     {Brokers: []string{}},
		"for several, use a list":   {Brokers: []string{"a:1,b:2"}},
		"sink.brokers: want a host": {Brokers: []string{"a:65536"}},
		"sink.topic: want":          {Topic: "a{b"},
		"Kafka's own":               {Topic: "__{table}"},
		"sink.key: want":            {Key: "{a}}"},
		"has its own keys":          {Key: "{a}", Format: debeziumFormat},
		"apply only to":             {Omit: schemaless},
		"sink.omit: want":           {Omit: []string{"schemas"}, Format: debeziumFormat},
		"sends the password itself": {SASL: "plain", Username: "u", PasswordSecret: "p"},
		"needs username":            {SASL: "scram-sha-256", Username: "u"},
		"say how to sign in":        {Username: "u", PasswordSecret: "p"},
		"certificates need":         {CASecret: "ca"},
		"must be one of Google's": {
			SASL:     googleSASL,
			Username: "u",
			Brokers:  []string{googles, "x.managedkafka.endpoints.p.cloud.goog:9092"},
		},
		"and the system's certifica": {SASL: googleSASL, Username: "u", Brokers: []string{googles}, CASecret: "ca"},
	} {
		if config.Brokers == nil {
			config.Brokers = []string{"[::1]:9092"}
		}
		require.Contains(t, problemsOf(config), want)
	}
}
