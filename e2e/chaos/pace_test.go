package chaos_test

import (
	"sync/atomic"
	"time"
)

const (
	// stalledAfter without a write, a pipeline that has changes to deliver counts as down.
	stalledAfter = 2 * time.Second
	// longestRespite bounds how long the clock stands still in one storm.
	longestRespite = 20 * time.Second
	// streamLead is how far the stream may run ahead of the clock.
	streamLead = time.Second
)

// A pace is the storm's clock. It stands still, and the stream with it, while
// the pipeline is down. Otherwise one early fault on a busy host would leave
// the rest nothing to strike, and all changes would be delivered in the calm.
type pace struct {
	began   time.Time
	respite atomic.Int64
}

func (p *pace) now() time.Duration { return time.Since(p.began) - time.Duration(p.respite.Load()) }

func (p *pace) waitUntil(at time.Duration) {
	for left := at - p.now(); left > 0; left = at - p.now() {
		time.Sleep(left)
	}
}

// keep runs the clock until done is closed.
func (p *pace) keep(r *run, done <-chan struct{}) error {
	writes, wrote, looked := 0, p.began, p.began
	release := func() {}
	defer func() { release() }()
	for {
		select {
		case <-done:
			return nil
		case <-time.After(sampleInterval):
		}
		got, err := r.sink.contents()
		if err != nil {
			return err
		}
		if n := r.sink.writes(); n > writes {
			writes, wrote = n, time.Now()
		}
		present := p.began.Add(p.now())
		due := present
		if !r.ceiling.IsZero() && r.ceiling.Before(due) {
			due = r.ceiling
		}
		if time.Since(wrote) > stalledAfter && time.Duration(p.respite.Load()) < longestRespite &&
			len(got.lacks(r.truth(), due)) > 0 {
			p.respite.Add(int64(time.Since(looked)))
		}
		looked = time.Now()
		previous := release
		release = r.holdAll(present.Add(streamLead))
		previous()
	}
}
