package chaos_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
)

const (
	// stormLength is the span in which faults begin. Live changes outlast it a little.
	stormLength = 16 * time.Second
	liveRate    = 6
	liveSeconds = 19
	keyCount    = 12

	failoverTimeout = 3 * time.Second
	sinkTimeout     = time.Second

	// quickSeeds are those of `make test`. They leave out what takes long: a
	// standstill, an operation and a deep lineage.
	quickSeeds = 2
	// deepLineage is a number of generations.
	deepLineage = 200
)

var sequencings = []tideline.Sequencing{
	tideline.SequencingWorkflow, tideline.SequencingExpress, tideline.SequencingTransaction,
}

// An origin is where a run's changes come from.
type origin string

const (
	// generated changes are all known beforehand, and the source's tables are empty.
	generated origin = "generated"
	// written changes are committed to the source's tables too, as the run goes on.
	written origin = "written"
	// emulated changes are written, and read from the emulator's own stream.
	emulated origin = "emulated"
)

// A plan is all that a seed decides.
type plan struct {
	seed       uint64
	workload   simulator.Workload
	origin     origin
	snapshot   bool
	sequencing tideline.Sequencing
	limits     tideline.Limits
	sink       sinkKind
	workers    int

	strictWindow, oneRecordAMessage bool
	pastHeartbeats                  time.Duration

	// lanes run side by side, and the faults of one lane in turn.
	lanes [][]event
	// standstill follows the storm, and may be nil.
	standstill *event

	buildTags      []string
	sharesTemporal bool
}

// An event is one fault of a schedule.
type event struct {
	fault
	at, lasts time.Duration
	// pick makes the fault's own choices, such as its victim.
	pick int
}

// pairings returns a plan for each sink under each setting that it takes.
func pairings() (plans []plan) {
	for round := range sequencings {
		for i, sink := range sinkKinds() {
			sequencing := sequencings[(round+i)%len(sequencings)]
			if sink.transactions || sequencing != tideline.SequencingTransaction {
				plans = append(plans, plan{sink: sink, sequencing: sequencing})
			}
		}
	}
	return plans
}

// newPlan rotates the sink, the setting and the stream's form, so that four laps
// of the pairings cover every combination, and draws the rest.
func newPlan(seed uint64) plan {
	random, all := rand.New(rand.NewPCG(seed, 1)), pairings()
	lap, place := (seed-1)/uint64(len(all)), (seed-1)%uint64(len(all))
	p := all[place]
	p.seed, p.workers = seed, 2+random.IntN(4)/3
	p.workload = simulator.Workload{
		Config: simulator.Config{
			Mutable: (lap+place)%2 == 1, Dialect: simulator.Dialect((lap + place) / 2 % 2),
			GroupChildren: random.IntN(2) == 0, NullParents: random.IntN(2) == 0, LongSequences: random.IntN(2) == 0,
		},
		Seed:       seed,
		Partitions: 3,
		TableCount: 2,
		Keys:       keyCount,
		HotKeys:    2,
		HotShare:   0.4,
		Bank:       p.sequencing == tideline.SequencingTransaction,
		Backlog:    100, Live: liveRate * liveSeconds, Rate: liveRate, MaxTransaction: 3, Ties: 0.3, Reshapes: 8,
	}
	p.drawOrigin(random)
	p.drawBacklog(random)
	if p.sink.fit != nil {
		p.sink.fit(&p.workload)
	}
	if random.IntN(4) == 0 { // low enough to be reached
		p.limits = tideline.Limits{KeysInFlight: 4, HeldKeys: 2}
	}
	p.drawFaults(random)
	return p
}

func (p *plan) drawOrigin(random *rand.Rand) {
	p.origin = generated
	// Most replicas get a source with rows, since mending one reads those.
	if share := random.IntN(4); share == 0 || share < 3 && p.sink.replica {
		p.origin, p.snapshot = written, random.IntN(2) == 0
		p.workload.Live *= 10 // the run says when to stop
		p.workload.Reshapes *= 5
	}
	if p.origin == written && p.sink.replica && p.workload.Bank && !p.workload.Mutable && random.IntN(3) > 0 {
		p.origin, p.snapshot = emulated, true
	}
}

// drawBacklog makes most backlogs hours or days long.
func (p *plan) drawBacklog(random *rand.Rand) {
	w := &p.workload
	p.strictWindow, p.oneRecordAMessage = random.IntN(2) == 0, random.IntN(2) == 0
	w.Span = []time.Duration{time.Minute, 3 * time.Hour, 48 * time.Hour, 5 * 24 * time.Hour}[random.IntN(4)]
	w.Quiet, w.PartitionLife = w.Span/8, 24*time.Hour
	if random.IntN(3) == 0 && p.seed > quickSeeds && p.sequencing != tideline.SequencingWorkflow {
		w.PartitionLife = w.Span / deepLineage
	}
	if random.IntN(4) == 0 {
		p.pastHeartbeats = w.Span / 100
	}
	switch {
	case w.Bank:
	case p.sink.replica: // the other two are for an operator to follow
		w.SchemaChanges = []simulator.SchemaChange{simulator.AddColumn}
	default:
		w.SchemaChanges = []simulator.SchemaChange{simulator.AddColumn, simulator.ChangeType, simulator.DropColumn}
	}
}

