// Package bigtable adds the sink of type bigtable to a program that embeds Tideline. Import it with a blank name.
package bigtable

import (
	"github.com/tideline-cdc/tideline/internal/sink/bigtable"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
)

func init() { builtin.Link(bigtable.Driver) }
