package simulation

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/tideline-cdc/tideline"
)

const pipelineName = "orders"

// A shaped plan leaves out the rows of the first table whose ID is 1 modulo this, and masks a column of the others.
const (
	filterModulus = 5
	maskedColumn  = "a"
)

// A climate says which faults a run has.
type climate string

const (
	// A stormy run has all of them. Only there may a change be repeated.
	stormy climate = "stormy"
	// A calm run has operators, and workers that stop in good order.
	calm climate = "calm"
	// A stalling run has the default settings, no operator, and a metadata database that stalls for all workers.
	stalling climate = "stalling"
)

var sequencings = []tideline.Sequencing{
	tideline.SequencingAuto, tideline.SequencingWorkflow, tideline.SequencingExpress, tideline.SequencingTransaction,
}

// A plan is all that a seed decides before its run.
type plan struct {
	// target is the Makefile's that runs it.
	target  string
	seed    uint64
	climate climate
	// day is how long the faults and the source's commits go on. pause is the mean time between two faults.
	day, pause     time.Duration
	workers, slots int
	// settings has only what the pipeline's file would: see [withDefaults].
	settings tideline.Pipeline
	workload workload
	// firstEnd is how long after the run's start the pipeline ends at first. Zero is never.
	firstEnd time.Duration
	// steady keeps the sequencing that it begins with.
	steady bool
	// deletes lets the operator delete the pipeline, and start it afresh.
	deletes bool
	// hasOutcast adds a worker that the metadata database comes to refuse for good.
	hasOutcast bool
	// flickers has the sink refuse a table for a moment, again and again, beside the other faults.
	flickers bool
	// sinkLatency is the most that a healthy sink takes over a write.
	sinkLatency time.Duration
}

// newPlan makes keys few and limits tiny, so that rare paths are common. A third of
// the plans keep the default timers and limits.
func newPlan(seed uint64, day time.Duration) *plan {
	d := newDice(seed, forPlan)
	p := &plan{
		target: "sim", seed: seed, climate: pick(d, calm, stalling, stormy, stormy, stormy, stormy, stormy, stormy),
		day: day, pause: pick(d, day/150, day/40, day/15),
		workers: 3 + d.below(2), workload: newWorkload(d, day),
		firstEnd: pick(d, 0, day/5, day/2), steady: !d.oneIn(3),
	}
	p.settings.Sequencing = pick(d, sequencings...)
	p.settings.Source.Snapshot = d.oneIn(4)
	if d.oneIn(3) {
		table := tables[0].Name
		p.settings.Source.Where = map[string]string{table: fmt.Sprintf("row.id %% %d != 1", filterModulus)}
		p.settings.Source.Mask = map[string]map[string]tideline.Mask{table: {maskedColumn: tideline.MaskRedact}}
	}
	if seed%2 == 0 {
		p.settings.Sink.Watermarks = tideline.Duration(3 * time.Second)
	}
	if p.settings.Sequencing == tideline.SequencingExpress && seed%3 != 0 { // as the pipeline file requires
		p.settings.Sink.FlushInterval = tideline.Duration(20 * time.Second)
		p.steady = true
	}
	switch p.climate {
	case stalling:
		p.firstEnd = 0
		p.steady = true
		return p
	case stormy:
		p.deletes = d.oneIn(5)
		p.hasOutcast = d.oneIn(6)
		if p.keepsTransactions() { // two writers can meet only if a write takes time
			p.sinkLatency = time.Second
		}
	}
	if !d.oneIn(3) {
		p.tighten(d)
	}
	if p.climate == stormy && !p.keepsTransactions() && d.oneIn(4) {
		p.addFlicker()
	}
	return p
}

// addFlicker has few rows change often, on several workers at once, and with little else going wrong.
// Only then does a row change again before its worker has recounted the queues.
func (p *plan) addFlicker() {
	p.flickers = true
	p.pause = p.day / 15
	p.settings.Sequencing = tideline.SequencingExpress
	p.settings.Shards = 0
	p.workload.keys = 4
	p.workload.partitions = 4
	p.workload.largestTransaction = 4
	p.workload.live = int(p.day / (time.Second / 4))
}

func (p *plan) tighten(d *dice) {
	p.slots = pick(d, 0, 0, 0, 2)
	p.settings.Shards = pick(d, 1, 3, 8)
	p.settings.Source.HeartbeatInterval = tideline.Duration(pick(d, 2*time.Second, 10*time.Second))
	p.settings.Sink.Timeout = tideline.Duration(pick(d, 2*time.Second, 30*time.Second))
	p.settings.Limits = tideline.Limits{
		KeysInFlight: pick(d, 1, 4, 20), HeldKeys: pick(d, 2, 100), QueuedBytes: pick[int64](d, 1<<14, 1<<30),
	}
	if p.steady && !p.keepsTransactions() && d.oneIn(3) {
		p.settings.OnBadChange = tideline.DeadLetter
	}
}

// keepsTransactions reports whether the promises of `sequencing: transaction` hold for the whole run.
func (p *plan) keepsTransactions() bool {
	return p.steady && p.settings.Sequencing == tideline.SequencingTransaction
}

func (p *plan) isShaped() bool { return p.settings.Source.Mask != nil }

func newWorkload(d *dice, day time.Duration) workload {
	return workload{
		mutable: d.oneIn(2), groupsChildren: d.oneIn(2), partitions: pick(d, 1, 4, 9), reshapes: pick(d, 0, 10, 40),
		keys: pick(d, 4, 12, 150), largestTransaction: pick(d, 1, 4),
		backlog: pick(d, 20, 600), span: pick(d, time.Minute, time.Hour),
		live: int(day / pick(d, 2*time.Second, time.Second/2)), day: day,
	}
}

// defaults has the settings of a file that says only what it must, for each sequencing.
// The parser would bring in every sink's client, so a test of package pipelinefile holds this copy to it.
//
//go:embed testdata/defaults.json
var defaults []byte

func withDefaults(given tideline.Pipeline) (tideline.Pipeline, error) {
	var bySequencing map[tideline.Sequencing]tideline.Pipeline
	if err := json.Unmarshal(defaults, &bySequencing); err != nil {
		return given, err
	}
	settings := bySequencing[given.Sequencing]
	// These are encoded even when they are empty.
	given.Source.Database = settings.Source.Database
	given.Source.Stream = settings.Source.Stream
	given.Sink.Type = settings.Sink.Type
	file, err := json.Marshal(given)
	err = errors.Join(err, json.Unmarshal(file, &settings))
	return settings, err
}

func (p *plan) String() string {
	s := p.settings
	w := p.workload
	return fmt.Sprintf("seed %d: %s, %s (steady %t), %d workers with %d slots (outcast %t), %d shards, limits %+v, "+
		"onBadChange %q, snapshot %t, shaped %t, flickers %t, first end %s, flush %s; "+
		"%d partitions (mutable %t), %d reshapes, %d keys, %d changes in %s and %d live",
		p.seed, p.climate, s.Sequencing, p.steady, p.workers, p.slots, p.hasOutcast, s.Shards, s.Limits,
		s.OnBadChange, s.Source.Snapshot, p.isShaped(), p.flickers, p.firstEnd, time.Duration(s.Sink.FlushInterval),
		w.partitions, w.mutable, w.reshapes, w.keys, w.backlog, w.span, w.live)
}
