package write

import (
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
	"github.com/tideline-cdc/tideline/internal/wait"
)

// This file decides who is to blame for a failed write. Blame needs evidence,
// and takes the smallest scope that the evidence supports.

const (
	// A key is blamed for a failure that the sink does not call a bad change once
	// it has failed alone this often, over this long, though a later write succeeded.
	leastStrikes = 3
	leastFailing = 2 * time.Second
	// It takes far more for a while after all of a write that had failed has gone
	// through, as the sink then fails by itself.
	mostStrikes = 12
	flakyFor    = time.Minute
	// This many failures in a row slow the writer, whoever may be to blame.
	failuresToSlow = 4
	// A timeout has taken longer than several failures would.
	timeoutWeight = 2
	// One success is evidence against this many keys. Past that, an outage has begun.
	blamesPerSuccess = 8
	// A write that is throttled this often in a row may have a row that always is.
	throttlesToSplit = 3
	// Each step of the search costs a whole timeout, so it takes fewer.
	timeoutParts = 16
	lastRunWait  = 2 * time.Second

	// When no write at all succeeds, sick keys look like an outage. A few go to
	// their queues on suspicion, or sick keys that are all that is left of a
	// partition would block its children for ever. Only a few, or an outage would
	// pile up workflows.
	suspectBurst    = 8
	suspectInterval = 10 * time.Second
	mostSuspects    = 10_000

	// MostLettersInARow is how many changes become dead letters while the sink
	// accepts nothing. A wrong secret makes every change look bad.
	MostLettersInARow = 25
)

// evidence is what the writes so far say of the sink.
type evidence struct {
	deadLetters bool
	// lastSuccess is the greatest serial number of a write that succeeded.
	lastSuccess int64
	// blamed and letters count verdicts since then.
	blamed, letters int
	// failures counts the writes since then that failed for no known reason.
	failures int
	flakyAt  time.Time
	// suspects has the records of keys that went back to their queues unblamed.
	suspects  map[rowcodec.RowID]record
	suspicion *rate.Limiter
	tables    map[string]*table

	// failure is the last one that may be the sink's own, while it stands.
	failure *Failure
	// refusal is the last bad change, while too many in a row keep the rest from the dead letters.
	refusal *Failure
}

func newEvidence(deadLetters bool) evidence {
	return evidence{
		deadLetters: deadLetters, suspects: make(map[rowcodec.RowID]record), tables: make(map[string]*table),
		suspicion: rate.NewLimiter(rate.Every(suspectInterval), suspectBurst),
	}
}

// A record is the failures in a row of one run.
type record struct {
	// first is the serial number of the first, and since its time.
	first int64
	since time.Time
	// strikes counts those that speak against the key.
	strikes int
}

func (r *record) note(w *write) {
	if r.first == 0 {
		r.first, r.since = w.serial, w.began
	}
}

func (e *evidence) isFlaky(now time.Time) bool { return now.Before(e.flakyAt.Add(flakyFor)) }

func (e *evidence) isEnough(r record, now time.Time) bool {
	return now.Sub(r.since) >= leastFailing &&
		(r.strikes >= mostStrikes || r.strikes >= leastStrikes && !e.isFlaky(now))
}

// takeSuccess takes in a write that succeeded.
func (p *policy) takeSuccess(w *write, now time.Time) {
	p.lastSuccess = max(p.lastSuccess, w.serial)
	p.blamed = 0
	p.letters = 0
	p.failures = 0
	p.refusal = nil
	for _, r := range w.runs {
		if r.undelivered == nil || w.held {
			continue
		}
		*r.undelivered--
		if *r.undelivered == 0 {
			p.flakyAt = now
		}
	}
	if p.setbacks == 0 {
		p.failure = nil
	}
	if len(p.suspects)+len(p.tables) == 0 {
		return
	}
	for _, r := range w.runs {
		delete(p.suspects, r.Row)
		if t := p.tables[r.table()]; t != nil {
			delete(p.tables, r.table())
			p.resubmit(t.waiting)
		}
	}
}

// holdPutOff blames the keys that the sink has put off for long, now that it takes
// others. They sit the time out in their queues, and the position moves on.
func (p *policy) holdPutOff(now time.Time) {
	for p.blamed < blamesPerSuccess {
		i := slices.IndexFunc(p.parts, func(pt part) bool { return pt.putOff != nil && p.lastSuccess > pt.since })
		if i < 0 {
			return
		}
		pt := p.parts[i]
		p.parts, p.blamed = slices.Delete(p.parts, i, i+1), p.blamed+1
		p.refuse(pt.runs[0], pt.putOff, now)
	}
}

func (p *policy) blame(w *write, f *Failure, now time.Time) {
	switch {
	case len(w.runs) == 0:
	case w.isOfTransactions():
		p.searchTransactions(w, f, now)
	case f.SlowDown:
		p.slowDown(w, f, now)
	case slices.ContainsFunc(w.runs, func(r *Run) bool { return r.table() == f.Table }):
		p.again(w, part{runs: w.runs})
		p.holdTable(f.Table, f, now)
	case len(p.tables) > 0 && p.refuseHeldTables(w, f, now):
	case slices.ContainsFunc(w.runs, func(r *Run) bool { return r.firstNamed(f) >= 0 }):
		p.refuseNamed(w, f, now)
	case f.Class == tideline.BadChange && w.shared:
		p.search(w)
	case f.Class == tideline.BadChange && w.runs[0].sending > 1:
		w.runs[0].most = w.runs[0].sending / 2
		p.again(w, part{runs: w.runs})
	case f.Class == tideline.BadChange:
		p.refuse(w.runs[0], f, now)
	default:
		p.suspect(w, f, now)
	}
}

