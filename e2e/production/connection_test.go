package production_test

import (
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/frontend"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

func TestAFailedConnectionSaysWhy(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, "")
	front := b.ThroughFrontEnd()
	key, err := front.NewKey(frontend.Principal)
	require.NoError(t, err)
	front.RefuseTokens(true)
	rude, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer rude.Close()
	go func() {
		for conn, err := rude.Accept(); err == nil; conn, err = rude.Accept() {
			_ = conn.Close()
		}
	}()

	for cause, env := range map[string][]string{
		"connection error":                  {key, "TIDELINE_SPANNER_ENDPOINT=" + rude.Addr().String()},
		"signed by unknown authority":       {key, "SSL_CERT_FILE=" + os.DevNull, "SSL_CERT_DIR=" + t.TempDir()},
		"Token has been expired or revoked": nil,
	} {
		_, err := b.TidelineWith(env, "tail", b.Source, "changes")
		require.ErrorContains(t, err, cause)
	}
}

func TestAPipelineOutlastsAnOutageOfTheTokenService(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, tideline.SequencingAuto)
	timeline, stream := simulate(b, simulator.Workload{Backlog: 30, Keys: 4})
	release := stream.Hold(simulator.AnyPartition, timeline.At(30))
	b.EndAt(timeline.Last())
	front := b.ThroughFrontEndWith(frontend.Options{TokenLife: tokenLife})
	b.StartWorker()
	b.Start()
	b.Until("changes arrive", func() bool { return len(b.Sink.Changes()) > 0 })

	front.RefuseTokens(true)
	b.Until("no token is valid", func() bool {
		_, valid := front.Tokens()
		return valid == 0
	})
	front.GoAway()
	b.Until("the worker logs the cause", func() bool { return strings.Contains(b.WorkerLogs(), "invalid_grant") })
	front.RefuseTokens(false)
	release()
	b.Complete()
	b.RequireDelivered(timeline)
}
