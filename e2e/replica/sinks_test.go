package replica_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"cloud.google.com/go/bigtable"
	"cloud.google.com/go/firestore"
	pubsub "cloud.google.com/go/pubsub/v2/apiv1"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// emulate starts an emulator for this process's clients and its children's.
// Only one test at a time may use each kind.
func emulate(t *testing.T, start func(context.Context) (*devstack.Emulator, error)) {
	emulator, err := start(t.Context())
	require.NoError(t, err)
	t.Cleanup(emulator.Stop)
	require.NoError(t, devstack.Setenv(emulator.Env()))
}

// An inbox returns what an event sink has got, once that is at least n changes.
type inbox func(n int) []tideline.Change

func parse(t *testing.T, data []byte) (c tideline.Change) {
	require.NoError(t, json.Unmarshal(data, &c))
	return c
}

func intoWebhook(s *shop) inbox { return func(int) []tideline.Change { return s.Sink.Changes() } }

func intoJSONL(s *shop) inbox {
	s.Settings.Sink = tideline.SinkConfig{Type: "jsonl", Path: "changes.jsonl"}
	return func(int) (changes []tideline.Change) {
		text, err := os.ReadFile(filepath.Join(s.Dir, s.Settings.Sink.Path))
		require.NoError(s.T, err)
		for line := range bytes.Lines(text) {
			changes = append(changes, parse(s.T, line))
		}
		return changes
	}
}

func intoPubSub(s *shop) inbox {
	t, ctx := s.T, s.T.Context()
	emulate(t, devstack.StartPubSub)
	topic, subscription := "projects/local/topics/shop", "projects/local/subscriptions/shop"
	s.Settings.Sink = tideline.SinkConfig{Type: "pubsub", Topic: topic, OrderingKeys: 2}
	topics, err := pubsub.NewTopicAdminClient(ctx)
	require.NoError(t, err)
	defer topics.Close()
	_, err = topics.CreateTopic(ctx, &pubsubpb.Topic{Name: topic})
	require.NoError(t, err)
	subscriber, err := pubsub.NewSubscriptionAdminClient(ctx)
	require.NoError(t, err)
	t.Cleanup(func() { _ = subscriber.Close() })
	_, err = subscriber.CreateSubscription(ctx,
		&pubsubpb.Subscription{Name: subscription, Topic: topic, EnableMessageOrdering: true, AckDeadlineSeconds: 600})
	require.NoError(t, err)
	return func(n int) (changes []tideline.Change) {
		ctx, cancel := context.WithTimeout(ctx, testbed.Patience)
		defer cancel()
		for len(changes) < n {
			pulled, err := subscriber.Pull(ctx, &pubsubpb.PullRequest{Subscription: subscription, MaxMessages: 1000})
			require.NoError(t, err)
			ack := &pubsubpb.AcknowledgeRequest{Subscription: subscription}
			for _, m := range pulled.GetReceivedMessages() {
				changes = append(changes, parse(t, m.GetMessage().GetData()))
				ack.AckIds = append(ack.AckIds, m.GetAckId())
			}
			if len(ack.AckIds) > 0 {
				require.NoError(t, subscriber.Acknowledge(ctx, ack))
			}
		}
		return changes
	}
}

// A target reaches a replica's items behind the pipeline's back.
type target struct {
	// name sets an item's name, and makes its row if there is none.
	name   func(id int, name string) error
	remove func(id int) error
	// names returns the name of every item, by id.
	names func() (map[string]string, error)
}

func intoPostgres(s *shop) target {
	ctx := s.T.Context()
	server, err := devstack.StartPostgres(ctx)
	require.NoError(s.T, err)
	s.T.Cleanup(server.Stop)
	s.Settings.Sink = tideline.SinkConfig{Type: "postgres", URL: server.URL}
	conn, err := pgx.Connect(ctx, server.URL)
	require.NoError(s.T, err)
	s.T.Cleanup(func() { _ = conn.Close(context.Background()) })
	return target{
		name: func(id int, name string) error {
			_, err := conn.Exec(ctx,
				"INSERT INTO items (id, name) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET name = $2", id, name)
			return err
		},
		remove: func(id int) error {
			_, err := conn.Exec(ctx, "DELETE FROM items WHERE id = $1", id)
			return err
		},
		names: func() (names map[string]string, err error) {
			err = conn.QueryRow(ctx, "SELECT json_object_agg(id, name) FROM items").Scan(&names)
			return names, err
		},
	}
}

