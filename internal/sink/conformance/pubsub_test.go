package conformance

import (
	"strings"

	pubsub "cloud.google.com/go/pubsub/v2/apiv1"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/sink"
)

func preparePubSub(f *fixture) {
	pubsubServer.await(f.T)
	f.config = tideline.SinkConfig{Type: "pubsub", Topic: "projects/" + devstack.Project + "/topics/" + f.id}
	f.cut = pubsubServer.link.cut
	topics, err := pubsub.NewTopicAdminClient(f.ctx)
	require.NoError(f, err)
	defer topics.Close()
	_, err = topics.CreateTopic(f.ctx, &pubsubpb.Topic{Name: f.config.Topic})
	require.NoError(f, err)
	pull := f.subscribe("changes")
	f.received = func(n int) (changes []tideline.Change) {
		for _, message := range pull(n) {
			changes = append(changes, f.parse(message.Data))
		}
		return changes
	}
}

// subscribe returns a function that waits for n messages, and returns all that came.
func (f *fixture) subscribe(name string) func(n int) []*pubsubpb.PubsubMessage {
	client, err := pubsub.NewSubscriptionAdminClient(f.ctx)
	require.NoError(f, err)
	f.Cleanup(func() { _ = client.Close() })
	name = "projects/" + devstack.Project + "/subscriptions/" + f.id + name
	_, err = client.CreateSubscription(f.ctx,
		&pubsubpb.Subscription{Name: name, Topic: f.config.Topic, EnableMessageOrdering: true, AckDeadlineSeconds: 600})
	require.NoError(f, err)
	var messages []*pubsubpb.PubsubMessage
	return func(n int) []*pubsubpb.PubsubMessage {
		for len(messages) < n {
			response, err := client.Pull(f.ctx, &pubsubpb.PullRequest{Subscription: name, MaxMessages: 1000})
			require.NoError(f, err)
			var ids []string
			for _, received := range response.ReceivedMessages {
				messages, ids = append(messages, received.Message), append(ids, received.AckId)
			}
			if len(ids) > 0 {
				require.NoError(f,
					client.Acknowledge(f.ctx, &pubsubpb.AcknowledgeRequest{Subscription: name, AckIds: ids}))
			}
		}
		return messages
	}
}

var pubsubPromises = []promise{
	{"a row keeps its ordering key, and messages have attributes", []string{"pubsub"}, func(f *fixture) {
		f.config.OrderingKeys = 4
		pull := f.subscribe("raw")
		for tick := range 2 {
			var changes []tideline.Change
			for id := range 40 {
				changes = append(changes, insert(id, tick, user("a", "b")))
			}
			require.NoError(f, f.open().Write(f.ctx, changes))
		}
		keyOfRow, used := make(map[string]string), make(map[string]bool)
		for _, message := range pull(80) {
			change := f.parse(message.Data)
			if earlier, ok := keyOfRow[change.Key.String()]; ok {
				require.Equal(f, earlier, message.OrderingKey)
			}
			keyOfRow[change.Key.String()], used[message.OrderingKey] = message.OrderingKey, true
			require.Equal(f, map[string]string{
				"id": change.ID, "pipeline": "orders", "table": "Users", "op": "insert", "snapshot": "false",
				"commitTime": change.CommitTime.Format("2006-01-02T15:04:05.000000000Z"),
			}, message.Attributes)
		}
		require.Equal(f, map[string]bool{"0": true, "1": true, "2": true, "3": true}, used)
	}},
	{"a missing topic needs an operator", []string{"pubsub"}, func(f *fixture) {
		f.config.Topic += "-gone"
		f.fails(f.check(), tideline.NeedsOperator, f.config.Topic, "does not exist")
		f.fails(f.try(insert(1, 1, user(planted, ""))), tideline.NeedsOperator, f.config.Topic)
	}},
	{"check says when messages would vanish or be refused", []string{"pubsub"}, func(f *fixture) {
		schemas, err := pubsub.NewSchemaClient(f.ctx, pubsubServer.running.ClientOptions()...)
		require.NoError(f, err)
		defer schemas.Close()
		avro, err := schemas.CreateSchema(f.ctx, &pubsubpb.CreateSchemaRequest{Parent: "projects/" + devstack.Project,
			SchemaId: f.id,
			Schema: &pubsubpb.Schema{
				Type:       pubsubpb.Schema_AVRO,
				Definition: `{"type":"record","name":"R","fields":[{"name":"n","type":"int"}]}`,
			}})
		require.NoError(f, err)
		topics, err := pubsub.NewTopicAdminClient(f.ctx)
		require.NoError(f, err)
		defer topics.Close()
		check := func(topic *pubsubpb.Topic) error {
			f.config.Topic += "x"
			topic.Name = f.config.Topic
			_, err := topics.CreateTopic(f.ctx, topic)
			require.NoError(f, err)
			return f.check()
		}
		f.fails(check(&pubsubpb.Topic{}), tideline.NeedsOperator, "no subscription")
		f.fails(check(&pubsubpb.Topic{
			SchemaSettings: &pubsubpb.SchemaSettings{Schema: avro.Name, Encoding: pubsubpb.Encoding_JSON},
		}), tideline.NeedsOperator)
		f.subscribe("typed")
		var warning sink.Warning
		require.ErrorAs(f, f.check(), &warning)
		require.Contains(f, warning, "has a schema")
		f.fails(check(&pubsubpb.Topic{
			SchemaSettings: &pubsubpb.SchemaSettings{Schema: avro.Name, Encoding: pubsubpb.Encoding_BINARY},
		}), tideline.NeedsOperator, "schema")
	}},
	{"an attribute over the limit is a bad change", []string{"pubsub"}, func(f *fixture) {
		change := insert(1, 1, user("a", "b"))
		change.Table = strings.Repeat("t", 1025)
		f.fails(f.try(change), tideline.BadChange, "1,024")
	}},
}
