// Package production_test runs the real programs as they run in production: over
// TLS, with tokens, under the guide's roles and with no emulator variable, through
// the stand-in for Google's front end.
package production_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// tokenLife is short enough to wait for, and longer than a busy host takes to send a call.
const tokenLife = 8 * time.Second

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }

// simulate gives a bed a generated stream, and the default timers.
func simulate(b *testbed.Bed, workload simulator.Workload) (*simulator.Timeline, *simulator.Stream) {
	b.T.Helper()
	timeline, err := simulator.Generate(workload)
	require.NoError(b.T, err)
	stream := b.Simulate(timeline)
	b.Settings.Source.HeartbeatInterval, b.Settings.ResumeDuration = 0, 0
	return timeline, stream
}

// succeed runs the tideline command, and returns its output.
func succeed(b *testbed.Bed, args ...string) string {
	b.T.Helper()
	output, err := b.Tideline(args...)
	require.NoError(b.T, err)
	return string(output)
}

// refusals describes the calls that the front end itself has turned away.
func refusals(front *frontend.Server) (refused []string) {
	for _, r := range front.Requests() {
		switch code := status.Code(r.Err); {
		case code == codes.PermissionDenied, code == codes.Unauthenticated, code == codes.Unimplemented,
			code == codes.InvalidArgument && strings.Contains(r.Err.Error(), "does not name"):
			refused = append(refused, r.Method+": "+r.Err.Error())
		}
	}
	return refused
}

// openQueries counts the change stream queries that are open, by connection.
func openQueries(b *testbed.Bed) (total int, byConnection map[string]int) {
	byConnection = map[string]int{}
	for _, r := range b.FrontEnd.Requests("ExecuteStreamingSql") {
		if r.Open && r.Database == b.Source {
			total++
			byConnection[r.Connection]++
		}
	}
	return total, byConnection
}

func rfc3339(t time.Time) string { return t.Format(time.RFC3339Nano) }
