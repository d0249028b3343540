// Package bigquery adds the sink of type bigquery to a program that embeds Tideline. Import it with a blank name.
package bigquery

import (
	"github.com/tideline-cdc/tideline/internal/sink/bigquery"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
)

func init() { builtin.Link(bigquery.Driver) }
