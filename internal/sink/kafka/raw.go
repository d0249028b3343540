package kafka

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// This file produces a record without the client's producer, which cannot be told what ID to use.

// The client's own defaults.
const (
	allReplicas    = -1
	produceTimeout = 10 * time.Second
)

// From Kafka's description of a record batch.
const (
	batchFormat = 2
	// A batch's length and its checksum each cover all that follows them.
	lengthEnd, checksumEnd = 12, 21
)

// A route is the way to a topic's partitions.
type route struct {
	topicID [16]byte
	leaders map[int32]int32
}

func findRoute(ctx context.Context, client *kgo.Client, topic string) (route, error) {
	request := kmsg.NewPtrMetadataRequest()
	request.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
	metadata, err := request.RequestWith(ctx, client)
	if err != nil {
		return route{}, err
	}
	if len(metadata.Topics) != 1 {
		return route{}, kerr.LeaderNotAvailable
	}
	found := metadata.Topics[0]
	r := route{topicID: found.TopicID, leaders: make(map[int32]int32)}
	for _, partition := range found.Partitions {
		r.leaders[partition.Partition] = partition.Leader
	}
	return r, kerr.ErrorForCode(found.ErrorCode)
}

// produceAs makes one attempt to append a record, as the first of a producer's epoch.
func produceAs(
	ctx context.Context, client *kgo.Client, as identity, to route, partition int32, record *kgo.Record,
) error {
	leader := to.leaders[partition]
	if leader < 0 {
		return kerr.LeaderNotAvailable
	}
	request := kmsg.NewPtrProduceRequest()
	request.Acks, request.TimeoutMillis = allReplicas, int32(produceTimeout.Milliseconds())
	request.Topics = []kmsg.ProduceRequestTopic{{
		Topic: record.Topic, TopicID: to.topicID,
		Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: partition, Records: batchOf(as, record)}},
	}}
	answer, err := request.RequestWith(ctx, client.Broker(int(leader)))
	if err != nil {
		return err
	}
	if len(answer.Topics) != 1 || len(answer.Topics[0].Partitions) != 1 {
		return kerr.UnknownServerError
	}
	return kerr.ErrorForCode(answer.Topics[0].Partitions[0].ErrorCode)
}

func batchOf(as identity, record *kgo.Record) []byte {
	entry := kmsg.Record{Key: record.Key, Value: record.Value}
	for _, header := range record.Headers {
		entry.Headers = append(entry.Headers, kmsg.Header{Key: header.Key, Value: header.Value})
	}
	entry.Length = int32(len(entry.AppendTo(nil)) - 1) // less the length itself, one byte while it is zero
	now := time.Now().UnixMilli()
	batch := kmsg.RecordBatch{
		PartitionLeaderEpoch: -1, Magic: batchFormat, FirstTimestamp: now, MaxTimestamp: now,
		ProducerID: as.id, ProducerEpoch: as.epoch, NumRecords: 1, Records: entry.AppendTo(nil),
	}
	b := batch.AppendTo(nil)
	binary.BigEndian.PutUint32(b[lengthEnd-4:], uint32(len(b)-lengthEnd))
	binary.BigEndian.PutUint32(b[checksumEnd-4:], crc32.Checksum(b[checksumEnd:], crc32.MakeTable(crc32.Castagnoli)))
	return b
}
