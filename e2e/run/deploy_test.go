package run_test

import (
	"cmp"
	"encoding/json"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/client"
	"go.yaml.in/yaml/v4"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

func deployFile(t *testing.T, name string) string {
	root, err := devstack.CheckoutRoot()
	require.NoError(t, err)
	return read(t, filepath.Join(root, "deploy", name))
}

type rule struct {
	Record string `yaml:"record"`
	Expr   string `yaml:"expr"`
}

type ruleGroup struct {
	Name  string `yaml:"name"`
	Rules []rule `yaml:"rules"`
}

type ruleFile struct {
	Groups []ruleGroup `yaml:"groups"`
}

// dashboardRules are the dashboard's queries, in the form that promtool checks.
func dashboardRules(t *testing.T) (rules []rule) {
	var dashboard struct {
		Panels []struct{ Targets []rule }
	}
	require.NoError(t, json.Unmarshal([]byte(deployFile(t, "dashboard.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			rules = append(rules,
				rule{Record: "panel", Expr: strings.ReplaceAll(target.Expr, "$__rate_interval", "1m")})
		}
	}
	require.NotEmpty(t, rules)
	return rules
}

func TestTheDashboardsQueriesAreValid(t *testing.T) {
	t.Parallel()
	rules, err := yaml.Marshal(ruleFile{[]ruleGroup{{"dashboard", dashboardRules(t)}}})
	require.NoError(t, err)
	check := exec.CommandContext(t.Context(), "promtool", "check", "rules",
		"--lint=none", write(t, t.TempDir(), "rules.yaml", string(rules)))
	output, err := check.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

var (
	metricName = regexp.MustCompile(`\b(?:tideline|temporal|process|go)_\w+`)
	grouping   = regexp.MustCompile(`\bby \(([^)]*)\)`)
)

// unmet returns the metrics that the rules name and a scrape lacks, and the
// labels that a rule groups by and none of its metrics has.
func unmet(rules []rule, scrape string) (missing []string) {
	for _, r := range rules {
		var series string
		for _, name := range metricName.FindAllString(r.Expr, -1) {
			line := regexp.MustCompile(`(?m)^` + name + `[ {].*`).FindString(scrape)
			series += line
			if line == "" {
				missing = append(missing, name)
			}
		}
		for _, by := range grouping.FindAllStringSubmatch(r.Expr, -1) {
			for label := range strings.SplitSeq(by[1], ", ") {
				// Prometheus adds these two.
				if label != "job" && label != "instance" && !strings.Contains(series, label+`="`) {
					missing = append(missing, label+" in "+r.Expr)
				}
			}
		}
	}
	return missing
}

func TestAWorkerHasEveryMetricOfTheDashboardAndTheAlerts(t *testing.T) {
	t.Parallel()
	var alerts ruleFile
	require.NoError(t, yaml.Unmarshal([]byte(deployFile(t, "alerts.yaml")), &alerts))
	rules := dashboardRules(t)
	for _, group := range alerts.Groups {
		rules = append(rules, group.Rules...)
	}
	require.Greater(t, len(rules), len(dashboardRules(t)))

	// Some metrics appear only with a delivery, some with a held key, and some with a problem.
	b := testbed.New(t, tideline.SequencingAuto)
	tl := counter(1)
	addr := freeAddr(t)
	tl.Commit(tl.At(2), items.Insert("P", simulator.Row{"id": 2, "n": 1}))
	tl.Malformed(tl.At(3), "P")
	b.Simulate(tl)
	b.Sink.Refuse(http.StatusUnprocessableEntity, func(c tideline.Change) bool {
		return c.Key.String() == `{"id":"2"}`
	})
	b.StartWorker("TIDELINE_METRICS_ADDRESS=" + addr)
	b.Start()
	// And some only with a replica.
	replica := b.Settings
	replica.Name = b.Name + "-replica"
	replica.Sink = tideline.SinkConfig{Type: "spanner", Database: b.Database("target")}
	_, err := b.Client.ExecuteWorkflow(t.Context(),
		client.StartWorkflowOptions{ID: replica.Name, TaskQueue: b.Name}, protocol.DetectPartitions, replica)
	require.NoError(t, err)
	var scrape string
	defer func() { assert.Empty(t, unmet(rules, scrape)) }()
	b.Until("the worker has them all", func() bool {
		_, scrape = get("http://" + addr + "/metrics")
		return len(unmet(rules, scrape)) == 0
	})
	require.Len(t, unmet([]rule{{Expr: "max by (shard) (tideline_lag_seconds) + tideline_lag"}}, scrape), 2,
		"a wrong name is seen")
}

// The API server accepts any path and any variable, so these are tried on a worker.
func TestAWorkerAnswersTheManifestsProbesAndStopsOnSIGTERM(t *testing.T) {
	t.Parallel()
	manifest := deployFile(t, "kubernetes.yaml")
	b := testbed.New(t, tideline.SequencingExpress)
	addr := freeAddr(t)
	env := []string{"TEMPORAL_TLS=false"}
	own := map[string]string{
		"TIDELINE_METRICS_ADDRESS":       addr,
		"TIDELINE_TEMPORAL_API_KEY_FILE": write(t, b.Dir, "api-key", "key"),
		"TIDELINE_SECRETS_DIR":           b.Dir,
	}
	for _, match := range regexp.MustCompile(`name: (TIDELINE_\w+|GOMEMLIMIT)\n +value: (.*)`).
		FindAllStringSubmatch(manifest, -1) {
		env = append(env, match[1]+"="+cmp.Or(own[match[1]], match[2]))
		delete(own, match[1])
	}
	require.Empty(t, own, "the manifest sets these")
	worker := b.StartWorker(env...)

	var paths []string
	for _, match := range regexp.MustCompile(`httpGet: {path: (\S+),`).FindAllStringSubmatch(manifest, -1) {
		paths = append(paths, match[1])
	}
	require.Len(t, paths, 3)
	b.Until("all probes pass", func() bool {
		return !slices.ContainsFunc(paths, func(path string) bool {
			status, _ := get("http://" + addr + path)
			return status != http.StatusOK
		})
	})
	require.NoError(t, worker.Stop())
	require.Contains(t, b.WorkerLogs(), `"msg":"worker stopping`)
}
