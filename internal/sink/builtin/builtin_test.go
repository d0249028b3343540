package builtin_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/temporal"
	_ "github.com/tideline-cdc/tideline/sinks"
)

func TestAnUnknownTypeIsLeftToTheCaller(t *testing.T) {
	config := tideline.SinkConfig{Type: "mine", Options: map[string]string{"password": "hunter2"}}
	_, err := builtin.Open(t.Context(), sink.Env{}, temporal.Connection{}, config)
	require.ErrorIs(t, err, builtin.ErrUnknownType)
	require.False(t, builtin.IsTable(config.Type))
	require.Equal(t, "mine", builtin.Destination(config))
}

// Each of these is refused before a client is made.
func TestBadSettingsAreNamedWithoutSecrets(t *testing.T) {
	for _, variable := range []string{"SPANNER", "BIGTABLE", "FIRESTORE", "PUBSUB"} {
		t.Setenv(variable+"_EMULATOR_HOST", "127.0.0.1:0")
	}
	const topic, database = "projects/p/topics/t", "postgres://u@127.0.0.1/d"
	for hint, config := range map[string]tideline.SinkConfig{
		"instances/I/databases/D": {Type: "spanner", Database: "projects/p/databases/d"},
		"projects/P/databases/D":  {Type: "firestore", Database: "projects/p/databases/"},
		"sink.rename": {
			Type:     "firestore",
			Database: "projects/p/databases/d",
			Rename:   map[string]string{"a": "tideline_versions"},
		},
		"sink.table":            {Type: "bigtable"},
		"sink.topic":            {Type: "pubsub", Topic: "t"},
		"sink.orderingKeys":     {Type: "pubsub", Topic: topic, OrderingKeys: -1},
		"sink.endpoint":         {Type: "pubsub", Topic: topic, Endpoint: "127.0.0.1:443"},
		"postgres://USER":       {Type: "postgres", URL: "host=127.0.0.1 password=hunter2"},
		"holds a password":      {Type: "postgres", URL: "postgres://u:hunter2@127.0.0.1/d"},
		"sink.passwordSecret":   {Type: "postgres", URL: database + "?password=hunter2"},
		"passfile":              {Type: "postgres", URL: database + "?passfile=x"},
		"TIDELINE_SECRET_UNSET": {Type: "postgres", URL: database, PasswordSecret: "unset"},
	} {
		opened, err := builtin.Open(t.Context(), sink.Env{}, temporal.Connection{}, config)
		require.True(t, opened == nil, hint)
		require.Equal(t, tideline.NeedsOperator, sink.Classify(err).Class, hint)
		require.Contains(t, sink.Classify(err).Hint, hint)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestADestinationChangesOnlyWhenTheDataWouldMove(t *testing.T) {
	groups := [][]tideline.SinkConfig{
		{
			{Type: "postgres", URL: "postgres://a:hunter2@db/shop"},
			{Type: "postgres", URL: "postgresql://b@DB:5432/shop?sslmode=require"},
		},
		{{Type: "postgres", URL: "postgres://a@db/other"}},
		{{Type: "postgres", URL: "postgres://a@db/shop?search_path=other"}},
		{
			{Type: "webhook", URL: "https://h/hunter2?token=hunter2"},
			{Type: "webhook", URL: "https://h/hunter2?token=new"},
		},
		{{Type: "webhook", URL: "https://h/other"}},
		{{Type: "jsonl", Path: "./a.jsonl"}, {Type: "jsonl", Path: "a.jsonl"}},
		{{Type: "spanner", Database: "d"}, {Type: "spanner", Database: "d", FixedSchema: true}},
		{{Type: "firestore", Database: "d"}},
		{{Type: "bigtable", Table: "a"}}, {{Type: "bigtable", Table: "b"}},
		{{Type: "pubsub", Topic: "a"}}, {{Type: "pubsub", Topic: "b"}},
	}
	seen := make(map[string]bool)
	for _, group := range groups {
		destination := builtin.Destination(group[0])
		require.NotContains(t, destination, "hunter2")
		require.NotContains(t, seen, destination)
		seen[destination] = true
		for _, config := range group[1:] {
			require.Equal(t, destination, builtin.Destination(config))
		}
	}
}