// split has the write's runs go again in n parts, the first part first.
func (p *policy) split(w *write, n int, like part) {
	for _, runs := range slices.Backward(slices.Collect(slices.Chunk(w.runs, (len(w.runs)+n-1)/n))) {
		like.runs = runs
		p.again(w, like)
	}
}

func (r *Run) firstNamed(f *Failure) int {
	if len(f.refused) == 0 {
		return -1
	}
	return slices.IndexFunc(r.Changes[r.Sent:r.Sent+r.sending], func(c *rowcodec.Change) bool { return f.Names(c.ID) })
}

func (p *policy) refuseNamed(w *write, f *Failure, now time.Time) {
	var others []*Run
	for _, r := range w.runs {
		switch i := r.firstNamed(f); {
		case i < 0:
			others = append(others, r)
		case i == 0:
			p.refuse(r, &Failure{SinkError: f.refused[r.Changes[r.Sent].ID]}, now)
		default: // the changes before it go first
			r.most = i
			p.again(w, part{runs: []*Run{r}})
		}
	}
	p.again(w, part{runs: others})
}

// refuse blames a run that failed alone.
func (p *policy) refuse(r *Run, f *Failure, now time.Time) {
	delete(p.suspects, r.Row)
	if f.Class == tideline.BadChange {
		r.Failures++
		if p.deadLetters && p.letters < MostLettersInARow {
			p.letters++
			p.settle(r, ChangeRefused, f)
			return
		} else if p.deadLetters {
			p.refusal = f
		}
	}
	if !p.countAgainstTable(r, f, now) {
		p.settle(r, KeyRefused, f)
	}
}

func (p *policy) slowDown(w *write, f *Failure, now time.Time) {
	p.throttled(w, f, now)
	p.failure = f
	first := w.runs[0]
	first.throttles++
	switch {
	case first.throttles >= throttlesToSplit && len(w.runs) > 1:
		for _, r := range w.runs {
			r.throttles = throttlesToSplit
		}
		p.split(w, 2, part{since: w.serial})
	case first.throttles >= mostStrikes && w.isPart && p.lastSuccess > w.since:
		p.refuse(first, f, now)
	case w.isPart || first.throttles >= throttlesToSplit:
		p.again(w, part{runs: w.runs, since: w.serial})
	default:
		p.resubmit(w.runs)
	}
}

// suspect is for a failure that could be a key's or the sink's.
func (p *policy) suspect(w *write, f *Failure, now time.Time) {
	r, alone := w.runs[0], !w.shared
	sinkWorks := p.lastSuccess > w.since ||
		alone && r.record.first != 0 && p.lastSuccess > r.record.first && p.blamed < blamesPerSuccess
	if !w.held {
		p.obey(f, now)
		if f.TimedOut {
			p.timedOut(w)
		}
		p.failures++
		if !sinkWorks || p.failures >= failuresToSlow && p.isFlaky(now) {
			p.failed(w, f, p.isFlaky(now), now)
			p.failure = f
		}
	}
	undelivered := new(len(w.runs))
	for _, r := range w.runs {
		r.record.note(w)
		if f.TimedOut && !alone {
			r.record.strikes = timeoutWeight
		} else {
			r.undelivered = undelivered
		}
	}
	later := part{since: w.serial, notBefore: now.Add(f.RetryAfter), unlessAfter: w.since}
	switch {
	case alone && f.TimedOut && r.sending > p.size: // its size is the likelier cause
		p.again(w, part{runs: w.runs, since: w.serial})
	case alone:
		p.suspectKey(w, f, sinkWorks, now)
	case f.TimedOut:
		p.split(w, timeoutParts, later)
	default:
		p.split(w, 2, later)
	}
}

func (p *policy) suspectKey(w *write, f *Failure, sinkWorks bool, now time.Time) {
	r := w.runs[0]
	// On a flaky sink, a failure that follows another's is no news.
	counts := sinkWorks && (p.failures <= 1 || !p.isFlaky(now))
	r.Failures++
	if counts && f.TimedOut {
		r.record.strikes += timeoutWeight
	} else if counts {
		r.record.strikes++
	}
	enough := p.isEnough(r.record, now) || f.RetryAfter > BriefRetryAfter
	switch {
	case w.held:
		p.refuse(r, f, now)
	case enough && sinkWorks && p.blamed < blamesPerSuccess:
		p.blamed++
		p.refuse(r, f, now)
	case (r.Failures >= leastStrikes || f.TimedOut) && !sinkWorks && f.RetryAfter == 0 && p.suspicion.AllowN(now, 1):
		p.remember(r)
		p.settle(r, Suspected, f)
	case r.isStored():
		p.remember(r)
		p.settle(r, Failed, f)
	default:
		next := part{
			runs:      w.runs,
			since:     w.serial,
			notBefore: now.Add(max(wait.Backoff(r.Failures, firstBackoff, lastRunWait), f.RetryAfter)),
		}
		if f.RetryAfter > BriefRetryAfter {
			next.putOff = f
		}
		// At the bottom, or the same few runs would be all that is ever tried.
		p.parts = slices.Insert(p.parts, 0, next)
	}
}

func (p *policy) remember(r *Run) {
	if len(p.suspects) >= mostSuspects {
		clear(p.suspects)
	}
	p.suspects[r.Row] = r.record
}