func intoSpanner(s *shop) target {
	ctx := s.T.Context()
	database, err := s.Spanner.CreateDatabase(ctx, s.Name+"-target", schema.GoogleSQL)
	require.NoError(s.T, err)
	s.Settings.Sink = tideline.SinkConfig{Type: "spanner", Database: database}
	client, err := s.Spanner.Client(ctx, database)
	require.NoError(s.T, err)
	s.T.Cleanup(client.Close)
	apply := func(m *spanner.Mutation) error {
		_, err := client.Apply(ctx, []*spanner.Mutation{m})
		return err
	}
	return target{
		name: func(id int, name string) error {
			return apply(spanner.InsertOrUpdate("items", columns[:2], []any{id, name}))
		},
		remove: func(id int) error { return apply(spanner.Delete("items", spanner.Key{id})) },
		names: func() (map[string]string, error) {
			names := make(map[string]string)
			return names, client.Single().Read(ctx, "items", spanner.AllKeys(), columns[:2]).
				Do(func(row *spanner.Row) error {
					names[row.ColumnValue(0).GetStringValue()] = row.ColumnValue(1).GetStringValue()
					return nil
				})
		},
	}
}

func intoBigtable(s *shop) target {
	ctx := s.T.Context()
	emulate(s.T, devstack.StartBigtable)
	s.Settings.Sink = tideline.SinkConfig{Type: "bigtable", Table: "projects/local/instances/dev/tables/shop"}
	client, err := bigtable.NewClientWithConfig(ctx, "local", "dev",
		bigtable.ClientConfig{
			MetricsProvider:     bigtable.NoopMetricsProvider{},
			DisableDirectAccess: true,
			DisableSession:      true,
		})
	require.NoError(s.T, err)
	s.T.Cleanup(func() { _ = client.Close() })
	table := client.Open("shop")
	return target{
		name: func(id int, name string) error {
			m := bigtable.NewMutation()
			m.DeleteCellsInColumn("row", "name")
			m.Set("row", "name", bigtable.ServerTime, []byte(name))
			return table.Apply(ctx, fmt.Sprint("items#", id), m)
		},
		remove: func(id int) error {
			m := bigtable.NewMutation()
			m.DeleteRow()
			return table.Apply(ctx, fmt.Sprint("items#", id), m)
		},
		names: func() (map[string]string, error) {
			names := make(map[string]string)
			return names, table.ReadRows(ctx, bigtable.PrefixRange("items#"), func(row bigtable.Row) bool {
				names[strings.TrimPrefix(row.Key(), "items#")] = string(row["row"][0].Value)
				return true
			}, bigtable.RowFilter(bigtable.ColumnFilter("name")))
		},
	}
}

func intoFirestore(s *shop) target {
	ctx := s.T.Context()
	emulate(s.T, devstack.StartFirestore)
	s.Settings.Sink = tideline.SinkConfig{Type: "firestore", Database: "projects/local/databases/(default)"}
	client, err := firestore.NewClient(ctx, "local")
	require.NoError(s.T, err)
	s.T.Cleanup(func() { _ = client.Close() })
	items := client.Collection("items")
	return target{
		name: func(id int, name string) error {
			_, err := items.Doc(strconv.Itoa(id)).Set(ctx, map[string]string{"name": name}, firestore.MergeAll)
			return err
		},
		remove: func(id int) error {
			_, err := items.Doc(strconv.Itoa(id)).Delete(ctx)
			return err
		},
		names: func() (map[string]string, error) {
			documents, err := items.Documents(ctx).GetAll()
			names := make(map[string]string)
			for _, document := range documents {
				names[document.Ref.ID] = fmt.Sprint(document.Data()["name"])
			}
			return names, err
		},
	}
}

// requireSameNames compares the two sides without any of Tideline's code.
func (s *shop) requireSameNames(replica target) {
	s.T.Helper()
	want := make(map[string]string)
	for row, it := range s.contents() {
		if id, ok := strings.CutPrefix(row, "items/"); ok {
			want[id] = it.Name
		}
	}
	got, err := replica.names()
	require.NoError(s.T, err)
	require.Equal(s.T, want, got)
}
