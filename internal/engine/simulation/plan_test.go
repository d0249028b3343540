package simulation

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

const (
	// badDay is how long the faults and the source's commits go on.
	badDay = 10 * time.Minute

	sourceDatabase = "projects/p/instances/i/databases/source"
	pipelineName   = "orders"
)

// dice is a source of chance that goroutines can share.
type dice struct {
	mu     sync.Mutex
	random *rand.Rand
}

func newDice(seed, stream uint64) *dice { return &dice{random: rand.New(rand.NewPCG(seed, stream))} }

func (d *dice) below(n int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.random.IntN(n)
}

func (d *dice) oneIn(n int) bool { return d.below(n) == 0 }

// upTo is as likely to be within a tenth of most as within a hundredth or a thousandth.
func (d *dice) upTo(most time.Duration) time.Duration {
	return time.Duration(1 + d.below(int(most>>d.below(10))))
}

func pick[T any](d *dice, among ...T) T { return among[d.below(len(among))] }

var sequencings = []tideline.Sequencing{
	tideline.SequencingAuto, tideline.SequencingWorkflow, tideline.SequencingExpress, tideline.SequencingTransaction,
}

// A plan is all that a seed decides before its run.
type plan struct {
	seed     uint64
	workers  int
	slots    int
	settings tideline.Pipeline
	workload simulator.Workload
	// firstEnd is how long after the run's start the pipeline ends at first. Zero is never.
	firstEnd time.Duration
	// calm has no fault, only operators and workers that stop in good order. Nothing may repeat then.
	calm bool
	// steady keeps the sequencing that it begins with.
	steady bool
	// pause is the mean time between two faults.
	pause time.Duration
}

// newPlan makes keys few and limits tiny, so that rare paths are common. A third of
// the plans keep the default timers and limits.
func newPlan(seed uint64) *plan {
	d := newDice(seed, 0)
	p := &plan{
		seed: seed, workers: 3 + d.below(2), calm: d.oneIn(8), steady: !d.oneIn(3),
		firstEnd: pick(d, 0, badDay/5, badDay/2), pause: pick(d, 4*time.Second, 15*time.Second, 40*time.Second),
		workload: newWorkload(d, seed),
	}
	p.settings = tideline.Pipeline{
		Source:     tideline.Source{Database: sourceDatabase, Stream: "changes", Snapshot: d.oneIn(4)},
		Sink:       tideline.SinkConfig{Type: "webhook", URL: "https://sink.invalid"},
		Sequencing: pick(d, sequencings...),
	}
	if d.oneIn(3) {
		p.settings.Source.Where = map[string]string{"items": fmt.Sprintf("row.id %% %d != 1", filterModulus)}
		p.settings.Source.Mask = map[string]map[string]tideline.Mask{"items": {maskedColumn: tideline.MaskRedact}}
	}
	if d.oneIn(3) {
		return p
	}
	p.slots = pick(d, 0, 0, 0, 2)
	p.settings.Shards = pick(d, 1, 3, 8)
	p.settings.Source.HeartbeatInterval = tideline.Duration(pick(d, 2*time.Second, 10*time.Second))
	p.settings.Sink.Timeout = tideline.Duration(pick(d, 2*time.Second, 30*time.Second))
	p.settings.Limits = tideline.Limits{
		KeysInFlight: pick(d, 1, 4, 20), HeldKeys: pick(d, 2, 100), QueuedBytes: pick[int64](d, 1<<14, 1<<30),
	}
	if p.steady && p.settings.Sequencing != tideline.SequencingTransaction && d.oneIn(3) {
		p.settings.OnBadChange = tideline.DeadLetter
	}
	return p
}

func newWorkload(d *dice, seed uint64) simulator.Workload {
	live := pick(d, 300, 1200)
	return simulator.Workload{
		Config: simulator.Config{
			Dialect: pick(d, simulator.GoogleSQL, simulator.PostgreSQL), Mutable: d.oneIn(2), GroupChildren: d.oneIn(2),
		},
		Seed: seed, Partitions: pick(d, 1, 4, 9), TableCount: 2, Keys: pick(d, 4, 12, 150), HotShare: 0.2,
		Backlog: pick(d, 20, 600), Span: pick(d, time.Minute, time.Hour), Live: live, Rate: float64(live) / badDay.Seconds(),
		MaxTransaction: pick(d, 1, 4), Ties: 0.2, Reshapes: pick(d, 0, 10, 40),
	}
}

func (p *plan) String() string {
	s, w := p.settings, p.workload
	return fmt.Sprintf("seed %d: %s (steady %t), %d workers with %d slots, %d shards, limits %+v, onBadChange %q, "+
		"snapshot %t, shaped %t, first end %s, calm %t; %d partitions (mutable %t), %d reshapes, %d keys, %d+%d changes",
		p.seed, s.Sequencing, p.steady, p.workers, p.slots, s.Shards, s.Limits, s.OnBadChange,
		s.Source.Snapshot, s.Source.Mask != nil, p.firstEnd, p.calm, w.Partitions, w.Mutable, w.Reshapes, w.Keys, w.Backlog, w.Live)
}
