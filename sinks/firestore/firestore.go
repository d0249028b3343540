// Package firestore adds the sink of type firestore to a program that embeds Tideline. Import it with a blank name.
package firestore

import (
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/sink/firestore"
)

func init() { builtin.Link(firestore.Driver) }
