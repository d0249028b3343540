// Package jsonl adds the sink of type jsonl to a program that embeds Tideline. Import it with a blank name.
package jsonl

import (
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/jsonl"
)

func init() { builtin.Link(jsonl.Driver) }
