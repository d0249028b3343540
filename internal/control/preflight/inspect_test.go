package preflight

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/source"
)

func TestOnlyAReplicaIsWarnedOfAStreamThatLeavesChangesOut(t *testing.T) {
	into := func(sink string) tideline.Pipeline { return tideline.Pipeline{Sink: tideline.SinkConfig{Type: sink}} }
	filtered := source.Stream{Name: "changes", Omits: []string{"exclude_delete", "exclude_ttl_deletes"}}

	require.Empty(t, warnings(into("postgres"), source.Stream{Name: "changes"}))
	require.Empty(t, warnings(into("webhook"), filtered))
	got := warnings(into("postgres"), filtered)
	require.Len(t, got, 1)
	require.Contains(t, got[0], "changes leaves changes out (exclude_delete, exclude_ttl_deletes)")
}
