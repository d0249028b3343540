package production_test

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// withoutAdminRights has an administrator create the metadata database, as the guide allows.
func withoutAdminRights(b *testbed.Bed) *frontend.Server {
	b.T.Helper()
	_, err := b.Spanner.CreateDatabase(b.T.Context(), filepath.Base(b.Metadata), schema.GoogleSQL, metadata.DDL()...)
	require.NoError(b.T, err)
	front := b.ThroughFrontEnd()
	front.Revoke(frontend.DatabaseAdmin)
	return front
}

func TestTailNeedsOnlyToReadTheSource(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, "")
	timeline, _ := simulate(b, simulator.Workload{Backlog: 20, Reshapes: 2})
	front := b.ThroughFrontEnd()
	front.Revoke(frontend.DatabaseAdmin, frontend.DatabaseUser, frontend.SchemaWatcher)
	key, err := front.NewKey(frontend.Principal)
	require.NoError(t, err)
	start, end := rfc3339(timeline.At(0)), rfc3339(timeline.Last())
	tail := []string{"tail", b.Source, "changes", "--json", "--start", start, "--end", end}

	output, err := b.TidelineWith([]string{key}, tail...)
	require.NoError(t, err)
	require.Equal(t, timeline.Count(), strings.Count(string(output), "\n"))
	require.Empty(t, refusals(front))
	issued, _ := front.Tokens()
	require.Zero(t, issued, "with a service account's key, Google's clients sign their own tokens")

	front.Revoke(frontend.DatabaseReader)
	_, err = b.Tideline(tail...)
	require.ErrorContains(t, err, "no access to "+b.Source)
}

func TestAMissingRoleIsNamedAndReadingResumesOnceItIsGranted(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	timeline, stream := simulate(b, simulator.Workload{Backlog: 40})
	release := stream.Hold(simulator.AnyPartition, timeline.At(30))
	front := withoutAdminRights(b)
	b.StartWorker()

	for role, setting := range map[frontend.Role]string{
		frontend.DatabaseReader: "source.database", frontend.DatabaseUser: "metadata.database",
	} {
		front.Revoke(role)
		for _, command := range []string{"check", "start"} {
			_, err := b.Tideline(command, b.File())
			require.ErrorContains(t, err, setting+": no access to", command)
		}
		front.Grant(frontend.Guide(b.Source, b.Metadata)...)
		front.Revoke(frontend.DatabaseAdmin)
	}

	succeed(b, "start", b.File())
	b.Until("changes arrive", func() bool { return len(b.Sink.Changes()) > 0 })
	front.Revoke(frontend.DatabaseReader)
	front.GoAway()
	b.UntilStatus("status names the permission", func(s protocol.Status) bool {
		return !s.Healthy && slices.ContainsFunc(s.Problems, func(p string) bool {
			return strings.Contains(p, "missing IAM permission")
		})
	})
	front.Grant(frontend.Guide(b.Source, b.Metadata)...)
	release()
	b.UntilWatermarkPasses(timeline.Last())
	b.RequireDelivered(timeline)
}
