package write

import (
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// RefusalsToHoldTable is how many of a table's keys must be refused in a row
	// for the table to be blamed, if the sink does not say so itself.
	RefusalsToHoldTable = 64
	// Other workers' refusals count too, once this many in a row are a worker's own.
	// Several would otherwise reach limits.heldKeys, and pause every table, first.
	ownRefusalsToHoldTable = 8

	firstProbe = 250 * time.Millisecond
	lastProbe  = 5 * time.Second
)

// A table is one that the sink has refused something of, and taken nothing of since.
type table struct {
	refusals int
	// heldBefore is how many of its keys all workers had held before those refusals.
	heldBefore int
	// failure is set while the table is held. One change at a time then probes it.
	failure   *Failure
	probes    int
	nextProbe time.Time
	// waiting are runs from the table's queue.
	waiting []*Run
}

func (p *policy) tableOf(name string) *table {
	if p.tables[name] == nil {
		p.tables[name] = &table{heldBefore: p.heldKeys(name)}
	}
	return p.tables[name]
}

func (p *policy) isHeld(r *Run) bool {
	t := p.tables[r.table()]
	return t != nil && t.failure != nil
}

// countAgainstTable reports whether a key's refusal has made its table held.
func (p *policy) countAgainstTable(r *Run, f *Failure, now time.Time) bool {
	name := r.table()
	if r.Origin != FromHeldKey { // that one was counted when it became held
		p.tableOf(name).refusals++
	}
	t := p.tables[name]
	if t == nil || t.refusals < ownRefusalsToHoldTable {
		return false
	}
	own := t.refusals >= RefusalsToHoldTable && r.Origin != FromHeldKey
	if !own && p.heldKeys(name)-t.heldBefore < RefusalsToHoldTable {
		return false
	}
	p.holdTable(r.table(), f, now)
	p.turnAway(r)
	return true
}

func (p *policy) holdTable(name string, f *Failure, now time.Time) {
	t := p.tableOf(name)
	if t.failure == nil {
		t.probes, t.nextProbe = 0, now.Add(max(firstProbe, f.RetryAfter))
	}
	t.failure = f
	for _, r := range p.remove(func(r *Run) bool { return r.table() == name }) {
		p.turnAway(r)
	}
}

func (p *policy) turnAway(r *Run) {
	if t := p.tables[r.table()]; r.Origin == FromTableQueue {
		t.waiting = append(t.waiting, r)
	} else {
		p.settle(r, TableRefused, t.failure)
	}
}

// refuseHeldTables reports whether a failed write had changes of a held table,
// which then explain it.
func (p *policy) refuseHeldTables(w *write, f *Failure, now time.Time) bool {
	i := slices.IndexFunc(w.runs, p.isHeld)
	if i < 0 {
		return false
	}
	name := w.runs[i].table()
	if w.shared {
		f = p.tables[name].failure
	}
	p.again(w, part{runs: w.runs})
	p.holdTable(name, f, now)
	return true
}

// divert takes a run of a held table, as its probe if one is due.
func (p *policy) divert(r *Run, now time.Time) bool {
	if !p.isHeld(r) {
		return false
	}
	if t := p.tables[r.table()]; t.nextProbe.After(now) || r.Origin == FromTableQueue {
		p.turnAway(r)
	} else {
		p.probe(t, r, now)
	}
	return true
}

func (p *policy) probe(t *table, r *Run, now time.Time) {
	t.probes++
	t.nextProbe = now.Add(max(wait.Backoff(t.probes, firstProbe, lastProbe), t.failure.RetryAfter))
	r.most = 1
	p.heldParts = append(p.heldParts, part{runs: []*Run{r}})
}

// probeTables returns when the next probe is due.
func (p *policy) probeTables(now time.Time) (next time.Time) {
	for _, t := range p.tables {
		if len(t.waiting) == 0 {
			continue
		}
		if !t.nextProbe.After(now) {
			// Each tries another key, far from the last: the table may be blamed
			// for no more than a stretch of bad rows.
			i := (len(t.waiting) - 1) * (3 - t.probes%4) / 3
			p.probe(t, t.waiting[i], now)
			t.waiting = slices.Delete(t.waiting, i, i+1)
		}
		next = soonest(next, t.nextProbe)
	}
	return next
}

// releaseTable lets a held table's changes go again. One more refusal holds it again.
func (p *policy) releaseTable(name string) {
	if t := p.tables[name]; t != nil && t.failure != nil {
		p.resubmit(t.waiting)
		*t = table{refusals: RefusalsToHoldTable - 1, heldBefore: t.heldBefore}
	}
}
