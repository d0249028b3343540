package schema_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestFiltersIgnoreCaseAndExcludeWins(t *testing.T) {
	s := schema.Select(tideline.Source{
		Tables: tideline.Filter{
			Include: []string{"orders", "users", schema.VersionsTable},
			Exclude: []string{"USERS"},
		},
		Columns: map[string]tideline.Filter{"ORDERS": {Include: []string{"total"}}},
	})
	for table, want := range map[string]bool{
		"Orders":             true,
		"Users":              false,
		"Other":              false,
		"sales.Orders":       false,
		schema.VersionsTable: false,
	} {
		require.Equal(t, want, s.Table(table), table)
	}
	require.True(t, s.Column("Orders", "Total"))
	require.False(t, s.Column("Orders", "Card"))
	require.True(t, s.Column("Other", "Card"))
}

func TestKeyColumnsComeInTheTablesOrder(t *testing.T) {
	table := schema.Table{
		Columns:    []tideline.Column{{Name: "a"}, {Name: "v"}, {Name: "b"}},
		PrimaryKey: []string{"b", "a"},
	}
	require.Equal(t, []tideline.Column{{Name: "a"}, {Name: "b"}}, table.KeyColumns())
	require.Len(t, table.Columns, 3)
}

func TestAnUpdateOfOnlyExcludedColumnsIsNotKept(t *testing.T) {
	s := schema.Select(tideline.Source{Columns: map[string]tideline.Filter{"T": {Exclude: []string{"Card"}}}})
	update := func(values string, partial bool) tideline.Change {
		return tideline.Change{
			Table:   "T",
			Op:      tideline.Update,
			Partial: partial,
			New:     tideline.Values(values),
			Old:     tideline.Values(`{"Card":"0"}`),
			Columns: []tideline.Column{{Name: "Card"}, {Name: "Name"}},
		}
	}
	_, keep := s.Trim(update(`{"Card":"1"}`, true))
	require.False(t, keep)
	_, keep = s.Trim(update(`{"Card":"1"}`, false))
	require.True(t, keep, "a whole row says that the row exists")
	trimmed, keep := s.Trim(update(`{"Card":"1","Name":"a"}`, true))
	require.True(t, keep)
	require.JSONEq(t, `{"Name":"a"}`, string(trimmed.New))
	require.Nil(t, trimmed.Old)
}
