// Package builtin lists the sinks that come with Tideline.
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

// Types returns the types of the built-in sinks. Any other may be a user's own.
func Types() []string {
	types := make([]string, len(Drivers))
	for i, driver := range Drivers {
		types[i] = driver.Type
	}
	return types
}

// ByType returns the driver that has the type.
func ByType(sinkType string) (sink.Driver, bool) {
	if i := slices.Index(Types(), sinkType); i >= 0 {
		return Drivers[i], true
	}
	return sink.Driver{}, false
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
