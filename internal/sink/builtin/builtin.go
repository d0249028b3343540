// Package builtin opens the sinks that come with Tideline, by type.
package builtin

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/bigtable"
	"github.com/tideline-cdc/tideline/internal/sink/firestore"
	"github.com/tideline-cdc/tideline/internal/sink/jsonl"
	"github.com/tideline-cdc/tideline/internal/sink/postgres"
	"github.com/tideline-cdc/tideline/internal/sink/pubsub"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/spanner"
	"github.com/tideline-cdc/tideline/internal/sink/webhook"
)

// ErrUnknownType means that no built-in sink has the type.
var ErrUnknownType = errors.New("unknown sink type")

// Open opens the sink that config describes. It is also an [io.Closer] and a
// [sink.Checker].
func Open(ctx context.Context, env sink.Env, config tideline.SinkConfig) (tideline.Sink, error) {
	switch config.Type {
	case "jsonl":
		return opened(jsonl.Open(ctx, env, config))
	case "webhook":
		return opened(webhook.Open(ctx, env, config))
	case "pubsub":
		return opened(pubsub.Open(ctx, env, config))
	case "spanner":
		return opened(spanner.Open(ctx, env, config))
	case "postgres":
		return opened(postgres.Open(ctx, env, config))
	case "bigtable":
		return opened(bigtable.Open(ctx, env, config))
	case "firestore":
		return opened(firestore.Open(ctx, env, config))
	default:
		return nil, fmt.Errorf("%w %q", ErrUnknownType, config.Type)
	}
}

// opened keeps a nil pointer from becoming an interface that is not nil.
func opened(s tideline.Sink, err error) (tideline.Sink, error) {
	if err != nil {
		return nil, err
	}
	return s, nil
}

// IsTable reports whether sinks of the type are a [sink.Replica].
func IsTable(sinkType string) bool {
	return sinkType == "spanner" || sinkType == "postgres" || sinkType == "bigtable" || sinkType == "firestore"
}

// Destination identifies where a sink writes, and holds no secret. Settings
// that can change without moving the data, such as credentials, are left out.
func Destination(config tideline.SinkConfig) string {
	switch config.Type {
	case "jsonl":
		return "jsonl " + filepath.ToSlash(filepath.Clean(config.Path))
	case "webhook":
		return "webhook " + endpoint(config.URL)
	case "pubsub":
		return "pubsub " + config.Topic
	case "spanner", "firestore":
		return config.Type + " " + config.Database
	case "postgres":
		return "postgres " + postgres.Destination(config.URL)
	case "bigtable":
		return "bigtable " + config.Table
	default:
		return config.Type
	}
}

// endpoint drops a URL's query and hashes its path, as either can be a token.
func endpoint(text string) string {
	address, err := url.Parse(text)
	if err != nil {
		return ""
	}
	const shownBytes = 4
	digest := replica.DigestOf(strings.TrimPrefix(address.Path, "/"))
	return fmt.Sprintf("%s (path %s)", strings.ToLower(address.Host), hex.EncodeToString(digest[:shownBytes]))
}
