package kafka

import (
	"context"
	"math"
	"slices"
	"strconv"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	limitSetting = "max.message.bytes"
	// defaultLimit is Kafka's, and is assumed of a topic whose settings the user may not read.
	defaultLimit = 1_048_588
	// The client takes no limit outside these, as a request is at most 100 MiB.
	leastLimit, greatestLimit = 512, 64 << 20
)

// limits has the size of the largest batch, for each topic known to exist.
type limits struct {
	mu    sync.Mutex
	bytes map[string]int32
}

func (l *limits) get(topic string) (limit int32, known bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	limit, known = l.bytes[topic]
	return limit, known
}

func (l *limits) set(topic string, limit int32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.bytes[topic] = limit
}

func (l *limits) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	clear(l.bytes)
}

// A topicState is what the cluster says of a topic.
type topicState struct {
	limit, partitions int32
	// refusal says why the topic cannot be written to.
	refusal error
}

// describe asks about topics, and creates none.
func describe(ctx context.Context, client *kgo.Client, topics []string) (map[string]topicState, error) {
	request, settings := kmsg.NewPtrMetadataRequest(), kmsg.NewPtrDescribeConfigsRequest()
	request.Topics = []kmsg.MetadataRequestTopic{}
	request.IncludeTopicAuthorizedOperations = true // nil would mean all
	states := make(map[string]topicState)
	for _, topic := range topics {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &topic})
		states[topic] = topicState{refusal: kerr.LeaderNotAvailable} // unless the answer has it
	}
	metadata, err := request.RequestWith(ctx, client)
	if err != nil {
		return nil, err
	}
	for _, topic := range metadata.Topics {
		if topic.Topic == nil {
			continue
		}
		state := topicState{limit: defaultLimit, refusal: kerr.ErrorForCode(topic.ErrorCode)}
		state.partitions = int32(len(topic.Partitions))
		// The least number means that the broker does not say.
		allowed := topic.AuthorizedOperations
		if state.refusal == nil && allowed != math.MinInt32 && allowed&(1<<kmsg.ACLOperationWrite) == 0 {
			state.refusal = kerr.TopicAuthorizationFailed
		}
		states[*topic.Topic] = state
		if state.refusal == nil {
			settings.Resources = append(settings.Resources, kmsg.DescribeConfigsRequestResource{
				ResourceType: kmsg.ConfigResourceTypeTopic,
				ResourceName: *topic.Topic,
				ConfigNames:  []string{limitSetting},
			})
		}
	}
	if len(settings.Resources) == 0 {
		return states, nil
	}
	described, err := settings.RequestWith(ctx, client)
	if err != nil {
		return nil, err
	}
	for _, topic := range described.Resources {
		i := slices.IndexFunc(topic.Configs, func(c kmsg.DescribeConfigsResponseResourceConfig) bool {
			return c.Name == limitSetting && c.Value != nil
		})
		if i < 0 {
			continue
		}
		if limit, err := strconv.Atoi(*topic.Configs[i].Value); err == nil {
			state := states[topic.ResourceName]
			state.limit = int32(min(max(limit, leastLimit), greatestLimit))
			states[topic.ResourceName] = state
		}
	}
	return states, nil
}
