package write

import (
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
)

// This file decides what is written next. Like blame.go and pace.go it does no
// I/O and reads no clock.

const (
	// mostInFlight bounds the writes that are out, overdue ones too.
	mostInFlight = 2 * mostSlots
	heldSlots    = 8
	// After a write with this many changes more are likely to follow, and the next
	// has a moment to fill. A quick sink would otherwise get many small commits.
	busyChanges = 64
	fillTime    = 10 * time.Millisecond
)

// A part is runs that go together and with no others, since they have failed before.
type part struct {
	runs []*Run
	// since is the serial number of the write that they were last in.
	since int64
	// The part waits until notBefore, or until a write after the one numbered
	// unlessAfter succeeds, if that is not zero.
	notBefore   time.Time
	unlessAfter int64
	// putOff is set if it is one run that has failed alone, with a long Retry-After.
	putOff *Failure
	lead   lead
}

// A write is one call of the sink.
type write struct {
	runs    []*Run
	changes int
	serial  int64
	// since is serial, or for a part, the part's. A later write that succeeds
	// shows that the sink works.
	since    int64
	began    time.Time
	setbacks int
	// full is true if more could not have gone into it. held is true if it takes
	// a slot of the held keys.
	full, held, isPart bool
	// wantedMore is true if it was cut short of its size, to end with a transaction.
	wantedMore bool
	// shared is true if it had several runs, of which some may have been withdrawn since.
	shared bool
	// searching is true if its runs were under suspicion together with others.
	searching bool
	// otherHalf waits for the answer to this write. See [toBisect].
	otherHalf []*Run
}

// A policy is the writer's state.
type policy struct {
	pace
	evidence
	density
	streak
	// serial allows one write at a time.
	serial bool
	// heldKeys counts a table's keys that any worker has held.
	heldKeys func(table string) int

	fresh        []*Run
	freshChanges int
	// Until fillUntil, fresh runs wait for a full write.
	fillUntil time.Time
	// parts are taken from the end, so that the search for a culprit goes deep first.
	parts, heldParts []part
	partsTurn        bool
	inFlight         []*write
	writes           int64
	// settled are the runs that have their verdicts, and are yet to be returned.
	settled []*Run
}

func newPolicy(timeout time.Duration, deadLetters, serial bool) *policy {
	return &policy{
		pace: newPace(timeout), evidence: newEvidence(deadLetters), density: density{clean: sparse}, serial: serial,
		heldKeys: func(string) int { return 0 },
	}
}

func (p *policy) submit(runs []*Run, now time.Time) {
	var held []*Run
	for _, r := range runs {
		r.Verdict = 0
		r.Failure = nil
		r.record = p.suspects[r.Row]
		r.undelivered = nil
		if r.record.first != 0 {
			r.undelivered = new(1)
		}
		switch {
		case r.isOfTransactions():
			p.parts = append(p.parts, part{runs: []*Run{r}})
		case len(p.tables) > 0 && p.divert(r, now):
		case r.Origin == FromHeldKey:
			held = append(held, r)
		default:
			p.fresh, p.freshChanges = append(p.fresh, r), p.freshChanges+len(r.Changes)-r.Sent
		}
	}
	if len(held) > 0 {
		p.heldParts = slices.Insert(p.heldParts, 0, part{runs: held})
	}
}

// resubmit puts runs before those that have not been tried.
func (p *policy) resubmit(runs []*Run) {
	for _, r := range runs {
		p.freshChanges += len(r.Changes) - r.Sent
	}
	p.fresh = slices.Concat(runs, p.fresh)
}

func (p *policy) again(w *write, next part) {
	switch {
	case len(next.runs) == 0:
	case w.held:
		p.heldParts = append(p.heldParts, next)
	default:
		p.parts = append(p.parts, next)
	}
}

// remove takes the runs that match from all that wait.
func (p *policy) remove(matches func(*Run) bool) (removed []*Run) {
	sift := func(runs []*Run) []*Run {
		return slices.DeleteFunc(runs, func(r *Run) bool {
			if !matches(r) {
				return false
			}
			removed = append(removed, r)
			return true
		})
	}
	p.fresh = sift(p.fresh)
	for _, r := range removed {
		p.freshChanges -= len(r.Changes) - r.Sent
	}
	for _, parts := range []*[]part{&p.parts, &p.heldParts} {
		for i := range *parts {
			(*parts)[i].runs = sift((*parts)[i].runs)
		}
		*parts = slices.DeleteFunc(*parts, func(pt part) bool { return len(pt.runs) == 0 })
	}
	for _, t := range p.tables {
		t.waiting = sift(t.waiting)
	}
	return removed
}

