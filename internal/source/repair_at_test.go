package source_test

import (
	"encoding/json"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/source"
)

func TestAPastRowIsReadWithTheColumnsThatItHadThen(t *testing.T) {
	ctx := t.Context()
	name, err := emulator.CreateDatabase(ctx, "past", schema.GoogleSQL,
		"CREATE TABLE t (id INT64, v INT64) PRIMARY KEY (id)", "CREATE CHANGE STREAM s FOR ALL")
	require.NoError(t, err)
	client, err := emulator.Client(ctx, name)
	require.NoError(t, err)
	defer client.Close()
	then, err := client.Apply(ctx, []*spanner.Mutation{spanner.Insert("t", []string{"id", "v"}, []any{1, 7})})
	require.NoError(t, err)
	_, err = client.Apply(ctx, []*spanner.Mutation{spanner.Delete("t", spanner.Key{1})})
	require.NoError(t, err)
	db, err := source.Open(ctx, tideline.Source{Database: name, Stream: "s"})
	require.NoError(t, err)
	defer db.Close()

	keys := []tideline.Key{
		{{Column: tideline.Column{Name: "id", Type: tideline.TypeInt64}, Value: json.RawMessage(`"1"`)}},
	}
	requireAsThen := func() {
		rows, err := db.ReadRowsAt(ctx, "t", keys, then)
		require.NoError(t, err)
		require.JSONEq(t, `{"v":"7"}`, string(rows[0].New))
		require.Equal(t, then.UTC(), rows[0].CommitTime)
	}
	requireAsThen()
	require.NoError(t, emulator.UpdateDDL(ctx, name, "ALTER TABLE t ADD COLUMN w INT64"))
	requireAsThen()
	_, err = db.ReadRowsAt(ctx, "t", keys, then.Add(-2*time.Hour))
	require.ErrorIs(t, err, sink.ErrTooOld)
}
