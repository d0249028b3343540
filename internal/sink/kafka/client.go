package kafka

import (
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tideline-cdc/tideline"
)

// ClientOptions lets another client reach a sink's brokers, and sign in as the sink does.
func ClientOptions(config tideline.SinkConfig) ([]kgo.Opt, error) { return connector{config}.options() }
