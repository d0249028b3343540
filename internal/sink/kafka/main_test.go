package kafka

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// A source has tables, and no rows.
type source struct {
	sink.Source
	tables []schema.Table
	origin schema.Origin
}

func (s *source) Tables(context.Context) ([]schema.Table, error) { return s.tables, nil }
func (s *source) Origin(context.Context) (schema.Origin, error)  { return s.origin, nil }

// sourceOf takes each table as its name and then its columns, each as
// NAME:TYPE, with :K behind a key column, or :k behind a nullable one.
func sourceOf(tables ...string) *source {
	s := &source{origin: schema.Origin{
		Database: "projects/p/instances/i/databases/d", Stream: "Everything", Capture: "NEW_ROW",
		Watched: make(map[string][]string), NotNull: make(map[string][]string),
	}}
	for _, text := range tables {
		words := strings.Fields(text)
		table := schema.Table{Name: words[0]}
		for _, word := range words[1:] {
			parts := append(strings.Split(word, ":"), "")
			table.Columns = append(table.Columns, tideline.Column{Name: parts[0], Type: tideline.Type(parts[1])})
			s.origin.Watched[table.Name] = append(s.origin.Watched[table.Name], parts[0])
			if parts[2] != "" {
				table.PrimaryKey = append(table.PrimaryKey, parts[0])
			}
			if parts[2] == "K" {
				s.origin.NotNull[table.Name] = append(s.origin.NotNull[table.Name], parts[0])
			}
		}
		s.tables = append(s.tables, table)
	}
	return s
}

// change takes the key and the new values as JSON objects.
func (s *source) change(table string, op tideline.Op, key, values string) tideline.Change {
	t := s.tables[slices.IndexFunc(s.tables, func(t schema.Table) bool { return t.Name == table })]
	c := tideline.Change{
		ID: fmt.Sprint(table, op, key, len(values)), Table: table, Op: op, Columns: t.Columns,
		CommitTime: time.Date(2026, 12, 1, 9, 30, 0, 123456000, time.UTC),
	}
	for _, column := range t.KeyColumns() {
		value, _ := tideline.Values(key).Get(column.Name)
		c.Key = append(c.Key, tideline.KeyPart{Column: column, Value: value})
	}
	if op != tideline.Delete {
		c.New = tideline.Values(values)
	}
	return c
}

func startCluster(t testing.TB, options ...kfake.Opt) *kfake.Cluster {
	cluster, err := kfake.NewCluster(options...)
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	return cluster
}

// openSink also holds the settings to the rules of a pipeline file.
func openSink(t testing.TB, env sink.Env, config tideline.SinkConfig) *Sink {
	require.Empty(t, problemsOf(config))
	env.Pipeline = "shop"
	s, err := Open(t.Context(), env, config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

func problemsOf(config tideline.SinkConfig) (problems string) {
	Driver.Validate(sink.Problems{
		Fail:  func(field, cause string, args ...any) { problems += field + ": " + fmt.Sprintf(cause, args...) + "\n" },
		Entry: func(field, name string) string { return field + "." + name },
	}, config)
	return problems
}

// recordsIn returns all of a topic's records, each partition's in order.
func recordsIn(t *testing.T, cluster *kfake.Cluster, topic string) (records []*kgo.Record) {
	var n int64
	for _, partition := range cluster.PartitionInfos(topic) {
		n += partition.HighWatermark
	}
	consumer, err := kgo.NewClient(kgo.SeedBrokers(cluster.ListenAddrs()...),
		kgo.ConsumeTopics(topic), kgo.DisableClientMetrics())
	require.NoError(t, err)
	defer consumer.Close()
	for int64(len(records)) < n {
		fetches := consumer.PollFetches(t.Context())
		require.NoError(t, fetches.Err())
		records = append(records, fetches.Records()...)
	}
	return records
}

// refusal requires an error of the class whose hint has the words.
func refusal(t *testing.T, err error, class tideline.ErrorClass, words ...string) tideline.SinkError {
	t.Helper()
	var classed *tideline.SinkError
	require.ErrorAs(t, err, &classed)
	require.Equal(t, class, classed.Class, "%v", err)
	require.NotContains(t, classed.Hint, "s3cr3t")
	for _, word := range words {
		require.Contains(t, classed.Hint, word, "%v", err)
	}
	return *classed
}
