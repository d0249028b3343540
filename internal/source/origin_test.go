package source_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

// Debezium orders a key's fields by the number of these.
func TestTheWatchedColumnsOfAWholeTableIncludeGeneratedOnes(t *testing.T) {
	inBothDialects(t, func(f *fixture) {
		for stream, want := range map[string][]string{
			"Everything": {"id", "region", "total", "group", "twice"},
			"listed":     {"id", "region", "total"},
		} {
			origin, err := f.open(tideline.Source{Stream: stream}).Origin(f.Context())
			require.NoError(f, err)
			require.Equal(f, want, origin.Watched["orders"], stream)
		}
	})
}
