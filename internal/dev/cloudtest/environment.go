package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline/internal/spannerdb"
)

// Of the user's TEMPORAL_ and TIDELINE_ variables, only those that start like
// these are kept. The rest could choose a server or a task queue.
var (
	alwaysKept = []string{"TIDELINE_SECRET", spannerdb.EndpointVariable, "TIDELINE_LOG_"}
	// temporalSignIn is for a named namespace. A local server gets no credentials.
	temporalSignIn = []string{
		"TEMPORAL_API_KEY", "TEMPORAL_TLS", "TEMPORAL_GRPC_META_", "TEMPORAL_CLIENT_AUTHORITY",
		"TIDELINE_TEMPORAL_API_KEY_FILE",
	}
)

// detours send Google's clients to another address. The plan shows each that is
// set, so that nobody takes a run on an emulator for one on the service.
var detours = []string{
	spannerdb.EndpointVariable, "SPANNER_EMULATOR_HOST", "BIGQUERY_EMULATOR_HOST", "BIGQUERY_STORAGE_EMULATOR_HOST",
}

// forgetUnnamed removes from this process's environment, which the workers and
// the commands inherit, all that could lead them to what was not named.
func forgetUnnamed(named settings, emptyDir string) error {
	kept := alwaysKept
	if named.namespace != "" {
		kept = slices.Concat(alwaysKept, temporalSignIn)
	}
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if !hasAnyPrefix(name, "TEMPORAL_", "TIDELINE_") || hasAnyPrefix(name, kept...) {
			continue
		}
		if err := os.Unsetenv(name); err != nil {
			return err
		}
	}
	// Without the variable, Temporal's client reads the profile in the user's home.
	return os.Setenv("TEMPORAL_CONFIG_FILE", filepath.Join(emptyDir, "temporal.toml"))
}

func hasAnyPrefix(text string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}
