package replica

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/tideline-cdc/tideline/internal/sink"
)

const sweepInterval = 10 * time.Minute

// A Sweeper removes expired versions, for targets that cannot do it themselves.
// The zero Sweeper is ready to use.
type Sweeper struct {
	once sync.Once
	stop func()
}

// Start calls sweep now and at intervals, unless Start or Stop came before.
// Sinks call it after a write, so that one opened only to look changes nothing.
func (s *Sweeper) Start(pipeline string, sweep func(context.Context) error) {
	s.once.Do(func() {
		ctx, cancel := context.WithCancel(context.Background())
		done := make(chan struct{})
		s.stop = func() { cancel(); <-done }
		go func() {
			defer close(done)
			for ctx.Err() == nil {
				round, next := context.WithTimeout(ctx, sweepInterval)
				if err := sweep(round); err != nil && round.Err() == nil {
					slog.Warn("expired versions were not removed; will try again",
						"pipeline", pipeline, "reason", sink.Classify(err).Hint)
				}
				<-round.Done()
				next()
			}
		}()
	})
}

// Stop ends the sweeps, and waits for the one in progress.
func (s *Sweeper) Stop() {
	s.once.Do(func() { s.stop = func() {} })
	s.stop()
}
