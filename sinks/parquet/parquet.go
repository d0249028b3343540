// Package parquet adds the sink of type parquet to a program that embeds Tideline. Import it with a blank name.
package parquet

import (
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/parquet"
)

func init() { builtin.Link(parquet.Driver) }
