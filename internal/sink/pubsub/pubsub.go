// Package pubsub publishes each change to a Pub/Sub topic.
package pubsub

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/iam/apiv1/iampb"
	pubsub "cloud.google.com/go/pubsub/v2/apiv1"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/api/iterator"
	"google.golang.org/api/option"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// Pub/Sub's documented limits. Its emulator ignores them, so only these checks protect users.
const (
	maxMessages       = 1000
	maxRequestBytes   = 10_000_000
	maxAttributeBytes = 1024
)

const (
	// defaultOrderingKeys allows 32 MB/s, at Pub/Sub's 1 MB/s for a key, and
	// still puts about 30 changes of a full write in each request.
	defaultOrderingKeys = 32
	// framingBytes covers a message's or topic's tag and length in a request.
	framingBytes       = 5
	concurrentRequests = 32
)

// The worker's access token goes to the endpoint, so a pipeline may name only Google's.
var googleEndpoint = regexp.MustCompile(`^[a-z0-9.-]*pubsub[a-z0-9.-]*\.googleapis\.com(:443)?$`)

// A Sink publishes to one topic.
type Sink struct {
	pipeline     string
	topic        cloud.Resource
	orderingKeys uint64
	// The client's Publisher would pause a key after a failure, and go on
	// sending after a write is cancelled. The plain call does neither.
	client *pubsub.TopicAdminClient
}

// Open returns a sink that connects when it is first used.
func Open(ctx context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	if _, err := cloud.ParseName("topic", config.Topic, "projects/P/topics/T"); err != nil {
		return nil, err
	}
	if config.OrderingKeys < 0 {
		return nil, sink.NeedsOperator(nil, "sink.orderingKeys is %d; it must be at least 1", config.OrderingKeys)
	}
	if config.Endpoint != "" && !googleEndpoint.MatchString(config.Endpoint) {
		return nil, sink.NeedsOperator(nil, "sink.endpoint is %q; it must be one of Pub/Sub's, "+
			"such as us-east1-pubsub.googleapis.com:443", config.Endpoint)
	}
	options := cloud.Emulator("PUBSUB_EMULATOR_HOST")
	if options == nil && config.Endpoint != "" {
		options = append(options, option.WithEndpoint(strings.TrimSuffix(config.Endpoint, ":443")+":443"))
	}
	options = append(append(options, cloud.KeepAlive()), cloud.WatchQuota()...)
	s := &Sink{
		pipeline:     env.Pipeline,
		topic:        cloud.Resource{Kind: "Pub/Sub topic", Name: config.Topic, Role: "roles/pubsub.publisher"},
		orderingKeys: uint64(cmp.Or(config.OrderingKeys, defaultOrderingKeys)),
	}
	var err error
	s.client, err = pubsub.NewTopicAdminClient(context.WithoutCancel(ctx), options...)
	if err != nil {
		return nil, s.topic.NoClient(err)
	}
	return s, nil
}

// Close implements [io.Closer].
func (s *Sink) Close() error { return s.client.Close() }

// Check implements [sink.Checker].
func (s *Sink) Check(ctx context.Context) error {
	// A publisher need not have the right to see the topic.
	topic, err := s.client.GetTopic(ctx, &pubsubpb.GetTopicRequest{Topic: s.topic.Name})
	if err != nil && status.Code(err) != codes.PermissionDenied {
		return s.topic.ClassifyCheck(err)
	}
	granted, err := s.client.TestIamPermissions(ctx,
		&iampb.TestIamPermissionsRequest{Resource: s.topic.Name, Permissions: []string{"pubsub.topics.publish"}})
	switch {
	case err != nil && status.Code(err) != codes.Unimplemented: // the emulator has no IAM
		return s.topic.ClassifyCheck(err)
	case err == nil && len(granted.Permissions) == 0:
		return sink.NeedsOperator(nil, "the worker may not publish to %q; grant it %s", s.topic.Name, s.topic.Role)
	case topic == nil:
		return sink.Warning(fmt.Sprintf("the worker may not view topic %q, "+
			"so make sure yourself that it has a subscription and no schema", s.topic.Name))
	default:
		return s.checkSettings(ctx, topic)
	}
}

