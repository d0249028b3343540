package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink/kafka"
)

const (
	topicPartitions = 3
	// Kafka's protocol has -1 for the brokers' own replication factor, and for a partition's end.
	defaultReplication, latestOffset = -1, -1
)

// A cluster is the Kafka brokers that the user named, with the trial's topic.
type cluster struct {
	// sink is a pipeline's way to the topic.
	sink    tideline.SinkConfig
	options []kgo.Opt
	client  *kgo.Client
}

func topicText(topic string, brokers []string) string {
	return fmt.Sprintf("topic %s at %s", topic, strings.Join(brokers, ","))
}

func reachCluster(ctx context.Context, config tideline.SinkConfig, topic string) (*cluster, error) {
	config.Topic = topic
	options, err := kafka.ClientOptions(config)
	if err != nil {
		return nil, err
	}
	c := &cluster{sink: config, options: append(options, kgo.DisableClientMetrics())}
	c.client, err = kgo.NewClient(c.options...)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := c.client.Ping(ctx); err != nil {
		c.client.Close()
		return nil, fmt.Errorf("cannot reach or sign in to %s; check the address, KAFKA_TLS and KAFKA_SASL: %w",
			strings.Join(config.Brokers, ","), err)
	}
	return c, nil
}

func (c *cluster) createTopic(ctx context.Context, made *inventory) error {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	request := kmsg.NewPtrCreateTopicsRequest()
	request.Topics = []kmsg.CreateTopicsRequestTopic{
		{Topic: c.sink.Topic, NumPartitions: topicPartitions, ReplicationFactor: defaultReplication},
	}
	response, err := request.RequestWith(ctx, c.client)
	refused := false
	if err == nil && len(response.Topics) > 0 {
		err = kerr.ErrorForCode(response.Topics[0].ErrorCode)
		refused = err != nil && !kerr.IsRetriable(err)
	}
	what := topicText(c.sink.Topic, c.sink.Brokers)
	if !refused {
		made.add(what, c.deleteTopic)
	}
	if err != nil {
		return fmt.Errorf("create %s: %w", what, err)
	}
	return nil
}

func (c *cluster) deleteTopic(ctx context.Context) error {
	request := kmsg.NewPtrDeleteTopicsRequest()
	request.TopicNames = []string{c.sink.Topic} // for brokers before 2.8
	request.Topics = []kmsg.DeleteTopicsRequestTopic{{Topic: &c.sink.Topic}}
	response, err := request.RequestWith(ctx, c.client)
	if err == nil && len(response.Topics) > 0 {
		err = kerr.ErrorForCode(response.Topics[0].ErrorCode)
	}
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		return nil
	}
	return err
}

// read returns all that the topic holds now, each partition's in order. It joins
// no consumer group, which would be one more thing to remove.
func (c *cluster) read(ctx context.Context) (changes []tideline.Change, err error) {
	unread, err := c.ends(ctx)
	if err != nil {
		return nil, err
	}
	consumer, err := kgo.NewClient(append(slices.Clip(c.options), kgo.ConsumeTopics(c.sink.Topic))...)
	if err != nil {
		return nil, err
	}
	defer consumer.Close()
	for len(unread) > 0 {
		fetches := consumer.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return nil, err
		}
		for _, record := range fetches.Records() {
			var change tideline.Change
			if err := json.Unmarshal(record.Value, &change); err != nil {
				return nil, fmt.Errorf("record %d of partition %d: %w", record.Offset, record.Partition, err)
			}
			changes = append(changes, change)
			if record.Offset+1 >= unread[record.Partition] {
				delete(unread, record.Partition)
			}
		}
	}
	return changes, nil
}

// ends returns the offset after the last record, for each partition that has one.
func (c *cluster) ends(ctx context.Context) (map[int32]int64, error) {
	topic := kmsg.ListOffsetsRequestTopic{Topic: c.sink.Topic}
	for i := range int32(topicPartitions) {
		partition := kmsg.NewListOffsetsRequestTopicPartition()
		partition.Partition, partition.Timestamp = i, latestOffset
		topic.Partitions = append(topic.Partitions, partition)
	}
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = append(request.Topics, topic)
	response, err := request.RequestWith(ctx, c.client)
	if err != nil {
		return nil, err
	}
	ends := make(map[int32]int64)
	for _, topic := range response.Topics {
		for _, partition := range topic.Partitions {
			if err := kerr.ErrorForCode(partition.ErrorCode); err != nil {
				return nil, err
			}
			if partition.Offset > 0 {
				ends[partition.Partition] = partition.Offset
			}
		}
	}
	return ends, nil
}
