// Package webhook adds the sink of type webhook to a program that embeds Tideline. Import it with a blank name.
package webhook

import (
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/webhook"
)

func init() { builtin.Link(webhook.Driver) }