func (s *Sink) checkSettings(ctx context.Context, topic *pubsubpb.Topic) error {
	if topic.GetSchemaSettings().GetEncoding() == pubsubpb.Encoding_BINARY {
		return sink.NeedsOperator(nil, "topic %q has a schema with binary encoding, "+
			"and changes are JSON; use a topic without a schema", s.topic.Name)
	}
	_, err := s.client.ListTopicSubscriptions(ctx,
		&pubsubpb.ListTopicSubscriptionsRequest{Topic: s.topic.Name, PageSize: 1}).Next()
	switch none := errors.Is(err, iterator.Done); {
	case err != nil && !none:
		return s.topic.ClassifyCheck(err)
	case none && topic.GetMessageRetentionDuration() == nil:
		return sink.NeedsOperator(nil, "topic %q has no subscription, so Pub/Sub would drop every change; "+
			"create one with message ordering, or give the topic a message retention", s.topic.Name)
	case topic.GetSchemaSettings() != nil:
		return sink.Warning(fmt.Sprintf("topic %q has a schema, "+
			"and refuses every change unless that describes Tideline's JSON", s.topic.Name))
	default:
		return nil
	}
}

// Write implements [tideline.Sink]. It publishes nothing if a change is over a limit.
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	byKey := make(map[string][]*pubsubpb.PubsubMessage)
	var refused sink.Refusals
	for i := range changes {
		if message, err := s.message(&changes[i]); err != nil {
			refused.Keep(sink.InChange(changes[i].ID, err))
		} else {
			byKey[message.OrderingKey] = append(byKey[message.OrderingKey], message)
		}
	}
	if err := refused.Err(); err != nil {
		return err
	}
	return s.publishAll(ctx, byKey)
}

// WriteWatermark implements [tideline.WatermarkSink]. Pub/Sub keeps order only within
// an ordering key, so each gets the watermark.
func (s *Sink) WriteWatermark(ctx context.Context, through time.Time) error {
	text := sink.TimeText(through)
	byKey := make(map[string][]*pubsubpb.PubsubMessage)
	for i := range s.orderingKeys {
		key := strconv.FormatUint(i, 10)
		byKey[key] = []*pubsubpb.PubsubMessage{{
			Data: []byte(`{"watermark":"` + text + `"}`), OrderingKey: key,
			Attributes: map[string]string{
				"pipeline": s.pipeline, "watermark": text, "orderingKeys": strconv.FormatUint(s.orderingKeys, 10),
			},
		}}
	}
	return s.publishAll(ctx, byKey)
}

func (s *Sink) publishAll(ctx context.Context, byKey map[string][]*pubsubpb.PubsubMessage) error {
	// One key's failure does not cancel the others' requests: a cancelled one
	// could still land, after its own retry.
	var requests errgroup.Group
	requests.SetLimit(concurrentRequests)
	for _, messages := range byKey {
		requests.Go(func() error {
			return cloud.UntilExhausted(ctx, func(ctx context.Context) error { return s.publish(ctx, messages) })
		})
	}
	err := requests.Wait()
	if status.Code(err) == codes.InvalidArgument { // every limit on a message was checked, so the fault is the topic's
		return sink.NeedsOperator(err, "topic %q refuses the messages; if it has a schema, use a topic without one",
			s.topic.Name)
	}
	return s.topic.Classify(err)
}

// publish sends the messages of one ordering key, one request after another.
func (s *Sink) publish(ctx context.Context, messages []*pubsubpb.PubsubMessage) error {
	for _, bySize := range replica.Split(messages, s.room(), size) {
		for _, run := range replica.Split(bySize, maxMessages, func(*pubsubpb.PubsubMessage) int { return 1 }) {
			_, err := s.client.Publish(ctx, &pubsubpb.PublishRequest{Topic: s.topic.Name, Messages: run})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// room returns the bytes that a request has for messages.
func (s *Sink) room() int { return maxRequestBytes - len(s.topic.Name) - framingBytes }

func size(message *pubsubpb.PubsubMessage) int { return proto.Size(message) + framingBytes }

func (s *Sink) message(change *tideline.Change) (*pubsubpb.PubsubMessage, error) {
	row := replica.DigestOf(change.Table, change.Key.String())
	message := &pubsubpb.PubsubMessage{
		Data:        change.AppendJSON(nil),
		OrderingKey: strconv.FormatUint(binary.BigEndian.Uint64(row[:])%s.orderingKeys, 10),
		Attributes: map[string]string{
			"id": change.ID, "pipeline": s.pipeline, "table": change.Table, "op": string(change.Op),
			"commitTime": sink.TimeText(change.CommitTime), "snapshot": strconv.FormatBool(change.Snapshot),
		},
	}
	for name, value := range message.Attributes {
		if len(value) > maxAttributeBytes {
			return nil, sink.BadChange(nil, "attribute %q of a change is over Pub/Sub's 1,024 bytes", name)
		}
	}
	if size(message) > s.room() {
		return nil, sink.BadChange(nil,
			"a change to table %q is over Pub/Sub's 10 MB for a message; exclude its large columns", change.Table)
	}
	return message, nil
}
