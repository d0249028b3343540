package catalog

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

// existing is a target in which every table exists. Real ones are in the
// conformance suite; this one lets a test skip time.
type existing struct {
	Database
	couplings []string
	describes int
}

func (e *existing) Describe(context.Context, string) (*Table, error) {
	e.describes++
	return &Table{Columns: []Column{{Name: "Id", Key: true}}, Couplings: e.couplings, ColumnName: Shorten}, nil
}

func (*existing) Accepts(*Column, tideline.Type) bool { return true }

func TestAConstraintAddedToATableInUseIsNoticed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		target := new(existing)
		tables := New(target, sink.Env{}, tideline.SinkConfig{})
		defer tables.Close()
		key := tideline.Key{
			{Column: tideline.Column{Name: "Id", Type: tideline.TypeInt64}, Value: json.RawMessage(`"1"`)},
		}
		rows, err := replica.Rules{}.Group([]tideline.Change{{Table: "T", Op: tideline.Delete, Key: key}})
		require.NoError(t, err)
		for range 3 {
			_, err = tables.Ready(t.Context(), rows)
			require.NoError(t, err)
		}
		require.Equal(t, 2, target.describes, "the table and the version table are each read once")

		target.couplings = []string{`unique index "late"`}
		time.Sleep(30 * time.Second)
		_, err = tables.Ready(t.Context(), rows)
		require.ErrorContains(t, err, `unique index "late"`)

		target.couplings = nil
		_, err = tables.Ready(t.Context(), rows)
		require.NoError(t, err, "delivery resumes as soon as the constraint is dropped")
	})
}

// batching is a target that starts with only the version table, and a source of many tables.
type batching struct {
	existing
	sink.Source
	tables  []schema.Table
	made    []string
	batches int
}

func (b *batching) Tables(context.Context) ([]schema.Table, error) { return b.tables, nil }

func (b *batching) Describe(ctx context.Context, name string) (*Table, error) {
	if name != schema.VersionsTable && !slices.Contains(b.made, name) {
		return nil, nil
	}
	return b.existing.Describe(ctx, name)
}

func (*batching) CheckCreate(context.Context, schema.Table) error { return nil }

func (b *batching) CreateAll(_ context.Context, tables []schema.Table) error {
	b.batches++
	for _, table := range tables {
		b.made = append(b.made, table.Name)
	}
	return nil
}

func TestManyTablesAreMadeInOneBatch(t *testing.T) {
	target := new(batching)
	for i := range 200 {
		target.tables = append(target.tables, schema.Table{
			Name:       fmt.Sprint("T", i),
			Columns:    []tideline.Column{{Name: "Id", Type: tideline.TypeInt64}},
			PrimaryKey: []string{"Id"},
		})
	}
	tables := New(target, sink.Env{Source: target}, tideline.SinkConfig{})
	defer tables.Close()
	require.NoError(t, tables.Prepare(t.Context()))
	require.Len(t, target.made, 200)
	require.Equal(t, 1, target.batches)
}
