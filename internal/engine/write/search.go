package write

import (
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file finds the bad changes in a write that the sink has refused without
// naming them. It is group testing. Where bad rows are rare, both halves go again
// at once. Where they are many, nearly every half would fail as well, so the runs
// are sifted: sent in groups that are somewhat more likely to pass than not.
//
// What the search infers only chooses the next write. A run is blamed when it has
// failed alone.

// fewRuns are bisected one half at a time. That spares requests, and keeps the other half waiting.
const fewRuns = 32

// A lead is what the search makes of a part.
type lead uint8

const (
	// A part without a lead goes whole.
	_ lead = iota
	// toSift may have bad runs, and goes a group at a time.
	toSift
	// toBisect has a bad run. Its first half goes, and the second waits for the answer.
	toBisect
)

// sparse is a gap at which the groups are as large as writes can be.
const sparse = 4 * MaxChanges

// A density is how close together bad runs have been.
type density struct {
	// gap is a moving average of the runs delivered between two that the search has
	// found, and clean counts those since the last.
	gap, clean float64
}

func (d *density) passed(runs int) { d.clean = min(d.clean+float64(runs), sparse) }

// densityMemory is about how many bad runs the average remembers.
const densityMemory = 4

func (d *density) found() { d.gap, d.clean = d.gap+(d.clean-d.gap)/densityMemory, 0 }

// group is half the gap: more than half of such groups pass, and smaller ones would
// take more requests. A gap that is already longer than usual counts before it has ended.
func (d *density) group() int { return max(int(d.gap+max(d.clean-d.gap, 0)/2)/2, 1) }

// A streak is full writes in a row that were refused at their first try, and had rows of one table.
type streak struct {
	streakTable   string
	streakRefused int
}

// hopelessStreak is the length from which the next such write is taken to fail too.
const hopelessStreak = 3

// isHopeless reports whether a fresh write is better sifted untried. A search
// that has ended proves nothing of it.
func (p *policy) isHopeless(w *write) bool {
	return p.streakRefused >= hopelessStreak && len(p.parts) > 0 && w.full && w.isAllOf(p.streakTable)
}

func (w *write) isAllOf(table string) bool {
	return !slices.ContainsFunc(w.runs, func(r *Run) bool { return r.table() != table })
}

// search goes on from a write of several runs that was refused.
func (p *policy) search(w *write) {
	if table := w.runs[0].table(); w.full && !w.isPart && w.isAllOf(table) {
		if table != p.streakTable {
			p.streak = streak{streakTable: table}
		}
		p.streakRefused++
	}
	switch n := len(w.runs); {
	case n > 2*p.group():
		p.again(w, part{runs: w.runs, since: w.serial, lead: toSift})
	case n <= fewRuns:
		p.again(w, part{runs: w.runs, since: w.serial, lead: toBisect})
	default:
		p.split(w, 2, part{since: w.serial, lead: toSift})
	}
}

// portion returns how many of a part's runs its next write may have.
func (p *policy) portion(pt part) int {
	switch pt.lead {
	case toSift:
		return min(p.group(), len(pt.runs))
	case toBisect:
		return max(len(pt.runs)/2, 1)
	default:
		return len(pt.runs)
	}
}

// resume deals with the half that has waited for a write. If the write passed, the
// bad run is in that half. If not, nothing is known of it, and it joins others like it.
func (p *policy) resume(w *write, passed bool) {
	parts := p.parts
	if w.held {
		parts = p.heldParts
	}
	switch last := len(parts) - 1; {
	case len(w.otherHalf) == 0:
	case passed:
		p.again(w, part{runs: w.otherHalf, since: w.serial, lead: toBisect})
	case last >= 0 && parts[last].lead == toSift:
		parts[last].runs, parts[last].since = slices.Concat(w.otherHalf,
			parts[last].runs), max(parts[last].since, w.serial)
	default:
		p.again(w, part{runs: w.otherHalf, since: w.serial, lead: toSift})
	}
}

func (w *write) isOfTransactions() bool { return len(w.runs) == 1 && w.runs[0].isOfTransactions() }

// wholeTransactions returns how many of the leading changes make whole transactions: at
// most n, unless the first has more.
func wholeTransactions(changes []*rowcodec.Change, n int) int {
	for i := n; i > 0; i-- {
		if changes[i-1].Transaction.Last {
			return i
		}
	}
	for n < len(changes) && !changes[n-1].Transaction.Last {
		n++
	}
	return n
}

// searchTransactions halves a write of transactions that has failed, since what comes
// before the one at fault can still go. Nothing is blamed: all else waits behind that one.
func (p *policy) searchTransactions(w *write, f *Failure, now time.Time) {
	r := w.runs[0]
	least := 1
	if r.Origin == FromTransactions {
		least = wholeTransactions(r.Changes[r.Sent:], 1)
	}
	maybeContent := f.Class != tideline.Transient || f.TimedOut || r.Failures >= leastStrikes
	if f.TimedOut {
		p.timedOut(w)
	}
	if r.sending > least && maybeContent && !f.SlowDown {
		r.most = r.sending / 2
		if f.Class != tideline.Transient {
			p.again(w, part{runs: w.runs})
			return
		}
	}
	r.Failures++
	p.paused = now.Add(max(wait.Backoff(r.Failures, firstBackoff, transientBackoff), f.RetryAfter))
	p.pausedAt = w.serial
	r.Verdict, r.Failure = Failed, f
	p.settled = append(p.settled, r)
}
