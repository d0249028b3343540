// Package spanner adds the sink of type spanner to a program that embeds Tideline. Import it with a blank name.
package spanner

import (
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/spanner"
)

func init() { builtin.Link(spanner.Driver) }