// next returns a write to start now. If there is none, it returns when time alone
// may bring one, or the zero time.
func (p *policy) next(now time.Time) (*write, time.Time) {
	var wake time.Time
	if len(p.tables) > 0 {
		wake = p.probeTables(now)
	}
	if len(p.fresh)+len(p.parts)+len(p.heldParts) == 0 || p.serial && len(p.inFlight) > 0 {
		return nil, wake
	}
	if at := p.notBefore(); at.After(now) {
		return nil, at
	}
	busy, fresh, held, overdue := p.slotsInUse(now)
	if held < heldSlots {
		if w := p.takePart(&p.heldParts, now, &wake); w != nil {
			w.held = true
			return p.start(w, now), now
		}
	}
	if busy >= int(p.slots) || len(p.inFlight)-held >= mostInFlight {
		return nil, soonest(wake, overdue)
	}
	filling := p.fillUntil.After(now)
	if filling && len(p.fresh) > 0 {
		wake = soonest(wake, p.fillUntil)
	}
	freshIsDue := len(p.fresh) > 0 &&
		(fresh < partialSlots && !filling || p.freshChanges >= p.size || p.isFullByBytes())
	p.partsTurn = !p.partsTurn
	if p.partsTurn || !freshIsDue {
		if w := p.takePart(&p.parts, now, &wake); w != nil {
			return p.start(w, now), now
		}
	}
	if !freshIsDue {
		return nil, soonest(wake, overdue)
	}
	w, rest := p.fill(p.fresh)
	for _, r := range w.runs {
		p.freshChanges -= len(r.Changes) - r.Sent
	}
	p.fresh, w.full = rest, len(rest) > 0 || w.changes >= p.size
	if p.isHopeless(w) {
		p.parts = slices.Insert(p.parts, 0, part{runs: w.runs, since: p.writes, lead: toSift})
		return p.next(now)
	} else if w.changes >= busyChanges {
		p.fillUntil = now.Add(fillTime)
	}
	return p.start(w, now), now
}

// isFullByBytes looks at the first run alone, as rows of a stream are much alike.
func (p *policy) isFullByBytes() bool { return p.freshChanges*p.fresh[0].Changes[0].Size() >= MaxBytes }

// slotsInUse also returns when the next write becomes overdue. Of the busy slots,
// fresh ones have runs that have not failed: a search must not keep those waiting.
func (p *policy) slotsInUse(now time.Time) (busy, fresh, held int, overdue time.Time) {
	for _, w := range p.inFlight {
		if at := w.began.Add(p.overdue()); w.held {
			held++
		} else if at.After(now) {
			busy, overdue = busy+1, soonest(overdue, at)
			if !w.isPart {
				fresh++
			}
		}
	}
	return busy, fresh, held, overdue
}

func (p *policy) takePart(parts *[]part, now time.Time, wake *time.Time) *write {
	for i, pt := range slices.Backward(*parts) {
		if pt.notBefore.After(now) && (pt.unlessAfter == 0 || p.lastSuccess <= pt.unlessAfter) {
			*wake = soonest(*wake, pt.notBefore)
			continue
		}
		w, _ := p.fill(pt.runs[:p.portion(pt)])
		rest := pt.runs[len(w.runs):]
		if pt.lead == toBisect {
			w.otherHalf, rest = rest, nil
		}
		(*parts)[i].runs = rest
		if len(rest) == 0 {
			*parts = slices.Delete(*parts, i, i+1)
		}
		w.since = pt.since
		w.isPart = true
		w.full = true
		w.searching = pt.lead != 0
		return w
	}
	return nil
}

// fill makes a write of the leading runs. Only a run that goes alone is cut.
func (p *policy) fill(runs []*Run) (w *write, rest []*Run) {
	w = new(write)
	n, bytes := 0, 0
	for _, r := range runs {
		left := r.Changes[r.Sent:]
		r.sending = 0
		for _, c := range left {
			bytes += c.Size()
			if w.changes+r.sending > 0 && (w.changes+r.sending >= p.size || bytes > MaxBytes) ||
				r.most > 0 && r.sending == r.most {
				break
			}
			r.sending++
		}
		cut := r.sending < len(left)
		if cut && r.Origin == FromTransactions {
			w.wantedMore = r.most == 0
			r.sending = wholeTransactions(left, r.sending)
		}
		if cut && n > 0 {
			break
		}
		n, w.changes = n+1, w.changes+r.sending
		if cut {
			break
		}
	}
	w.runs = slices.Clone(runs[:n])
	clear(runs[:n])
	return w, runs[n:]
}

func (p *policy) start(w *write, now time.Time) *write {
	p.writes++
	w.serial = p.writes
	w.began = now
	w.setbacks = p.setbacks
	if w.since == 0 {
		w.since = w.serial
	}
	p.inFlight = append(p.inFlight, w)
	p.started(now)
	return w
}

// finish takes in the result of a write; f is nil if it succeeded.
func (p *policy) finish(w *write, f *Failure, now time.Time) {
	p.inFlight = slices.DeleteFunc(p.inFlight, func(other *write) bool { return other == w })
	w.shared = len(w.runs) > 1
	w.runs = slices.DeleteFunc(w.runs, isWithdrawn)
	w.otherHalf = slices.DeleteFunc(w.otherHalf, isWithdrawn)
	p.resume(w, f == nil)
	if f != nil {
		if f.Class == tideline.BadChange && w.searching && !w.shared {
			p.found()
		}
		p.blame(w, f, now)
		return
	}
	p.passed(len(w.runs))
	if w.full && !w.isPart {
		p.streak = streak{}
	}
	p.succeeded(w, now)
	p.takeSuccess(w, now)
	p.holdPutOff(now)
	for _, r := range w.runs {
		r.Sent = r.Sent + r.sending
		r.Failures = 0
		r.throttles = 0
		r.record = record{}
		r.undelivered = nil
		switch {
		case r.Sent == len(r.Changes):
			p.settle(r, Delivered, nil)
		case r.isOfTransactions():
			p.settle(r, PartlyDelivered, nil)
		case r.most == 1:
			r.most++ // the change that it looked for may be taken after all
			fallthrough
		default:
			p.again(w, part{runs: []*Run{r}})
		}
	}
}

func (p *policy) settle(r *Run, verdict Verdict, f *Failure) {
	r.Verdict, r.Failure, r.most = verdict, f, 0
	p.settled = append(p.settled, r)
}

// soonest returns the earlier of two times. A zero one is never.
func soonest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
