package chaos_test

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

const kafkaTopic = "changes"

var kafkaErrors = map[tideline.ErrorClass]*kerr.Error{
	tideline.Transient:     kerr.NotEnoughReplicas,
	tideline.BadChange:     kerr.InvalidRecord,
	tideline.NeedsOperator: kerr.TopicAuthorizationFailed,
}

// A kafka is a topic of franz-go's fake cluster, which is read to its end whenever
// its contents are asked for.
type kafka struct {
	temper
	inbox
	cluster  *kfake.Cluster
	polling  sync.Mutex
	consumer *kgo.Client
}

func openKafka(r *run) target {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(3), kfake.SeedTopics(4, kafkaTopic))
	require.NoError(r.T, err)
	r.T.Cleanup(cluster.Close)
	k := &kafka{cluster: cluster}
	k.consumer, err = kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...),
		kgo.ConsumeTopics(kafkaTopic), kgo.DisableClientMetrics())
	require.NoError(r.T, err)
	r.T.Cleanup(k.consumer.Close)
	r.Settings.Sink = tideline.SinkConfig{Type: "kafka", Brokers: cluster.ListenAddrs(), Topic: kafkaTopic}

	// The control decides each request's answer, and the fault with that error gives it.
	var answers sync.Map
	cluster.ControlKey(int16(kmsg.Produce), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		switch m := k.moodFor(producedRows(r, request.(*kmsg.ProduceRequest))); {
		case m.delay() > 0: // a broker also limits a rate by answering late
			cluster.SleepControl(func() { time.Sleep(m.delay()) })
		case m.accepts:
			answers.Store(request, kerr.RequestTimedOut)
		case m.class != "":
			answers.Store(request, kafkaErrors[m.class])
		}
		return nil, nil, false
	})
	for _, refusal := range []*kerr.Error{
		kerr.RequestTimedOut, kerr.NotEnoughReplicas, kerr.InvalidRecord, kerr.TopicAuthorizationFailed,
	} {
		cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce},
			Count: -1,
			Err:   refusal,
			When: func(request kmsg.Request) bool {
				answer, _ := answers.Load(request)
				return answer == refusal
			}})
	}
	return k
}

func producedRows(r *run, request *kmsg.ProduceRequest) (rows []rowName) {
	for _, topic := range request.Topics {
		for _, partition := range topic.Partitions {
			batches := &kmsg.FetchResponseTopicPartition{RecordBatches: partition.Records}
			decoded, _ := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{},
				batches, kgo.DefaultDecompressor(), nil)
			changes, err := changesOf(decoded.Records)
			assert.NoError(r.T, err)
			rows = append(rows, namesOf(changes)...)
		}
	}
	return rows
}

func changesOf(records []*kgo.Record) ([]tideline.Change, error) {
	changes := make([]tideline.Change, len(records))
	for i, record := range records {
		if err := json.Unmarshal(record.Value, &changes[i]); err != nil {
			return nil, err
		}
	}
	return changes, nil
}

func (k *kafka) contents() (contents, error) {
	k.polling.Lock()
	defer k.polling.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	defer cancel()
	var stored int64
	for _, partition := range k.cluster.PartitionInfos(kafkaTopic) {
		stored += partition.HighWatermark
	}
	for int64(k.writes()) < stored {
		fetches := k.consumer.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return nil, err
		}
		changes, err := changesOf(fetches.Records())
		if err != nil {
			return nil, err
		}
		k.take(changes)
	}
	return k.inbox.contents()
}
