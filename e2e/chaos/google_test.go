package chaos_test

import (
	"context"
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"

	"cloud.google.com/go/bigtable"
	"cloud.google.com/go/bigtable/apiv2/bigtablepb"
	"cloud.google.com/go/firestore"
	"cloud.google.com/go/firestore/apiv1/firestorepb"
	pubsub "cloud.google.com/go/pubsub/v2/apiv1"
	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/schema"
)

// decode fills in a request that a meddler has seen.
func decode[M proto.Message](r *run, request []byte, message M) M {
	assert.NoError(r.T, proto.Unmarshal(request, message))
	return message
}

func openSpanner(r *run) target {
	dialect, tables := r.plan.dialect(), r.plan.tables()
	workload := r.plan.workload
	workload.Backlog = 0
	workload.Live = 0
	workload.Reshapes = 0 // the sink adds the later columns
	shape, err := simulator.Generate(workload)
	require.NoError(r.T, err)
	name, err := r.Spanner.CreateDatabase(r.T.Context(), r.Name+"-target", dialect, shape.DDL()[:len(tables)]...)
	require.NoError(r.T, err)
	db, err := r.Spanner.Client(r.T.Context(), name)
	require.NoError(r.T, err)
	r.T.Cleanup(db.Close)
	r.Settings.Sink = tideline.SinkConfig{Type: "spanner", Database: name}

	s := &sampledReplica{
		readRows: func() (audit.Rows, error) { return audit.ReadSpanner(context.Background(), db, tables...) },
		removeRow: func(row rowName) error {
			_, err := db.Apply(context.Background(),
				[]*spanner.Mutation{spanner.Delete(row.table, spanner.Key{row.id})})
			return err
		},
	}
	r.Simulator.Meddle(s.meddler("Commit", func(request []byte) (rows []rowName) {
		for _, m := range decode(r, request, &spannerpb.CommitRequest{}).GetMutations() {
			rows = append(rows, rowsOfMutation(m)...)
		}
		return slices.DeleteFunc(rows, func(row rowName) bool { return !slices.Contains(tables, row.table) })
	}))
	return s
}

func rowsOfMutation(m *spannerpb.Mutation) (rows []rowName) {
	for _, key := range m.GetDelete().GetKeySet().GetKeys() {
		rows = append(rows, rowName{m.GetDelete().GetTable(), key.GetValues()[0].GetStringValue()})
	}
	for _, write := range []*spannerpb.Mutation_Write{
		m.GetInsert(), m.GetUpdate(), m.GetInsertOrUpdate(), m.GetReplace(),
	} {
		if id := slices.Index(write.GetColumns(), "id"); id >= 0 {
			for _, values := range write.GetValues() {
				rows = append(rows, rowName{write.GetTable(), values.GetValues()[id].GetStringValue()})
			}
		}
	}
	return rows
}

func (p plan) dialect() schema.Dialect {
	if p.workload.Dialect == simulator.PostgreSQL {
		return schema.PostgreSQL
	}
	return schema.GoogleSQL
}

func openBigtable(r *run) target {
	s := &sampledReplica{}
	emulator := r.emulate(devstack.StartBigtable, s.meddler("CheckAndMutateRow", func(request []byte) []rowName {
		table, id, isRow := strings.Cut(
			string(decode(r, request, &bigtablepb.CheckAndMutateRowRequest{}).GetRowKey()), "#")
		if isRow {
			return []rowName{{table, id}}
		}
		return nil
	}))
	r.Settings.Sink = tideline.SinkConfig{Type: "bigtable", Table: "projects/local/instances/dev/tables/replica"}
	config := bigtable.ClientConfig{
		MetricsProvider:     bigtable.NoopMetricsProvider{},
		DisableDirectAccess: true,
		DisableSession:      true,
	}
	client, err := bigtable.NewClientWithConfig(context.Background(),
		"local", "dev", config, emulator.ClientOptions()...)
	require.NoError(r.T, err)
	r.T.Cleanup(func() { _ = client.Close() })
	table := client.Open("replica")

	s.readRows = func() (audit.Rows, error) {
		rows := audit.Rows{}
		err := table.ReadRows(context.Background(), bigtable.InfiniteRange(""), func(stored bigtable.Row) bool {
			row := simulator.Row{}
			for _, cell := range stored["row"] {
				row[strings.TrimPrefix(cell.Column, "row:")] = string(cell.Value)
			}
			delete(row, "") // marks a row that has only NULLs
			name, _, _ := strings.Cut(stored.Key(), "#")
			rows.Add(name, row)
			return true
		}, bigtable.RowFilter(bigtable.ChainFilters(bigtable.FamilyFilter("row"), bigtable.LatestNFilter(1))))
		if status.Code(err) == codes.NotFound { // the sink has yet to make the table
			err = nil
		}
		return rows, err
	}
	s.removeRow = func(row rowName) error {
		m := bigtable.NewMutation()
		m.DeleteCellsInFamily("row")
		return table.Apply(context.Background(), row.table+"#"+row.id, m)
	}
	return s
}

