package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// metricsDelay covers the second for which the server gathers its counters.
const metricsDelay = 1500 * time.Millisecond

var (
	metricsBanner = regexp.MustCompile(`Metrics:\s+http://\S+:(\d+)/metrics`)
	// The server's own housekeeping is in another namespace.
	actionSample = regexp.MustCompile(`^action\{.*action_type="([^"]+)".*namespace="default".*\} (\S+)$`)
)

// findMetrics reads the port that the dev server chose from its greeting.
func findMetrics(ctx context.Context, server *devstack.Temporal) (url string, err error) {
	err = until(ctx, "the Temporal server names its metrics port", func() bool {
		if match := metricsBanner.FindStringSubmatch(server.Process().LogTail()); match != nil {
			url = "http://127.0.0.1:" + match[1] + "/metrics"
		}
		return url != ""
	})
	return url, err
}

// actions are counts, by type, from the server's metric of what Temporal Cloud
// bills. It has heartbeats, and counts a child's start twice.
type actions map[string]float64

// actionsSoFar is for a server that has run a pipeline, where none means that the metric has changed.
func (r *rig) actionsSoFar(ctx context.Context) (actions, error) {
	counts, err := r.readActions(ctx)
	if err == nil && len(counts) == 0 {
		err = errors.New("the Temporal server reports no action metric")
	}
	return counts, err
}

func (r *rig) readActions(ctx context.Context) (actions, error) {
	if err := wait.Sleep(ctx, metricsDelay); err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, r.metricsURL, nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	counts, lines := actions{}, bufio.NewScanner(response.Body)
	for lines.Scan() {
		if match := actionSample.FindStringSubmatch(lines.Text()); match != nil {
			n, err := strconv.ParseFloat(match[2], 64)
			if err != nil {
				return nil, err
			}
			counts[match[1]] += n
		}
	}
	return counts, lines.Err()
}

func (a actions) since(earlier actions) actions {
	added := actions{}
	for kind, n := range a {
		if n > earlier[kind] {
			added[kind] = n - earlier[kind]
		}
	}
	return added
}

func (a actions) total() (sum float64) {
	for _, n := range a {
		sum += n
	}
	return sum
}

func (a actions) String() string {
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(a)) {
		parts = append(parts, fmt.Sprintf("%s %.0f", kind, a[kind]))
	}
	return strings.Join(parts, ", ")
}
