package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestABadSettingIsRefusedByName(t *testing.T) {
	for args, want := range map[string]string{
		"SPANNER_INSTANCE=main":                               `SPANNER_INSTANCE: "main" is not of the form projects/`,
		"SPANNER_INSTANCE=projects/p/instances/i/databases/d": "is not of the form",
		"BIGQUERY_DATSET=projects/p/datasets/d":               "did you mean BIGQUERY_DATASET?",
		"COLOUR=red":                                          "they are BIGQUERY_DATASET, ",
		"BIGQUERY_DATASET=p.d":                                "BIGQUERY_DATASET: ",
		"TEMPORAL_NAMESPACE=n":                                "name both",
		"TEMPORAL_ADDRESS=host:7233":                          "name both",
		"TEMPORAL_NAMESPACE=n TEMPORAL_ADDRESS=host":          "is not of the form HOST:PORT",
		"TEMPORAL_API_KEY=s3cr3t":                             "credentials come from the environment",
		"KAFKA_PASSWORD=s3cr3t":                               "credentials come from the environment",
		"KAFKA_BROKERS=host":                                  "KAFKA_BROKERS: ",
		"KAFKA_BROKERS=,":                                     "KAFKA_BROKERS: missing",
		"KAFKA_TLS=true":                                      "KAFKA_BROKERS: missing",
		"KAFKA_BROKERS=host:1 KAFKA_TLS=maybe":                "neither true nor false",
		"KAFKA_BROKERS=host:1 KAFKA_USERNAME=u":               "KAFKA_SASL: missing",
		"KAFKA_BROKERS=host:1 KAFKA_CA_SECRET=/s3cr3t":        "KAFKA_CA_SECRET: ",
		"PATIENCE=10":                                         "not a duration",
		"PATIENCE=0s":                                         "not a duration",
	} {
		_, err := parseSettings(strings.Fields("SPANNER_INSTANCE=projects/p/instances/i " + args))
		require.ErrorContains(t, err, want, args)
		require.NotContains(t, err.Error(), "s3cr3t")
	}
}

func TestOnlyANamedNamespaceGetsTheShellsCredentials(t *testing.T) {
	for namespace, key := range map[string]string{"": "", "named": "key"} {
		t.Setenv("TEMPORAL_API_KEY", "key")
		t.Setenv("TEMPORAL_PROFILE", "live")
		t.Setenv("TEMPORAL_CONFIG_FILE", "live.toml")
		require.NoError(t, forgetUnnamed(settings{namespace: namespace}, t.TempDir()))
		require.Equal(t, key, os.Getenv("TEMPORAL_API_KEY"))
		require.Empty(t, os.Getenv("TEMPORAL_PROFILE"))
		require.NotEqual(t, "live.toml", os.Getenv("TEMPORAL_CONFIG_FILE"))
	}
}

func TestTheManualNamesEverySetting(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/reference/test-cloud.md")
	require.NoError(t, err)
	_, err = parseSettings([]string{"COLOUR="})
	_, names, found := strings.Cut(err.Error(), "they are ")
	require.True(t, found)
	for name := range strings.SplitSeq(names, ", ") {
		require.Contains(t, string(manual), "`"+name+"`")
	}
}
