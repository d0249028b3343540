package temporal

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/client"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// drive calls as fast as the pace allows, of a server that answers in a
// millisecond and takes limit calls in each second.
func drive(t *testing.T, p *pace, limit, seconds int) (accepted, refused int) {
	taken := make(map[int64]int)
	for end := time.Now().Add(time.Duration(seconds) * time.Second); time.Now().Before(end); {
		require.NoError(t, p.wait(t.Context()))
		time.Sleep(time.Millisecond)
		now := time.Now()
		taken[now.Unix()]++
		if taken[now.Unix()] > limit {
			p.throttled(now)
			refused++
		} else {
			p.succeeded(now)
			accepted++
		}
	}
	return accepted, refused
}

func TestThePaceStaysUnderALimitAndRecoversWhenItIsLifted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPace(0)
		accepted, refused := drive(t, p, 500, 200)
		require.InDelta(t, 0.7*500*200, accepted, 0.1*500*200)
		require.Less(t, refused, accepted/100)

		drive(t, p, 0, 10)
		time.Sleep(time.Hour)
		accepted, _ = drive(t, p, 10_000, 10)
		require.Greater(t, accepted, 9000, "as fast as the server answers")
	})
}

func TestThePaceNeverPassesTheSetting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPace(50)
		drive(t, p, 20, 10)
		drive(t, p, 10_000, 60)
		accepted, _ := drive(t, p, 10_000, 100)
		require.InDelta(t, 5000, accepted, 5)
	})
}

type counted struct {
	client.Client
	starts atomic.Int64
}

func (c *counted) ExecuteWorkflow(
	context.Context, client.StartWorkflowOptions, any, ...any,
) (client.WorkflowRun, error) {
	c.starts.Add(1)
	return nil, nil
}

func TestAWriteTooLargeForTheRateSaysSoAndItsRetryGoesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := new(counted)
		worker := Connection{Client: server, Namespace: "default", TaskQueue: "capture"}
		s, err := worker.Open(t.Context(), sink.Env{},
			tideline.SinkConfig{Workflow: "Row", TaskQueue: "rows", Rate: 10})
		require.NoError(t, err)
		changes := make([]tideline.Change, 400)
		for i := range changes {
			changes[i].ID = fmt.Sprint(i)
		}
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		failure := sink.Classify(s.Write(ctx, changes))
		require.NoError(t, ctx.Err())
		require.True(t, failure.SlowDown)
		require.Contains(t, failure.Hint, "sink.rate")
		require.InDelta(t, 295, server.starts.Load(), 5)
		require.NoError(t, s.Write(t.Context(), changes))
		require.EqualValues(t, len(changes), server.starts.Load())
	})
}
