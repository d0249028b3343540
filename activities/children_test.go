package activities

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline/internal/protocol"
)

type signalCounter struct {
	client.Client
	keys, largest int
}

func (c *signalCounter) SignalWorkflow(_ context.Context, _, _, _ string, arg any) error {
	page := len(arg.([]protocol.Key))
	c.keys, c.largest = c.keys+page, max(c.largest, page)
	return nil
}

func TestAReadThatCannotReturnStillBoundsItsWorkflowsHistory(t *testing.T) {
	signals := new(signalCounter)
	h := &host{activities: &activities{client: signals}, yield: make(chan struct{})}
	yielded := func() bool {
		select {
		case <-h.Yield():
			return true
		default:
			return false
		}
	}
	half := make([]protocol.Key, keysPerRead/2)

	require.NoError(t, h.Admit(t.Context(), half))
	require.False(t, yielded())
	require.NoError(t, h.Admit(t.Context(), half))
	require.True(t, yielded())

	for range 100 {
		require.NoError(t, h.Admit(t.Context(), half))
	}
	require.Equal(t, maxKeysPerRead, signals.keys)
	require.Equal(t, keysPerSignal, signals.largest)
}
