package source_test

import (
	"testing"

	"cloud.google.com/go/spanner"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestAFilterOnANumericLetsNoNeighbouringTenantThrough(t *testing.T) {
	t.Parallel()
	for dialect, alter := range map[schema.Dialect]string{
		schema.GoogleSQL:  "ALTER TABLE Orders ADD COLUMN Tenant NUMERIC",
		schema.PostgreSQL: `ALTER TABLE "Orders" ADD COLUMN "Tenant" numeric`,
	} {
		t.Run(string(dialect), func(t *testing.T) {
			t.Parallel()
			testbed.LongIf(t, dialect == schema.PostgreSQL)
			b := newBed(t, tideline.SequencingExpress, dialect, wholeRows, "Orders")
			b.ddl(alter)
			replica := b.intoSpanner()
			order := func(id int, tenant string) *spanner.Mutation {
				return spanner.Insert("Orders", []string{"Id", "Tenant"}, []any{id, tenant})
			}
			const own, other = "9007199254740993", "9007199254740992"
			config := &b.Settings.Source
			config.Where = map[string]string{"Orders": "row.Tenant == " + own + ".0 || row.Tenant in [" + own + "]"}
			config.Snapshot = true
			config.Start.Time = b.apply(order(1, own), order(2, other))
			b.StartWorker()
			b.Start()
			b.UntilWatermarkPasses(b.apply(order(3, own), order(4, other)))
			require.Equal(t, [][]string{{"1"}, {"3"}}, b.query(replica, "SELECT Id FROM Orders ORDER BY Id"))
			b.must("verify", b.Name)
		})
	}
}
