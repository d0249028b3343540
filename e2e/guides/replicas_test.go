package guides_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
)

// postgres starts a server in the place of a guide's database.
func (g *guide) postgres(database string) *pgx.Conn {
	server, err := devstack.StartPostgres(g.T.Context())
	require.NoError(g.T, err)
	g.T.Cleanup(server.Stop)
	g.rename("postgres://tideline@db.example.com/"+database, server.URL)
	conn, err := pgx.Connect(g.T.Context(), server.URL)
	require.NoError(g.T, err)
	g.T.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func TestKeepAPostgresReplica(t *testing.T) {
	g := follow(t, "postgres-replica")
	replica := g.postgres("shop")
	g.save()
	require.Contains(t, g.run(), "compared 2 rows in 2 tables; no differences")

	paid, query := g.commit(set(1, "State", "PAID")), g.next("sql")
	g.Until("SQL says that the commit has arrived", func() bool {
		var through *time.Time
		return replica.QueryRow(t.Context(), query).Scan(&through) == nil && through != nil && through.After(paid)
	})
	require.Regexp(t, `(?s)Source .*PAID.*Replica .*PAID`, g.run())

	g.commit(set(1, "State", "SHIPPED"))
	require.Contains(t, g.run(), "Stopped shop")
	var state string
	require.NoError(t, replica.QueryRow(t.Context(), "SELECT state FROM orders").Scan(&state))
	require.Equal(t, "SHIPPED", state)
}

func TestLiveThroughMigrations(t *testing.T) {
	g := follow(t, "migrations")
	replica := g.postgres("analytics")
	g.save()
	g.run()
	g.tideline("wait", "analytics")
	g.migrate(g.next("sql"))
	g.commit(spanner.Insert("Refunds", []string{"Id"}, []any{1}))
	g.untilStatusSays("analytics", "Currency")
	require.Contains(t, g.run(), "compared 3 rows in 3 tables; no differences")
	var currency string
	require.NoError(t, replica.QueryRow(t.Context(), `SELECT "Currency" FROM "Orders"`).Scan(&currency))
	require.Equal(t, "EUR", currency)
}

func TestRestoreAReplica(t *testing.T) {
	g := follow(t, "restore")
	replica := g.postgres("reports")
	inEachTable := func(statement string) {
		for _, table := range []string{"Orders", "tideline_versions", "tideline_progress"} {
			_, err := replica.Exec(t.Context(), strings.ReplaceAll(statement, "NAME", table))
			require.NoError(t, err)
		}
	}
	g.save()
	g.run()
	g.untilStatusSays("reports", "Consistent +yes")
	inEachTable(`CREATE TABLE "NAME backup" AS TABLE "NAME"`)
	g.commit(order(2, "NEW"), spanner.Delete("Orders", spanner.Key{1}))
	g.tideline("wait", "reports")
	g.Until("the counter has grown", func() bool {
		var grown bool
		const query = `SELECT now.mark > old.mark + 1 FROM tideline_progress now, "tideline_progress backup" old`
		return replica.QueryRow(t.Context(), query).Scan(&grown) == nil && grown
	})
	inEachTable(`DELETE FROM "NAME"; INSERT INTO "NAME" TABLE "NAME backup"`)
	g.untilStatusSays("reports", "Owed")
	require.Contains(t, g.run(), "no differences")

	_, err := replica.Exec(t.Context(), `UPDATE "Orders" SET "State" = 'EDITED'`)
	require.NoError(t, err)
	require.Contains(t, g.run(), "1 repaired")
	g.run()
	g.tideline("wait", "reports")
	g.rename("10m ago", g.commit(order(3, "NEW")).Format(time.RFC3339Nano))
	g.tideline("wait", "reports")
	require.Contains(t, g.run(), "Rewound reports")
	require.Contains(t, g.tideline("verify", "reports"), "no differences")
}
