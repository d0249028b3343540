// Package chaos_test runs pipelines through seeded storms of faults, and checks
// what reached the sink against the simulated stream's truth.
//
//	go test ./e2e/chaos -run TestChaos -v -timeout 1h -parallel 4 -chaos.seeds=50 -chaos.first=1
//
// A seed's test is named after its sink and setting, so -run TestChaos/bigtable
// plays only that sink's seeds among them.
//
// A seed fixes the changes and the schedule of faults. It cannot fix what each
// process is doing when a fault strikes, so a failure may take several runs to repeat.
package chaos_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

var (
	seeds     = flag.Uint64("chaos.seeds", quickSeeds, "how many seeds to run")
	firstSeed = flag.Uint64("chaos.first", 1, "the first seed")
	buildTags = flag.String("chaos.tags", "", "build tags of the worker; with nogate, seeds should fail")
	keepLogs  = flag.Bool("chaos.keep", false, "keep the workers' logs of seeds that pass too")
)

func TestMain(m *testing.M) {
	testbed.Main(m, testbed.Options{Spanner: devstack.SpannerOptions{ChurnEvery: 3 * time.Second}})
}

func TestChaos(t *testing.T) {
	t.Parallel()
	require.NotZero(t, *seeds, "-chaos.seeds")
	var total tally
	t.Cleanup(func() { t.Logf("struck in all: %s", &total) })
	for i := range *seeds {
		p := newPlan(*firstSeed + i)
		t.Run(fmt.Sprintf("seed-%d-%s-%s", p.seed, p.sink.name, p.sequencing), func(t *testing.T) {
			t.Parallel()
			p.buildTags = strings.Fields(*buildTags)
			r := newRun(t, p)
			r.begin()
			r.storm()
			healed, arrived := time.Now(), r.sink.writes()
			r.complete()

			t.Logf("%s: %d writes in the storm and %d after it, complete %.0fs after healing; struck: %s",
				r.plan, arrived, r.sink.writes()-arrived, time.Since(healed).Seconds(), &r.struck)
			total.merge(&r.struck)
			require.Empty(t, r.verdict())
			require.NotEmpty(t, r.struck.String(), "no fault struck")
		})
	}
}

// One parent of each merge stays silent until all else is delivered, which only
// a worker without the gate lets happen.
func TestTheCheckerCatchesAWorkerWithoutTheGate(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	for _, sequencing := range sequencings[:2] { // whole transactions need no gate
		t.Run(string(sequencing), func(t *testing.T) {
			r := newRun(t, plan{
				sequencing:     sequencing,
				sink:           sinkKinds()[0],
				origin:         generated,
				workers:        2,
				buildTags:      []string{"nogate"},
				sharesTemporal: true,
				workload:       simulator.Workload{Partitions: 2, Backlog: 90, Keys: 8, SplitThenMerge: true},
			})
			partitions := make(map[string]simulator.Partition)
			var silent []string
			for _, p := range r.stream.Timeline.Partitions() {
				partitions[p.Token] = p
				if len(p.Parents) > 1 {
					silent = append(silent, p.Parents[0])
					r.stream.Hold(p.Parents[0], partitions[p.Parents[0]].Start)
				}
			}
			others := slices.DeleteFunc(r.stream.Timeline.Changes(), func(c simulator.Change) bool {
				return slices.Contains(silent, c.Partition)
			})
			r.begin()
			r.Until("the children have overtaken their parents", func() bool {
				got, err := r.sink.contents()
				return err == nil && len(got.lacks(others, endOfTime)) == 0
			})
			r.stream.Heal()
			r.complete()

			verdict := r.verdict()
			require.NotEmpty(t, verdict[reordered])
			require.Empty(t, verdict[lost])
		})
	}
}
