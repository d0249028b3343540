package testbed

import (
	"os"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/frontend"
)

// ThroughFrontEnd has the workers and commands that start from now on reach Spanner
// as in production: through the stand-in for Google's front end, with no emulator
// variable, and with the roles that the guide grants on Source and Metadata. The
// test's own clients still go straight to the emulator.
func (b *Bed) ThroughFrontEnd() *frontend.Server { return b.ThroughFrontEndWith(frontend.Options{}) }

// ThroughFrontEndWith is ThroughFrontEnd with options. Their upstream is the simulator.
func (b *Bed) ThroughFrontEndWith(options frontend.Options) *frontend.Server {
	b.T.Helper()
	require.Empty(b.T, os.Getenv("TIDELINE_TEST_RELEASE"),
		"a release that has no setting for Spanner's endpoint would call Google")
	options.Upstream = b.Simulator.Addr
	var err error
	b.FrontEnd, err = frontend.Start(options)
	require.NoError(b.T, err)
	b.FrontEnd.Grant(frontend.Guide(b.Source, b.Metadata)...)
	return b.FrontEnd
}

func (b *Bed) stopFrontEnd() {
	if b.FrontEnd != nil {
		b.FrontEnd.Stop()
		assert.Empty(b.T, b.FrontEnd.Strays(), "requests that were meant for another host")
	}
}
