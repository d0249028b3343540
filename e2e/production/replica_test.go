package production_test

import (
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/schema"
)

func TestTheGuidesRolesAreEnoughForAVerifiedReplica(t *testing.T) {
	t.Parallel()
	for name, role := range map[string]string{"databaseReader": "", "fine-grained access": "tideline"} {
		t.Run(name, func(t *testing.T) {
			testbed.LongIf(t, role != "")
			t.Parallel()
			replicate(t, role)
		})
	}
}

// replicate takes a source from a snapshot to a verified replica, as a database role if one is given.
func replicate(t *testing.T, role string) {
	b := testbed.New(t, tideline.SequencingExpress)
	b.Settings.Source.Role, b.Settings.Source.Priority = role, "low"
	db := b.CreateSource(schema.GoogleSQL,
		"CREATE TABLE items (id INT64, n INT64) PRIMARY KEY (id)", "CREATE CHANGE STREAM changes FOR ALL")
	put := func(from, to, n int) time.Time {
		var rows []*spanner.Mutation
		for id := from; id < to; id++ {
			rows = append(rows, spanner.InsertOrUpdate("items", []string{"id", "n"}, []any{id, n}))
		}
		at, err := db.Apply(t.Context(), rows)
		require.NoError(t, err)
		return at
	}
	put(0, 200, 1)
	replica, err := b.Spanner.CreateDatabase(t.Context(), b.Name+"-replica", schema.GoogleSQL)
	require.NoError(t, err)
	b.Settings.Source.Start, b.Settings.Source.Snapshot = tideline.Moment{}, true
	b.Settings.Sink = tideline.SinkConfig{Type: "spanner", Database: replica}
	front := withoutAdminRights(b)
	if role != "" {
		front.Revoke(frontend.DatabaseReader)
		front.Grant(
			frontend.Binding{Principal: frontend.Principal, Role: frontend.FineGrainedAccessUser, Resource: b.Source},
			frontend.Binding{Principal: frontend.Principal, Role: frontend.DatabaseRoleUser, Resource: b.Source})
	}
	b.StartWorker()
	b.StartWorker()

	front.Grant(frontend.Binding{Principal: frontend.Principal, Role: frontend.DatabaseReader, Resource: replica})
	_, err = b.Tideline("check", b.File())
	require.ErrorContains(t, err, "lacks spanner.databases.write")
	front.Grant(frontend.Binding{Principal: frontend.Principal, Role: frontend.DatabaseUser, Resource: replica})
	succeed(b, "apply", b.File())
	require.Contains(t, succeed(b, "check", b.File()), "No check failed")
	b.UntilWatermarkPasses(put(150, 250, 2))
	require.Regexp(t, `\b250\b`, succeed(b, "verify", b.Name))
	succeed(b, "partitions", b.Name)
	succeed(b, "stop", b.Name)
	succeed(b, "delete", b.Name, "--yes")
	require.Empty(t, refusals(front))
	for _, read := range front.Requests("ExecuteSql", "ExecuteStreamingSql", "Read", "StreamingRead") {
		if read.Database == b.Source {
			require.Equal(t, spannerpb.RequestOptions_PRIORITY_LOW, read.Priority(), read.Message)
		}
	}
}
