package source_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestLinksAreTheForeignKeysAndInterleavings(t *testing.T) {
	for dialect, ddl := range map[schema.Dialect][]string{
		schema.GoogleSQL: {
			"CREATE TABLE users (id INT64, boss INT64, " +
				"CONSTRAINT led FOREIGN KEY (boss) REFERENCES users (id)) PRIMARY KEY (id)",
			"CREATE SCHEMA sales",
			"CREATE TABLE sales.items (id INT64) PRIMARY KEY (id)",
			"CREATE TABLE sales.parts (id INT64, n INT64) PRIMARY KEY (id, " +
				"n), INTERLEAVE IN PARENT sales.items ON DELETE CASCADE",
			`CREATE TABLE sales.carts (id INT64, item INT64,
				CONSTRAINT holds FOREIGN KEY (item) REFERENCES sales.items (id) ON DELETE CASCADE)
				PRIMARY KEY (id)`,
		},
		schema.PostgreSQL: {
			"CREATE TABLE users (id bigint PRIMARY KEY, boss bigint, " +
				"CONSTRAINT led FOREIGN KEY (boss) REFERENCES users (id))",
			"CREATE SCHEMA sales",
			"CREATE TABLE sales.items (id bigint PRIMARY KEY)",
			"CREATE TABLE sales.parts (id bigint, n bigint, PRIMARY KEY (id, " +
				"n)) INTERLEAVE IN PARENT sales.items ON DELETE CASCADE",
			`CREATE TABLE sales.carts (id bigint PRIMARY KEY, item bigint,
				CONSTRAINT holds FOREIGN KEY (item) REFERENCES sales.items (id) ON DELETE CASCADE)`,
		},
	} {
		t.Run(string(dialect), func(t *testing.T) {
			links, err := newFixture(t, dialect, ddl...).open(tideline.Source{}).Links(t.Context())
			require.NoError(t, err)
			id := []string{"id"}
			require.ElementsMatch(t, []schema.Link{
				{Name: "led", Child: "users", Columns: []string{"boss"}, Parent: "users", ParentColumns: id},
				{
					Name:          "holds",
					Child:         "sales.carts",
					Columns:       []string{"item"},
					Parent:        "sales.items",
					ParentColumns: id,
					Cascades:      true,
				},
				{Child: "sales.parts", Columns: id, Parent: "sales.items", ParentColumns: id, Cascades: true},
			}, links)
		})
	}
}
