package spanner

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/catalog"
)

// The emulator has no UUID type, so the conformance suite cannot show this.
func TestAStringGoesIntoAUUIDColumnOnlyAsItIsSpeltThere(t *testing.T) {
	const id = "0a1b2c3d-0000-4000-8000-00000000abcd"
	table := &catalog.Table{Name: "Users"}
	column := &catalog.Column{Name: "Ref", Type: string(tideline.TypeUUID)}
	cell := func(text string) replica.Cell {
		return replica.Cell{
			Column: tideline.Column{Name: "Ref", Type: tideline.TypeString},
			Value:  replica.FromText(tideline.TypeString, text),
		}
	}
	require.True(t, new(database).Accepts(column, tideline.TypeString))
	value, _, err := encode(table, column, cell(id))
	require.NoError(t, err)
	require.Equal(t, id, value.GetStringValue())
	for _, text := range []string{"none", strings.ToUpper(id)} {
		_, _, err = encode(table, column, cell(text))
		require.True(t, sink.IsBadChange(err), text)
	}
}
