// Package pubsub adds the sink of type pubsub to a program that embeds Tideline. Import it with a blank name.
package pubsub

import (
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/pubsub"
)

func init() { builtin.Link(pubsub.Driver) }
