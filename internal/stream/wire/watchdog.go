package wire

import (
	"sync"
	"sync/atomic"
	"time"
)

// A watchdog barks when one wait lasts too long. A wait only notes its deadline,
// and the timer looks at that now and then: to reset a timer for every message
// costs more than gRPC does to deliver it.
type watchdog struct {
	// limit is the least that any wait is allowed.
	limit time.Duration
	bark  func()
	began time.Time
	// deadline counts from began, and is zero between waits.
	deadline atomic.Int64

	mu    sync.Mutex
	timer *time.Timer // nil once stopped
}

func (w *watchdog) start(limit time.Duration, bark func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.limit, w.bark, w.began = limit, bark, time.Now()
	w.timer = time.AfterFunc(limit, w.look)
}

func (w *watchdog) beginWait(extra time.Duration) {
	w.deadline.Store(int64(time.Since(w.began) + w.limit + extra))
}

func (w *watchdog) endWait() { w.deadline.Store(0) }

func (w *watchdog) look() {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Since(w.began)
	switch deadline := time.Duration(w.deadline.Load()); {
	case w.timer == nil:
	case deadline == 0:
		w.timer.Reset(w.limit)
	case deadline > now:
		w.timer.Reset(min(deadline-now, w.limit))
	default:
		w.bark()
	}
}

func (w *watchdog) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer != nil {
		w.timer.Stop()
		w.timer = nil
	}
}
