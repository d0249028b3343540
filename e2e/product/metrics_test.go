package product_test

import (
	"maps"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// A scrape is the text of /metrics.
type scrape string

// value returns a series' value, or -1 if it is absent.
func (s scrape) value(series string) float64 {
	for line := range strings.Lines(string(s)) {
		if text, found := strings.CutPrefix(line, series+" "); found {
			if value, err := strconv.ParseFloat(strings.TrimSpace(text), 64); err == nil {
				return value
			}
		}
	}
	return -1
}

func (s scrape) names() []string { return matches(`(?m)^# TYPE (\S+)`, string(s)) }

// matches returns the distinct texts of the pattern's first group, sorted.
func matches(pattern, text string) []string {
	found := make(map[string]bool)
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found[match[1]] = true
	}
	return slices.Sorted(maps.Keys(found))
}

func TestMetricsTellWhatThePipelineDid(t *testing.T) {
	t.Parallel()
	// Only under this setting does the detector claim each partition of a backlog.
	b := testbed.New(t, tideline.SequencingWorkflow)
	b.Simulate(shopTimeline())
	_, addr := startMeteredWorker(b)
	b.Signal(holdFirstOrder(b).Held[0].WorkflowID, protocol.SignalSkip)

	var s scrape
	of := func(name string) float64 { return s.value("tideline_" + name + `{pipeline="` + b.Name + `"}`) }
	b.Until("the gauges show the skip, and the next change held", func() bool {
		_, body := get(addr, "/metrics")
		s = scrape(body)
		return of("dead_letters") == 1 && of("held_keys") == 1 &&
			of("heartbeats_total") > 0 && of("active_partitions") == 1
	})

	for name, want := range map[string]float64{
		"records_total": 6, "changes_delivered_total": 3, "queued_changes": 2, "problems": 0,
		"partition_splits_total": 2, "partition_merges_total": 1,
		"partition_created_to_scheduled_seconds_count": 4, "partition_scheduled_to_running_seconds_count": 4,
	} {
		assert.Equal(t, want, of(name), name)
	}
	// The timeline began ten minutes before the test.
	const age, week = 590, 7 * 24 * 60 * 60
	longest := 2 * testbed.Patience.Seconds()
	writes := of("commit_to_sink_seconds_count")
	for name, bounds := range map[string][2]float64{
		"queries_total": {5, 100}, "commit_to_sink_seconds_count": {1, 3},
		"commit_to_sink_seconds_sum":                 {writes * age, writes * (age + longest)},
		"lag_seconds":                                {age, age + longest},
		"retention_headroom_seconds":                 {week - age - longest, week + 1},
		"partition_created_to_scheduled_seconds_sum": {1e-6, longest},
		"partition_scheduled_to_running_seconds_sum": {1e-6, longest},
	} {
		assert.True(t, bounds[0] <= of(name) && of(name) <= bounds[1], "%s is %v, outside %v",
			name, of(name), bounds)
	}
	assert.GreaterOrEqual(t, s.value(`tideline_sink_errors_total{class="badChange",pipeline="`+b.Name+`"}`), 2.0)
	assert.Zero(t, s.value(`tideline_sink_errors_total{class="transient",pipeline="`+b.Name+`"}`))

	root := checkout(t)
	alerted := matches(`\b(tideline_\w+)`, read(t, filepath.Join(root, "deploy", "alerts.yaml")))
	require.NotEmpty(t, alerted)
	// These two need a problem and a backlog, which e2e/health has.
	names := append(s.names(), "tideline_problem_age_seconds", "tideline_catch_up_seconds")
	// And these a replica, which e2e/replica has.
	names = append(names, "tideline_consistent",
		"tideline_audit_equal_seconds", "tideline_audit_deadline_seconds", "tideline_audit_mended_rows")
	assert.Subset(t, names, alerted, "the alert rules use only metrics that exist")
	manual := read(t, filepath.Join(root, "docs", "reference", "metrics.md"))
	assert.Equal(t, matches(`\b(tideline_\w+)`, strings.Join(names, " ")),
		matches("`(tideline_\\w+)`", manual), "the manual lists Tideline's metrics")
	assert.Subset(t, s.names(), matches("`((?:temporal|go|process)_\\w+)`", manual),
		"the manual's other metrics exist")
	assert.Contains(t, s.names(), "temporal_request_total")
}

func TestAlertRulesPassTheirTests(t *testing.T) {
	t.Parallel()
	_, err := exec.LookPath("promtool")
	require.NoError(t, err, "install Prometheus: `apt-get install prometheus` or `brew install prometheus`")
	dir := filepath.Join(checkout(t), "deploy")
	run(t, dir, nil, "promtool", "check", "rules", "alerts.yaml")
	run(t, dir, nil, "promtool", "test", "rules", "alerts_test.yaml")

	rules := matches(`alert: (\w+)`, read(t, filepath.Join(dir, "alerts.yaml")))
	require.Equal(t, rules, matches(`alertname: (\w+)`, read(t, filepath.Join(dir, "alerts_test.yaml"))),
		"each rule has a test")
	manual := read(t, filepath.Join(dir, "..", "docs", "reference", "metrics.md"))
	require.Equal(t, rules, matches("`(Tideline\\w+)`", manual),
		"each rule is in the manual")
}

func TestWorkerIsReadyOnlyWhileTemporalAnswers(t *testing.T) {
	t.Parallel()
	b := testbed.New(t, tideline.SequencingExpress)
	own, err := devstack.StartTemporal(t.Context(), devstack.TemporalOptions{})
	require.NoError(t, err)
	t.Cleanup(own.Stop)
	program, err := testbed.Binary(t.Context(), "./worker")
	require.NoError(t, err)
	worker, addr := startMeteredWorker(b, own.Env()...)
	probe := func() (string, error) {
		output, err := exec.CommandContext(t.Context(), program, "--probe", "--metrics-address", addr).CombinedOutput()
		return string(output), err
	}
	b.Until("the probe succeeds", func() bool {
		_, err := probe()
		return err == nil
	})

	own.Halt()
	status, body := get(addr, "/readyz")
	require.Equal(t, http.StatusServiceUnavailable, status)
	require.Contains(t, body, "cannot reach Temporal")
	status, _ = get(addr, "/healthz")
	require.Equal(t, http.StatusOK, status, "a restart of the worker would not help")
	output, err := probe()
	require.Error(t, err)
	require.Contains(t, output, "not ready")

	worker.Kill()
	output, err = probe()
	require.Error(t, err)
	require.Contains(t, output, "connection refused")
}
