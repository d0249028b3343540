// Package kafka adds the sink of type kafka to a program that embeds Tideline. Import it with a blank name.
package kafka

import (
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/kafka"
)

func init() { builtin.Link(kafka.Driver) }
