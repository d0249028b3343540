package chaos_test

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/dev/audit"
	"github.com/tideline-cdc/tideline/internal/dev/simulator"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
)

// A breach is a way to break a promise.
type breach string

const (
	lost                breach = "lost"
	reordered           breach = "reordered"
	wrong               breach = "wrong"
	wentBack            breach = "a row went back"
	falseWatermark      breach = "false watermark"
	retreatingWatermark breach = "retreating watermark"
	shortWatermark      breach = "the last watermark is not past the last change"
	leftoverWorkflow    breach = "leftover workflow"
	leftoverRows        breach = "leftover rows"
	silentStall         breach = "a standstill whose cause status does not name"
	torn                breach = "a torn or misplaced transaction"
)

var endOfTime = time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)

// A verdict holds examples of each breach that was found.
type verdict map[breach][]string

func (v verdict) add(b breach, examples ...string) {
	const kept = 5
	if all := append(v[b], examples...); len(all) > 0 {
		v[b] = all[:min(len(all), kept)]
	}
}

// evidence is all that the checker sees. Its last sample is from after the run.
type evidence struct {
	truth         []simulator.Change
	samples       []sample
	openWorkflows []string
	// storedRows counts the rows of the metadata tables that should be empty.
	storedRows  map[string]int
	standstills []standstill
	// meddled is a key that an operator put out of step. It need only be right in the end.
	meddled string
	// wholeTransactions is true if the pipeline promises those. tornBooks is what
	// a teller saw in a replica.
	wholeTransactions bool
	tornBooks         []string
}

// A sample is the watermark, and what the sink held just after it was read.
type sample struct {
	// reported is what a status would show, and the next round would publish.
	published, reported time.Time
	sink                contents
	// rewound is true if the watermark was moved back on purpose since the last sample.
	rewound bool
}

// contents is what a sink had got at one moment.
type contents interface {
	// lacks names the changes committed before a time that had not arrived.
	lacks(truth []simulator.Change, before time.Time) []string
	// audit adds what is amiss with the changes that had.
	audit(truth []simulator.Change, v verdict)
	// without leaves out one key.
	without(key string) contents
}

// check uses none of Tideline's logic.
func check(e evidence) verdict {
	v := make(verdict)
	last := e.samples[len(e.samples)-1]
	v.add(lost, last.sink.lacks(e.truth, endOfTime)...)
	inStep := slices.DeleteFunc(slices.Clone(e.truth), func(c simulator.Change) bool { return c.Key() == e.meddled })
	last.sink.without(e.meddled).audit(inStep, v)
	for i, s := range e.samples {
		claim := slices.MaxFunc([]time.Time{s.published, s.reported}, time.Time.Compare)
		if missing := s.sink.lacks(inStep, claim); len(missing) > 0 {
			v.add(falseWatermark,
				fmt.Sprintf("%s (published: %s) without %s", clock(claim), clock(s.published), missing[0]))
		}
		if i > 0 && !s.rewound && s.published.Before(e.samples[i-1].published) {
			v.add(retreatingWatermark,
				fmt.Sprintf("from %s to %s", clock(e.samples[i-1].published), clock(s.published)))
		}
	}
	if !last.published.After(e.truth[len(e.truth)-1].Commit) {
		v.add(shortWatermark, clock(last.published))
	}
	for _, s := range e.standstills {
		if !s.namesACause() {
			v.add(silentStall, fmt.Sprintf("%+v", s))
		}
	}
	if writes, ok := last.sink.(deliveries); ok && e.wholeTransactions {
		v.add(torn, audit.CheckTransactions(e.truth, writes)...)
	}
	v.add(torn, e.tornBooks...)
	v.add(leftoverWorkflow, e.openWorkflows...)
	for table, n := range e.storedRows {
		v.add(leftoverRows, fmt.Sprintf("%d in %s", n, table))
	}
	return v
}

func committedBefore(truth []simulator.Change, t time.Time) []simulator.Change {
	n, _ := slices.BinarySearchFunc(truth, t, func(c simulator.Change, t time.Time) int { return c.Commit.Compare(t) })
	return truth[:n]
}

// deliveries are an event sink's writes, in the order of their arrival.
type deliveries [][]tideline.Change

func (d deliveries) without(key string) contents {
	return deliveries{
		slices.DeleteFunc(slices.Concat(d...), func(c tideline.Change) bool { return c.Table+c.Key.String() == key }),
	}
}

func (d deliveries) lacks(truth []simulator.Change, before time.Time) []string {
	return testbed.NewAudit(committedBefore(truth, before), slices.Concat(d...)).Lost
}

func (d deliveries) audit(truth []simulator.Change, v verdict) {
	found := testbed.NewAudit(truth, slices.Concat(d...))
	v.add(reordered, found.Reordered...)
	v.add(wrong, found.Wrong...)
}

// A replica is a sink's contents, by key. A nil row is an absent one.
type replica struct {
	rows audit.Rows
	// history has every state that a row took, oldest first.
	history map[string][]simulator.Row
}

func (r replica) without(key string) contents {
	r.history = maps.Clone(r.history)
	delete(r.history, key)
	return r
}

// lives returns each key's true states. The one at index n follows its nth change.
func lives(truth []simulator.Change) map[string][]simulator.Row {
	states := make(map[string][]simulator.Row)
	for _, c := range truth {
		life := states[c.Key()]
		if life == nil {
			life = []simulator.Row{nil}
		}
		var row simulator.Row
		if c.Op != simulator.Delete {
			row = maps.Clone(c.Keys)
			if c.Op == simulator.Update {
				maps.Copy(row, life[len(life)-1])
			}
			maps.Copy(row, c.New)
		}
		states[c.Key()] = append(life, audit.WithoutNulls(row))
	}
	return states
}

// find returns the first index from which on a life has the state, or -1.
func find(life []simulator.Row, from int, state simulator.Row) int {
	if i := slices.IndexFunc(life[from:], func(row simulator.Row) bool { return maps.Equal(row, state) }); i >= 0 {
		return from + i
	}
	return -1
}

// lacks lets a later state stand for a change, since a replica folds them.
func (r replica) lacks(truth []simulator.Change, before time.Time) (missing []string) {
	states := lives(truth)
	for _, c := range committedBefore(truth, before) {
		if find(states[c.Key()], c.Counter, r.rows[c.Key()]) < 0 {
			missing = append(missing, fmt.Sprintf("change %d of %s, which is %v", c.Counter, c.Key(), r.rows[c.Key()]))
		}
	}
	return missing
}

func (r replica) audit(truth []simulator.Change, v verdict) {
	states := lives(truth)
	for key, history := range r.history {
		reached := 0
		for _, state := range history {
			if next := find(states[key], reached, state); next >= 0 {
				reached = next
			} else if earlier := find(states[key], 0, state); earlier >= 0 {
				v.add(wentBack, fmt.Sprintf("%s from change %d to %d", key, reached, earlier))
			} else {
				v.add(wrong, fmt.Sprintf("%s was never %v", key, state))
			}
		}
	}
}
