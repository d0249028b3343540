package health_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

func TestAPartitionThatFallsSilentIsNamedEverywhere(t *testing.T) {
	t.Parallel()
	for _, sequencing := range []tideline.Sequencing{
		tideline.SequencingAuto, tideline.SequencingWorkflow, tideline.SequencingTransaction,
	} {
		t.Run(string(sequencing), func(t *testing.T) {
			testbed.LongIf(t, sequencing != tideline.SequencingAuto)
			w := newWard(t, sequencing)
			release := w.stream.Hold("B", w.timeline.At(2))
			w.startWorker("./worker")
			w.Start()
			w.untilAllSay(protocol.KindStalled,
				"partition "+metadata.PartitionID("B")+" waits for Spanner's next record")
			release()
			w.untilAllAreHealthy()
		})
	}
}

func TestASinkThatIsDownHasNoRateAndFewLinesInTheLog(t *testing.T) {
	testbed.LongIf(t, true)
	w := newWard(t, tideline.SequencingAuto)
	w.Sink.Refuse(http.StatusServiceUnavailable, func(tideline.Change) bool { return true })
	w.startWorker("./worker")
	w.Start()
	w.Until("many writes have failed", func() bool { return w.Sink.Requests() >= 6 })
	s := w.untilCommand("the outage shows", func(s protocol.Status) bool {
		return strings.Contains(strings.Join(s.Problems, " "), "503")
	})
	require.Zero(t, s.Rate)
	require.EqualValues(t, 1, s.QueuedChanges)
	require.Equal(t, 1, strings.Count(w.WorkerLogs(), "a write to the sink failed"))
	w.Until("the gauges stay", func() bool {
		return w.hasGauge("lag_seconds", "", "") && w.hasGauge("held_keys", "", "0")
	})
	w.Sink.SetRule(nil)
	w.untilAllAreHealthy()
	require.NotContains(t, w.WorkerLogs(), private)
}

func TestASinkThatIgnoresItsContextIsNamed(t *testing.T) {
	w := newWard(t, tideline.SequencingExpress)
	w.Settings.Sink = tideline.SinkConfig{Type: "deaf", Timeout: tideline.Duration(time.Second)}
	w.startWorker("./e2e/health/sickworker")
	w.Start()
	w.untilAllSay(protocol.KindSink, "heeds its context")
}

func TestASinksPanicIsLoggedWithItsStackAndWithoutValues(t *testing.T) {
	w := newWard(t, tideline.SequencingExpress)
	w.Settings.Sink = tideline.SinkConfig{Type: "panicking"}
	w.startWorker("./e2e/health/sickworker")
	w.Start()
	w.untilCommand("the panic shows", func(s protocol.Status) bool {
		return strings.Contains(strings.Join(s.Problems, " "), "the sink panicked")
	})
	require.Regexp(t, `panicking.Write \S+main.go:\d+`, w.WorkerLogs())
	require.NotContains(t, w.WorkerLogs(), private)
}

func TestWithNoWorkerTheLastOrderShowsAndThenWins(t *testing.T) {
	w := newWard(t, tideline.SequencingExpress)
	w.startWorker("./worker")
	w.Start()
	w.untilAllAreHealthy()
	w.worker.Kill()
	for _, signal := range []string{protocol.SignalResume, protocol.SignalResume, protocol.SignalPause} {
		w.Signal(w.Name, signal)
	}
	require.Equal(t, protocol.Paused,
		w.untilCommand("no worker is left", says(protocol.KindNoWorker, "tideline-worker")).Pending)

	w.startWorker("./worker")
	w.untilCommand("it is paused", func(s protocol.Status) bool {
		return s.State == protocol.Paused && s.Pending == ""
	})
	w.Until("a pause raises no alarm", func() bool {
		code, _ := w.get("/health?pipeline=" + w.Name)
		return code == http.StatusOK && w.hasGauge("running", "", "0")
	})
}

func TestAPipelineThatIsBehindAndMovesIsHealthyAndSaysWhenItCatchesUp(t *testing.T) {
	testbed.LongIf(t, true)
	w := newWard(t, tideline.SequencingExpress)
	for id := 2; id < 500; id++ {
		w.timeline.Commit(w.timeline.At(float64(id)), items.Insert("A", simulator.Row{"id": id}))
	}
	w.stream.Slow("A", 200*time.Millisecond)
	w.startWorker("./worker")
	w.Start()
	s := w.untilCommand("it has an estimate", func(s protocol.Status) bool { return s.CatchUp != nil && s.Rate > 0 })
	require.True(t, s.Healthy, s.Problems)
	w.Until("the gauge has it", func() bool { return w.hasGauge("catch_up_seconds", "", "") })
}