func (p *plan) drawFaults(random *rand.Rand) {
	for _, lane := range lanes() {
		p.lanes = append(p.lanes, p.draw(lane, random))
	}
	if p.seed <= quickSeeds {
		return
	}
	// Operations share the detector's lane, since they need it running, or stop it.
	operated := slices.Concat(p.lanes[detectorLane], p.draw(lane{1, operations()}, random))
	p.lanes[detectorLane] = slices.SortedFunc(slices.Values(operated), func(a, b event) int {
		return cmp.Compare(a.at, b.at)
	})
	if random.IntN(3) == 0 {
		p.standstill = &p.draw(lane{1, standstills()}, random)[0]
	}
}

// draw gives each of the lane's turns an equal share of the storm, and a different fault.
func (p *plan) draw(l lane, random *rand.Rand) (events []event) {
	between := func(least, most time.Duration) time.Duration {
		return (least + time.Duration(random.Int64N(int64(most-least)))).Round(10 * time.Millisecond)
	}
	faults := slices.DeleteFunc(l.faults, func(f fault) bool { return f.suits != nil && !f.suits(*p) })
	share := stormLength / time.Duration(l.turns)
	for turn, i := range random.Perm(len(faults))[:min(l.turns, len(faults))] {
		from := share * time.Duration(turn)
		events = append(events, event{
			fault: faults[i], at: between(from, from+share-time.Second),
			lasts: between(500*time.Millisecond, 2500*time.Millisecond), pick: random.IntN(1 << 20),
		})
	}
	return events
}

func (p plan) tables() []string {
	if p.workload.Bank {
		return audit.BankTables
	}
	return []string{"items", "items2"}
}

func (p plan) isDeep() bool { return p.workload.PartitionLife*deepLineage <= p.workload.Span }

func (p plan) isSimulated() bool { return p.origin != emulated }

func (p plan) sequencesKeys() bool { return p.sequencing != tideline.SequencingTransaction }

// detectsEarlyCloses is false where a reader cannot tell a query that closed
// early from a past window with nothing in it, which docs/reference/guarantees.md states.
func (p plan) detectsEarlyCloses() bool {
	return p.isSimulated() && (!p.workload.Mutable || !p.strictWindow || p.workload.Span <= time.Minute)
}

func (p plan) String() string {
	traits := []string{string(p.origin), string(p.dialect()), p.workload.Span.String() + " behind"}
	for trait, has := range map[string]bool{
		"mutable":  p.workload.Mutable,
		"strict":   p.workload.Mutable && p.strictWindow,
		"snapshot": p.snapshot,
		"deep":     p.isDeep(),
	} {
		if has {
			traits = append(traits, trait)
		}
	}
	slices.Sort(traits[3:])
	return fmt.Sprintf("seed %d (%s; to %s, %s, %d workers)",
		p.seed, strings.Join(traits, ", "), p.sink.name, p.sequencing, p.workers)
}

func (p plan) schedule() string {
	var b strings.Builder
	for _, e := range slices.Concat(p.lanes...) {
		fmt.Fprintf(&b, "  at %s for %s: %s (%d)\n", e.at, e.lasts, e.name, e.pick)
	}
	if p.standstill != nil {
		fmt.Fprintf(&b, "  then: %s\n", p.standstill.name)
	}
	return b.String()
}

func TestASeedFixesItsScheduleAndFourLapsCoverEverything(t *testing.T) {
	const forms = 4
	combinations, plans := make(map[string]bool), ""
	for seed := range uint64(forms * len(pairings())) {
		p := newPlan(seed + 1)
		require.Equal(t, p.schedule(), newPlan(seed+1).schedule())
		_, err := simulator.NewWriter(p.workload)
		require.NoError(t, err, p)
		combinations[fmt.Sprint(p.workload.Dialect, p.workload.Mutable, p.sink.name, p.sequencing)] = true
		plans += p.String() + p.schedule()
		t.Log(p) // -v lists the seeds
	}
	require.Len(t, combinations, forms*len(pairings()))
	for _, lane := range append(lanes(), lane{faults: operations()}, lane{faults: standstills()}) {
		for _, f := range lane.faults {
			require.Contains(t, plans, f.name)
		}
	}
	for _, trait := range []string{
		string(generated), string(written), string(emulated), "strict", "snapshot", "deep", "120h",
	} {
		require.Contains(t, plans, trait)
	}
}
