package source_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestAskingForEachTableInTurnDoesNotReadTheWholeSchemaEachTime(t *testing.T) {
	const count = 8
	ddl := []string{"CREATE CHANGE STREAM changes FOR ALL"}
	for i := range count {
		ddl = append(ddl, fmt.Sprintf("CREATE TABLE t%d (id INT64, c%[1]d BOOL) PRIMARY KEY (id)", i))
	}
	f := newFixture(t, schema.GoogleSQL, ddl...)
	var ofAnyColumns, ofAllColumns atomic.Int64
	f.simulate().Meddle(func(_ context.Context, _ string, request []byte) *simulator.Outage {
		if text := string(request); strings.Contains(text, "information_schema.columns") {
			ofAnyColumns.Add(1)
			if !strings.Contains(text, "table_name =") {
				ofAllColumns.Add(1)
			}
		}
		return nil
	})
	db := f.open(tideline.Source{Stream: "changes"})
	at, err := db.Now(t.Context())
	require.NoError(t, err)
	all, err := db.TablesAt(t.Context(), at, "")
	require.NoError(t, err)
	require.Len(t, all, count)
	askForEach := func(step time.Duration) {
		ofAnyColumns.Store(0)
		ofAllColumns.Store(0)
		for _, table := range all {
			at = at.Add(step)
			alone, err := db.TablesAt(t.Context(), at, table.Name)
			require.NoError(t, err)
			require.Equal(t, []schema.Table{table}, alone)
		}
	}

	askForEach(0)
	require.LessOrEqual(t, ofAnyColumns.Load(), int64(2), "at one time, as a snapshot asks")
	askForEach(time.Microsecond)
	require.Zero(t, ofAllColumns.Load(), "each at a time of its own, as repairs ask")
}
