// Package postgres adds the sink of type postgres to a program that embeds Tideline. Import it with a blank name.
package postgres

import (
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/postgres"
)

func init() { builtin.Link(postgres.Driver) }
