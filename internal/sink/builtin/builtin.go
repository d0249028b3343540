// Package builtin knows the sinks that come with Tideline. A program has those whose
// packages under sinks/ it imports.
package builtin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/naming"
	"github.com/tideline-cdc/tideline/internal/sink/temporal"
)

// ErrUnknownType means that no built-in sink has the type.
var ErrUnknownType = errors.New("unknown sink type")

// types are in the order in which messages and pipeline.schema.json list them.
var types = []string{
	"jsonl", "webhook", "spanner", "postgres", "bigtable", "firestore", "pubsub", "temporal", "kafka", "bigquery",
	"parquet",
}

// linked is written only while packages are initialized.
var linked = make(map[string]sink.Driver)

// Link adds a sink to the program. It is for an init function.
func Link(driver sink.Driver) { linked[driver.Type] = driver }

// Types returns the types of the built-in sinks, linked or not. Any other may be a user's own.
func Types() []string { return slices.Clone(types) }

// ByType returns the driver that has the type.
func ByType(sinkType string) (sink.Driver, bool) {
	driver, ok := linked[sinkType]
	return driver, ok
}

// RequireLinked refuses a built-in type that the program lacks, which would pass for a user's own.
func RequireLinked(sinkType string) error {
	if _, ok := linked[sinkType]; ok || !slices.Contains(types, sinkType) {
		return nil
	}
	return sink.NeedsOperator(nil, "this program lacks the %[1]s sink; "+
		`add import _ "github.com/tideline-cdc/tideline/sinks/%[1]s"`, sinkType)
}

// Open opens the sink that config describes. Only the temporal sink needs the connection.
func Open(
	ctx context.Context, env sink.Env, connection temporal.Connection, config tideline.SinkConfig,
) (tideline.Sink, error) {
	driver, ok := ByType(config.Type)
	if !ok {
		return nil, fmt.Errorf("%w %q", ErrUnknownType, config.Type)
	}
	if driver.Type == temporal.Driver.Type {
		driver.Open = sink.Opener(connection.Open)
	}
	return naming.Open(ctx, env, config, driver.Open)
}

// IsTable reports whether sinks of the type are a [sink.Replica].
func IsTable(sinkType string) bool {
	driver, _ := ByType(sinkType)
	return driver.Replica
}

// KeepsRows is [sink.Driver.KeepsRows].
func KeepsRows(config tideline.SinkConfig) bool {
	driver, _ := ByType(config.Type)
	return driver.KeepsRows(config)
}

// Destination is [sink.Driver.Destination], or the type of a user's own sink.
func Destination(config tideline.SinkConfig) string {
	if driver, ok := ByType(config.Type); ok {
		return driver.Destination(config)
	}
	return config.Type
}