func openFirestore(r *run) target {
	s := &sampledReplica{}
	emulator := r.emulate(devstack.StartFirestore, s.meddler("Commit", func(request []byte) (rows []rowName) {
		for _, write := range decode(r, request, &firestorepb.CommitRequest{}).GetWrites() {
			collection, id := path.Split(write.GetUpdate().GetName() + write.GetDelete())
			if table := path.Base(collection); slices.Contains(r.plan.tables(), table) {
				rows = append(rows, rowName{table, id})
			}
		}
		return rows
	}))
	r.Settings.Sink = tideline.SinkConfig{Type: "firestore", Database: "projects/local/databases/(default)"}
	client, err := firestore.NewClient(context.Background(), "local", emulator.ClientOptions()...)
	require.NoError(r.T, err)
	r.T.Cleanup(func() { _ = client.Close() })

	s.readRows = func() (audit.Rows, error) {
		rows := audit.Rows{}
		for _, table := range r.plan.tables() {
			documents, err := client.Collection(table).Documents(context.Background()).GetAll()
			if err != nil {
				return nil, err
			}
			for _, document := range documents {
				row := simulator.Row(document.Data())
				for name, value := range row {
					if n, isNumber := value.(int64); isNumber {
						row[name] = strconv.FormatInt(n, 10)
					}
				}
				rows.Add(table, row)
			}
		}
		return rows, nil
	}
	s.removeRow = func(row rowName) error {
		_, err := client.Collection(row.table).Doc(row.id).Delete(context.Background())
		return err
	}
	return s
}

// A subscription is pulled dry whenever its contents are asked for.
type subscription struct {
	temper
	inbox
	pulling sync.Mutex
	client  *pubsub.SubscriptionAdminClient
}

const topicName, subscriptionName = "projects/local/topics/changes", "projects/local/subscriptions/changes"

func openPubSub(r *run) target {
	s, ctx := &subscription{}, context.Background()
	emulator := r.emulate(devstack.StartPubSub, s.meddler("Publish", func(request []byte) (rows []rowName) {
		for _, message := range decode(r, request, &pubsubpb.PublishRequest{}).GetMessages() {
			var c tideline.Change
			if assert.NoError(r.T, json.Unmarshal(message.GetData(), &c)) {
				rows = append(rows, nameOf(c))
			}
		}
		return rows
	}))
	r.Settings.Sink = tideline.SinkConfig{Type: "pubsub", Topic: topicName, OrderingKeys: 4}
	topics, err := pubsub.NewTopicAdminClient(ctx, emulator.ClientOptions()...)
	require.NoError(r.T, err)
	defer topics.Close()
	_, err = topics.CreateTopic(ctx, &pubsubpb.Topic{Name: topicName})
	require.NoError(r.T, err)
	s.client, err = pubsub.NewSubscriptionAdminClient(ctx, emulator.ClientOptions()...)
	require.NoError(r.T, err)
	r.T.Cleanup(func() { _ = s.client.Close() })
	_, err = s.client.CreateSubscription(ctx, &pubsubpb.Subscription{
		Name:                  subscriptionName,
		Topic:                 topicName,
		EnableMessageOrdering: true,
		AckDeadlineSeconds:    600,
	})
	require.NoError(r.T, err)
	return s
}

func (s *subscription) contents() (contents, error) {
	s.pulling.Lock()
	defer s.pulling.Unlock()
	for ctx := context.Background(); ; {
		// On the emulator, an empty answer does mean that nothing is left
		pulled, err := s.client.Pull(ctx,
			&pubsubpb.PullRequest{Subscription: subscriptionName, MaxMessages: 1000, ReturnImmediately: true})
		if err != nil {
			return nil, err
		}
		if len(pulled.GetReceivedMessages()) == 0 {
			return s.inbox.contents()
		}
		changes := make([]tideline.Change, len(pulled.GetReceivedMessages()))
		ack := &pubsubpb.AcknowledgeRequest{Subscription: subscriptionName}
		for i, m := range pulled.GetReceivedMessages() {
			if err := json.Unmarshal(m.GetMessage().GetData(), &changes[i]); err != nil {
				return nil, fmt.Errorf("message %s: %w", m.GetMessage().GetMessageId(), err)
			}
			ack.AckIds = append(ack.AckIds, m.GetAckId())
		}
		s.take(changes)
		if err := s.client.Acknowledge(ctx, ack); err != nil {
			return nil, err
		}
	}
}
