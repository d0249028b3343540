// Package health_test stops pipelines in ways that raise no error, and asks each
// place that gives a verdict.
package health_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func TestMain(m *testing.M) {
	// These tests wait for a stall to be noticed, so all can run at once.
	flag.Parse()
	if flag.Set("test.parallel", "10") != nil {
		log.Fatal("cannot set the parallelism")
	}
	testbed.Main(m, testbed.Options{})
}

var items = simulator.NewTable("items", simulator.Key("id", simulator.Int64), simulator.Col("note", simulator.String))

const private = "a private note"

// A ward is a bed with one row in its stream, and a worker that serves metrics.
type ward struct {
	*testbed.Bed
	timeline *simulator.Timeline
	stream   *simulator.Stream
	worker   *devstack.Process
	addr     string
}

func newWard(t *testing.T, sequencing tideline.Sequencing) *ward {
	t.Parallel()
	w := &ward{Bed: testbed.New(t, sequencing), timeline: simulator.New(simulator.Config{}, "A", "B")}
	w.timeline.Commit(w.timeline.At(1), items.Insert("A", simulator.Row{"id": 1, "note": private}))
	w.stream = w.Simulate(w.timeline)
	w.Settings.ResumeDuration = 0 // the default
	return w
}

func (w *ward) startWorker(program string) {
	path, err := testbed.Binary(w.T.Context(), program)
	require.NoError(w.T, err)
	w.addr, err = devstack.FreeAddr()
	require.NoError(w.T, err)
	w.worker = w.StartProgram(path, "TIDELINE_METRICS_ADDRESS="+w.addr)
}

func (w *ward) get(path string) (status int, body string) {
	response, err := http.Get("http://" + w.addr + path)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body) // a cut answer fails the caller's check
	return response.StatusCode, string(text)
}

// hasGauge takes a series without its prefix and its pipeline.
func (w *ward) hasGauge(name, labels, value string) bool {
	_, scrape := w.get("/metrics")
	return strings.Contains(scrape, fmt.Sprintf("\ntideline_%s{%spipeline=%q} %s", name, labels, w.Name, value))
}

// untilCommand waits for `tideline status`, and holds its exit code to its verdict.
func (w *ward) untilCommand(what string, condition func(protocol.Status) bool) (s protocol.Status) {
	w.T.Helper()
	w.Until(what, func() bool {
		time.Sleep(time.Second) // each look is a process
		out, err := w.Tideline("status", w.Name, "--json")
		s = protocol.Status{}
		if json.Unmarshal(out, &s) != nil {
			return false
		}
		require.Equal(w.T, s.Healthy, err == nil, "%v", err)
		return condition(s)
	})
	return s
}

func says(kind protocol.Kind, text string) func(protocol.Status) bool {
	return func(s protocol.Status) bool {
		return !s.Healthy && slices.ContainsFunc(s.Causes, func(c protocol.Cause) bool {
			return c.Kind == kind && strings.Contains(c.Text, text) && !c.Since.IsZero()
		})
	}
}

// untilAllSay waits for the command, the query behind the UI's page, the health endpoint and the gauges.
func (w *ward) untilAllSay(kind protocol.Kind, text string) protocol.Status {
	w.T.Helper()
	s := w.untilCommand("the command says: "+text, says(kind, text))
	w.UntilStatus("the detector says so", says(kind, text))
	w.Until("the worker says so", func() bool {
		code, body := w.get("/health")
		var statuses []protocol.Status
		return code == http.StatusServiceUnavailable &&
			json.Unmarshal([]byte(body), &statuses) == nil && says(kind, text)(statuses[0]) &&
			w.hasGauge("healthy", "", "0") && w.hasGauge("problem_age_seconds", fmt.Sprintf("kind=%q,", kind), "")
	})
	return s
}

func (w *ward) untilAllAreHealthy() {
	w.T.Helper()
	healthy := func(s protocol.Status) bool { return s.Healthy }
	w.untilCommand("the command says healthy", healthy)
	w.UntilStatus("the detector says healthy", healthy)
	w.Until("the worker says healthy", func() bool {
		code, _ := w.get("/health?pipeline=" + w.Name)
		return code == http.StatusOK && w.hasGauge("healthy", "", "1")
	})
}
