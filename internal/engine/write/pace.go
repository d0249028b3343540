package write

import (
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// Slots are concurrent writes. More than a few help only once batches are
	// full: until then, waiting for a slot just makes the next batch larger.
	firstSlots   = 4
	mostSlots    = 32
	partialSlots = 2
	// firstSize is low enough for a sink that takes its time over each change.
	firstSize = 128

	firstBackoff     = 50 * time.Millisecond
	transientBackoff = 5 * time.Second
	operatorBackoff  = 15 * time.Second

	// A Retry-After up to this long binds the whole sink. A longer one, unless it
	// says to slow down, may be about something in the request: after this time
	// other changes are tried once, and if they get it too, everything waits.
	BriefRetryAfter = 5 * time.Second

	// The gap between the starts of writes that a rate limit brings about.
	firstGap = 10 * time.Millisecond
	lastGap  = 500 * time.Millisecond
)

// A pace is how hard the sink can be driven: how many writes, how large, how soon.
type pace struct {
	timeout time.Duration
	slots   float64
	size    int
	gap     time.Duration
	// typical is how long a write that succeeds takes.
	typical time.Duration

	// Nothing starts before firm. Nothing starts before paused either, unless a
	// write after the one numbered pausedAt succeeds.
	firm, paused time.Time
	pausedAt     int64
	// setbacks counts rounds of failure in a row. Writes that were out together
	// fail together, and count once.
	setbacks int
}

func newPace(timeout time.Duration) pace {
	return pace{timeout: timeout, slots: firstSlots, size: firstSize, typical: time.Second / overdueFactor}
}

// A write that takes this many times as long as usual gives up its slot, so that
// it delays only its own keys.
const (
	overdueFactor = 4
	leastOverdue  = 250 * time.Millisecond
)

func (p *pace) overdue() time.Duration { return max(overdueFactor*p.typical, leastOverdue) }

func (p *pace) notBefore() time.Time { return latest(p.firm, p.paused) }

func (p *pace) started(now time.Time) { p.firm = now.Add(p.gap) }

func (p *pace) succeeded(w *write, now time.Time) {
	took := now.Sub(w.began)
	p.typical += (took - p.typical) / overdueFactor
	if w.serial > p.pausedAt {
		p.paused, p.setbacks = time.Time{}, 0
	}
	p.gap -= p.gap / 16
	if p.gap < time.Millisecond {
		p.gap = 0
	}
	if p.slots < partialSlots || w.full && took < p.timeout/4 {
		p.slots = min(p.slots+1/p.slots, mostSlots)
	}
	switch {
	case w.changes < p.size && !w.wantedMore:
	case took < p.timeout/4:
		p.size = min(2*p.size, MaxChanges)
	case took < p.timeout/2:
		p.size = min(p.size+p.size/8+1, MaxChanges)
	}
}

func (p *pace) backOff(w *write, class tideline.ErrorClass) time.Duration {
	if w.setbacks == p.setbacks {
		p.setbacks++
	}
	if class == tideline.NeedsOperator {
		return wait.Backoff(p.setbacks, firstBackoff, operatorBackoff)
	}
	return wait.Backoff(p.setbacks, firstBackoff, transientBackoff)
}

func (p *pace) widenGap() { p.gap = min(max(2*p.gap, firstGap), lastGap) }

// throttled leaves fewer writes, and so larger ones.
func (p *pace) throttled(w *write, f *Failure, now time.Time) {
	if w.setbacks == p.setbacks {
		p.slots = max(p.slots/2, 1)
		p.widenGap()
	}
	p.pausedAt = w.serial
	p.firm = latest(p.firm, now.Add(max(p.backOff(w, f.Class), f.RetryAfter)))
}

// failed is for a failure that may be the sink's own. Two slots stay, so that
// one half of a write can show that the other is at fault. A sink that fails now
// and then may be limiting its rate without saying so.
func (p *pace) failed(w *write, f *Failure, flaky bool, now time.Time) {
	if w.setbacks == p.setbacks {
		p.slots = max(p.slots/2, partialSlots)
		if flaky && p.setbacks == 0 {
			p.widenGap()
		}
	}
	pause := p.backOff(w, f.Class)
	if f.RetryAfter <= BriefRetryAfter || p.setbacks > 1 {
		pause = max(pause, f.RetryAfter)
	} else {
		pause = BriefRetryAfter
	}
	p.paused, p.pausedAt = latest(p.paused, now.Add(pause)), w.since
}

// obey makes the whole sink wait for a brief Retry-After, whoever is to blame.
func (p *pace) obey(f *Failure, now time.Time) {
	if f.RetryAfter <= BriefRetryAfter {
		p.firm = latest(p.firm, now.Add(f.RetryAfter))
	}
}

// timedOut takes it that the write was too large, or one of too many.
func (p *pace) timedOut(w *write) {
	if 4*w.changes > p.size {
		p.size = max(w.changes/4, 1)
	}
	p.slots = max(p.slots*3/4, partialSlots)
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// RetryDelay is the one schedule of probes: how long a stored queue whose head has failed
// so often in a row waits before it is tried again.
func RetryDelay(class tideline.ErrorClass, failures int) time.Duration {
	switch class {
	case tideline.NeedsOperator, metadata.TableRefused:
		return wait.Backoff(failures, lastProbe, LongestRetryDelay)
	case tideline.BadChange:
		return wait.Backoff(failures, firstRefusedRetry, LongestRetryDelay)
	default:
		return wait.Backoff(failures, firstProbe, LongestRetryDelay)
	}
}

// firstRefusedRetry spares Temporal the tries that come before anyone can have mended the cause.
const firstRefusedRetry = 2 * time.Second

// LongestRetryDelay lets a key's workflow notice within 30 s that its detector was terminated.
const LongestRetryDelay = 20 * time.Second
