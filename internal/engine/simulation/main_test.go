package simulation

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

var (
	seeds     = flag.Int("sim.seeds", 5, "how many seeds to run")
	firstSeed = flag.Uint64("sim.first", 1, "the first of them")
	day       = flag.Duration("sim.day", 10*time.Minute, "how long the faults of a run go on, by the fake clock")
	keep      = flag.Bool("sim.keep", false, "save the traces of runs that pass too")
	keepGoing = flag.Bool("sim.all", false, "go on after a seed has failed")
	traces    = flag.String("sim.traces", os.TempDir(), "the directory for the traces of runs that fail")
)

// longRun is how many seeds are enough to reach each of the rare events.
const longRun = 200

// stoppedClock is real time, a hundred times what a run takes.
const stoppedClock = time.Minute

func TestThePromisesHoldThroughBadDays(t *testing.T) {
	runSeeds(t, rareEvents, func(t *testing.T, seed uint64) *world {
		w, err := newWorld(newPlan(seed, *day))
		require.NoError(t, err)
		w.run()
		return w
	})
}

// A story is one run, from its seed to its end.
type story func(t *testing.T, seed uint64) *world

// runSeeds runs them in their order, one on each core, until one fails.
func runSeeds(t *testing.T, rare []event, run story) {
	var mu sync.Mutex
	reached := make(map[event]int)
	var runs errgroup.Group
	runs.SetLimit(runtime.GOMAXPROCS(0))
	for i := uint64(0); i < uint64(*seeds) && (*keepGoing || !t.Failed()); i++ {
		runs.Go(func() error {
			t.Run(fmt.Sprint("seed/", *firstSeed+i), func(t *testing.T) {
				counts := runSeed(t, *firstSeed+i, run)
				mu.Lock()
				defer mu.Unlock()
				for e, n := range counts {
					reached[e] += n
				}
			})
			return nil
		})
	}
	require.NoError(t, runs.Wait())
	for _, e := range rare {
		t.Logf("%6d times %s", reached[e], e)
		if *seeds >= longRun && !t.Failed() {
			require.NotZero(t, reached[e], "no seed reached this: %s", e)
		}
	}
}

func runSeed(t *testing.T, seed uint64, run story) (counts map[event]int) {
	defer time.AfterFunc(stoppedClock, func() {
		debug.SetTraceback("all")
		panic(fmt.Sprintf("the clock of seed %d has stopped: "+
			"a goroutine spins, or waits for a lock that is held across I/O", seed))
	}).Stop()
	synctest.Test(t, func(t *testing.T) {
		w := run(t, seed)
		counts = w.trace.counts
		breach := w.checker.firstBreach()
		if breach != nil {
			report(t, w, breach)
		} else if *keep {
			saveTrace(t, w)
		}
	})
	return counts
}

func saveTrace(t *testing.T, w *world) (path string) {
	path = filepath.Join(*traces, fmt.Sprintf("tideline-sim-%d.txt", w.plan.seed))
	text := w.plan.String() + "\n" + strings.Join(w.trace.lines, "\n") + "\n"
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func report(t *testing.T, w *world, b *breach) {
	const shown = 40
	lines := w.trace.about(b.row, b.line)
	last := strings.Join(lines[max(0, len(lines)-shown):], "\n")
	t.Errorf("%s\n%s\n%s\nThe whole trace is in %s. Run it again with: make %s SEED=%d SEEDS=1 DAY=%s",
		b.text, w.plan, last, saveTrace(t, w), w.plan.target, w.plan.seed, w.plan.day)
}
