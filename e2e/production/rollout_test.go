package production_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/spannerstore"
)

// startProbedWorker returns a function that asks the worker's readiness probe.
func startProbedWorker(b *testbed.Bed, env ...string) (probe func() (ready bool, reason string)) {
	addr, err := devstack.FreeAddr()
	require.NoError(b.T, err)
	b.StartWorker(append(env, "TIDELINE_METRICS_ADDRESS="+addr)...)
	return func() (bool, string) {
		response, err := http.Get("http://" + addr + "/readyz")
		if err != nil {
			return false, err.Error()
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		require.NoError(b.T, err)
		return response.StatusCode == http.StatusOK, string(body)
	}
}

func TestNoNewWorkerIsReadyWhileTheOneUpgradeOfTheTablesLasts(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingWorkflow)
	items := simulator.NewTable("items", simulator.Key("id", simulator.Int64), simulator.Col("n", simulator.Int64))
	tl := simulator.New(simulator.Config{}, "P")
	tl.Commit(tl.At(1), items.Insert("P", simulator.Row{"id": 1, "n": 1}))
	tl.Commit(tl.At(9), items.Update("P", simulator.Row{"id": 1, "n": 2}))
	goOn := b.Simulate(tl).Hold(simulator.AnyPartition, tl.At(5))
	b.EndAt(tl.Last())
	// It starts before the front end does, so it talks to the emulator.
	path, err := testbed.ReleaseBinary(t.Context(), devstack.FirstRelease, "./worker")
	require.NoError(t, err)
	old := b.StartProgram(path)
	b.Start()
	b.UntilStatus("the first change is through", func(s protocol.Status) bool {
		return s.Changes == 1 && s.QueuedChanges == 0
	})

	front := b.ThroughFrontEnd()
	finishUpgrade := front.HoldOperations()
	probes := []func() (bool, string){startProbedWorker(b), startProbedWorker(b)}
	for _, probe := range probes {
		b.Until("the worker says why it is not ready", func() bool {
			ready, reason := probe()
			require.False(t, ready)
			return strings.Contains(reason, "tables are being upgraded")
		})
	}
	b.Until("status says so", func() bool {
		output, err := b.Tideline("status", b.Name)
		return strings.Contains(fmt.Sprint(string(output), err), spannerstore.ErrOutdated.Error())
	})
	b.Until("both workers have asked for it", func() bool {
		return len(front.Requests("UpdateDatabaseDdl")) >= len(probes)
	})
	require.Len(t, front.Operations(b.Metadata), 1)

	finishUpgrade()
	for _, probe := range probes {
		b.Until("the worker is ready", func() bool {
			ready, _ := probe()
			return ready
		})
	}
	require.NoError(t, old.Stop())
	goOn()
	b.Complete()
	b.RequireDelivered(tl)
	require.Len(t, front.Requests("UpdateDatabaseDdl"), len(probes))
}

func TestOneOfThreeWorkersAtATimeListsTheSourcesOperations(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	items := simulator.NewTable("items", simulator.Key("id", simulator.Int64),
		simulator.Col("secret", simulator.String))
	b.Simulate(simulator.New(simulator.Config{Tables: []*simulator.Table{items}}, "A", "B", "C", "D", "E", "F"))
	b.Settings.Source.Mask = map[string]map[string]tideline.Mask{"items": {"secret": tideline.MaskRedact}}
	front := b.ThroughFrontEnd()
	for range 3 {
		b.StartWorker()
	}
	b.Start()

	// Each turn is stored before it is taken, so the listings cannot outnumber the turns.
	const turnsToWatch = 3
	turns := make(map[time.Time]bool)
	b.UntilStatus("it runs", func(s protocol.Status) bool { return s.State == protocol.Running })
	before := len(front.Requests("ListOperations"))
	b.Until("the schema has been reviewed a few times", func() bool {
		_, notes, err := b.Store().PipelineWithNotes(t.Context(), b.Name)
		require.NoError(t, err)
		if !notes.ReviewedAt.IsZero() {
			turns[notes.ReviewedAt] = true
		}
		return len(turns) >= turnsToWatch && len(front.Requests("ListOperations")) > before
	})
	require.LessOrEqual(t, len(front.Requests("ListOperations"))-before, len(turns)+1)
}
