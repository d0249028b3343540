package source_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// simulate has the sources that are opened from now on go through a simulator.
func (f *fixture) simulate() *simulator.Server {
	server, err := simulator.Start(simulator.Options{Upstream: emulator.Addr})
	require.NoError(f, err)
	f.Cleanup(server.Stop)
	f.Setenv("SPANNER_EMULATOR_HOST", server.Addr)
	return server
}

func TestEveryReadHasThePipelinesPriority(t *testing.T) {
	f := newFixture(t, schema.GoogleSQL, shop[schema.GoogleSQL]...)
	at := f.apply(order("eu", 1, 5))
	var mu sync.Mutex
	priorities := make(map[string]bool)
	f.simulate().Meddle(func(_ context.Context, method string, request []byte) *simulator.Outage {
		var read interface {
			proto.Message
			GetRequestOptions() *spannerpb.RequestOptions
		}
		switch method {
		case "ExecuteSql", "ExecuteStreamingSql":
			read = new(spannerpb.ExecuteSqlRequest)
		case "Read", "StreamingRead":
			read = new(spannerpb.ReadRequest)
		default:
			return nil
		}
		assert.NoError(t, proto.Unmarshal(request, read))
		mu.Lock()
		defer mu.Unlock()
		priorities[method+" "+read.GetRequestOptions().GetPriority().String()] = true
		return nil
	})

	ctx := t.Context()
	db := f.open(tideline.Source{Stream: "Everything", Priority: tideline.PriorityLow})
	_, err := db.Origin(ctx)
	require.NoError(t, err)
	_, err = db.Now(ctx)
	require.NoError(t, err)
	_, err = db.Count(ctx, "orders")
	require.NoError(t, err)
	orders := f.table(db, "orders")
	_, err = db.ReadRows(ctx, "orders", []tideline.Key{key(orders, `"1"`, `"eu"`)})
	require.NoError(t, err)
	chunks, err := db.Chunks(ctx, orders, at)
	require.NoError(t, err)
	require.NoError(t, db.ReadChunk(ctx, chunks[0], func(rowcodec.Change) error { return nil }))

	mu.Lock()
	defer mu.Unlock()
	require.Equal(t,
		map[string]bool{"ExecuteStreamingSql PRIORITY_LOW": true, "StreamingRead PRIORITY_LOW": true}, priorities)
}

func TestNothingGoesByASchemaThatIsPartlyHidden(t *testing.T) {
	grants := map[schema.Dialect]string{
		schema.GoogleSQL:  "GRANT ROLE spanner_info_reader TO ROLE cdc",
		schema.PostgreSQL: `GRANT spanner_info_reader TO "cdc"`,
	}
	inBothDialects(t, func(f *fixture) {
		server := f.simulate()
		db := f.open(tideline.Source{Stream: "Everything", Role: "cdc"})
		require.NoError(f, db.CheckRole(f.Context()), "the emulator hides nothing")

		inStaff := simulator.Membership{Role: "staff", Grantee: "cdc"}
		server.SetMemberships(f.name, inStaff, simulator.Membership{Role: "spanner_info_reader", Grantee: "other"})
		_, err := db.TablesAt(f.Context(), time.Time{}, "")
		require.ErrorContains(f, err, grants[f.dialect])

		server.SetMemberships(f.name, simulator.Membership{Role: "spanner_info_reader", Grantee: "staff"}, inStaff)
		f.table(db, "orders")
	})
}
