package temporal

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	// paceWindow is the period of Temporal's limits. The pace changes at most
	// once in it, since calls that were out together are refused together.
	paceWindow = time.Second
	// leastRate lets calls find out that a limit has passed.
	leastRate = 2
	// growth is slow, since Temporal refuses workers' polls before it refuses
	// starts and signals: polls get only what the sink leaves of a limit.
	// From half a limit to the whole takes 35 s.
	growth = 1.02
	// callTime is ample for one call.
	callTime = 500 * time.Millisecond
)

var errPaced = errors.New("the write is too large for the present rate")

// A pace limits the calls a second of all writes together. It is halved when
// Temporal throttles one, and then grows with time.
type pace struct {
	limiter *rate.Limiter
	// ceiling is sink.rate.
	ceiling rate.Limit

	mu               sync.Mutex
	changed, reduced time.Time
	// accepted counts calls in the window that began at since, and before in the one before it.
	accepted, before int
	since            time.Time
}

func newPace(setting int) *pace {
	ceiling := rate.Inf
	if setting > 0 {
		ceiling = rate.Limit(setting)
	}
	// The burst makes up for timers that fire late.
	const burstsPerWindow = 20
	return &pace{limiter: rate.NewLimiter(ceiling, 1+setting/burstsPerWindow), ceiling: ceiling}
}

// wait returns when a call may go. It fails at once if that would leave the call
// too little time, so that the write reports a rate limit and not a timeout.
func (p *pace) wait(ctx context.Context) error {
	turn := p.limiter.Reserve()
	delay := turn.Delay()
	if delay == 0 {
		return nil
	}
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline)-delay < callTime {
		turn.Cancel()
		return errPaced
	}
	return wait.Sleep(ctx, delay)
}

func (p *pace) succeeded(now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.turnWindow(now)
	p.accepted++
	limit, windows := p.limiter.Limit(), float64(now.Sub(p.changed)/paceWindow)
	if limit == p.ceiling || windows < 1 {
		return
	}
	grown := max(limit*rate.Limit(math.Pow(growth, windows)), limit+rate.Limit(windows))
	p.limiter.SetLimitAt(now, min(grown, p.ceiling))
	p.changed = now
}

func (p *pace) throttled(now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now.Sub(p.reduced) < paceWindow {
		return
	}
	p.turnWindow(now)
	achieved := min(rate.Limit(max(p.accepted, p.before)), p.limiter.Limit())
	p.limiter.SetLimitAt(now, min(max(achieved/2, leastRate), p.ceiling))
	p.changed, p.reduced = now, now
}

func (p *pace) turnWindow(now time.Time) {
	switch age := now.Sub(p.since); {
	case age >= 2*paceWindow:
		p.accepted, p.before, p.since = 0, 0, now
	case age >= paceWindow:
		p.accepted, p.before, p.since = 0, p.accepted, p.since.Add(paceWindow)
	}
}
