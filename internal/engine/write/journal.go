package write

import (
	"log/slog"
	"sync"
	"time"
)

// summaryInterval is how often the log sums up failures that go on.
const summaryInterval = 30 * time.Second

// A journal logs a sink's failures: the first at once, and then a summary for
// each interval. It logs hints only, since an error's text may quote a row.
type journal struct {
	logger *slog.Logger

	mu sync.Mutex
	// summary is nil while all is well.
	summary         *time.Timer
	latest          *Failure
	latestAt        time.Time
	failures, wrote int
	stackAt         time.Time
}

func (j *journal) failed(f *Failure) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.latest, j.latestAt = f, time.Now()
	if j.summary != nil {
		j.failures++
		return
	}
	j.logger.Warn("a write to the sink failed", "class", f.Class, "hint", f.Hint)
	j.summary, j.wrote = time.AfterFunc(summaryInterval, j.sumUp), 0
}

func (j *journal) succeeded() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.wrote++
}

func (j *journal) sumUp() {
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case j.summary == nil:
		return
	case j.failures > 0:
		j.logger.Warn("writes to the sink go on failing", "failed", j.failures, "succeeded", j.wrote,
			"in", summaryInterval, "class", j.latest.Class, "hint", j.latest.Hint)
	case j.wrote > 0:
		j.logger.Info("writes to the sink succeed again")
		j.summary = nil
		return
	}
	j.failures, j.wrote = 0, 0
	j.summary.Reset(summaryInterval)
}

func (j *journal) panicked(stack string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if time.Since(j.stackAt) >= summaryInterval {
		j.stackAt = time.Now()
		j.logger.Error("the sink panicked", "stack", stack)
	}
}

func (j *journal) last() time.Time {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.latestAt
}

func (j *journal) close() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.summary != nil {
		j.summary.Stop()
		j.summary = nil
	}
}
