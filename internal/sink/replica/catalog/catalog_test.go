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

func (*batching) Renames(context.Context) []schema.Rename { return nil }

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

// oneByOne is a target that makes a table at a time, and a source that counts the reads of its schema.
type oneByOne struct {
	existing
	sink.Source
	tables []schema.Table
	made   map[string]schema.Table
	reads  int
}

var id = tideline.Column{Name: "Id", Type: tideline.TypeInt64}

func newOneByOne(tables int) *oneByOne {
	o := &oneByOne{made: map[string]schema.Table{schema.VersionsTable: {}}}
	for i := range tables {
		o.tables = append(o.tables,
			schema.Table{Name: fmt.Sprint("T", i), Columns: []tideline.Column{id}, PrimaryKey: []string{id.Name}})
	}
	return o
}

func (*oneByOne) Renames(context.Context) []schema.Rename { return nil }

func (o *oneByOne) Tables(context.Context) ([]schema.Table, error) {
	o.reads++
	return slices.Clone(o.tables), nil
}

func (o *oneByOne) Describe(ctx context.Context, name string) (*Table, error) {
	if _, made := o.made[name]; !made {
		return nil, nil
	}
	return o.existing.Describe(ctx, name)
}

func (o *oneByOne) Create(_ context.Context, table schema.Table) error {
	o.made[table.Name] = table
	return nil
}

func deleteFrom(t *testing.T, tables *Catalog, name string) {
	key := tideline.Key{{Column: id, Value: json.RawMessage(`"1"`)}}
	rows, err := replica.Rules{}.Group([]tideline.Change{{Table: name, Op: tideline.Delete, Key: key}})
	require.NoError(t, err)
	_, err = tables.Ready(t.Context(), rows)
	require.NoError(t, err)
}

func TestManyTablesAreMadeFromOneReadOfTheSourcesSchema(t *testing.T) {
	for name, makeAll := range map[string]func(*testing.T, *Catalog, *oneByOne){
		"for a snapshot": func(t *testing.T, tables *Catalog, _ *oneByOne) {
			require.NoError(t, tables.Prepare(t.Context()))
		},
		"as their changes come": func(t *testing.T, tables *Catalog, target *oneByOne) {
			for _, table := range target.tables {
				deleteFrom(t, tables, table.Name)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			target := newOneByOne(200)
			tables := New(target, sink.Env{Source: target}, tideline.SinkConfig{})
			defer tables.Close()
			makeAll(t, tables, target)
			require.Len(t, target.made, 1+200)
			require.Equal(t, 1, target.reads)
		})
	}
}

func TestATableIsNotMadeFromAReadOfTheSchemaThatLacksItOrIsOld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		target := newOneByOne(2)
		tables := New(target, sink.Env{Source: target}, tideline.SinkConfig{})
		defer tables.Close()
		deleteFrom(t, tables, "T0")
		wider := []tideline.Column{id, {Name: "Added", Type: tideline.TypeString}}

		target.tables = append(target.tables, schema.Table{Name: "New", Columns: wider, PrimaryKey: []string{id.Name}})
		deleteFrom(t, tables, "New")
		require.Equal(t, wider, target.made["New"].Columns)

		target.tables[1].Columns = wider
		time.Sleep(maxAge)
		deleteFrom(t, tables, "T1")
		require.Equal(t, wider, target.made["T1"].Columns)
	})
}
