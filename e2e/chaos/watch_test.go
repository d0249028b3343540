package chaos_test

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/metadata"
)

// sampleInterval is well under the second in which watermarks are published.
const sampleInterval = 200 * time.Millisecond

// A watch samples a pipeline's watermarks and its sink, past all faults.
type watch struct {
	run    *run
	survey atomic.Pointer[metadata.Survey]
	// stop takes a last sample, and returns all of them.
	stop    func() ([]sample, error)
	samples []sample
}

func startWatch(r *run) *watch {
	w := &watch{run: r}
	require.NoError(r.T, w.sample(true))
	quit, result := make(chan struct{}), make(chan error, 1)
	go func() { result <- w.sampleUntil(quit) }()
	w.stop = sync.OnceValues(func() ([]sample, error) {
		close(quit)
		err := <-result
		return w.samples, err
	})
	r.T.Cleanup(func() { _, _ = w.stop() }) // a run that gets as far as its verdict has seen the error
	return w
}

func (w *watch) latest() *metadata.Survey { return w.survey.Load() }

func (w *watch) sampleUntil(quit <-chan struct{}) error {
	for {
		select {
		case <-quit:
			return w.sample(true)
		case <-time.After(sampleInterval):
			if err := w.sample(false); err != nil {
				return err
			}
		}
	}
}

// sample reads the sink second, so that it holds whatever a true watermark covers.
func (w *watch) sample(always bool) error {
	survey, err := w.run.Store().Survey(context.Background(), w.run.Name)
	if err != nil {
		return err
	}
	s := sample{published: survey.Pipeline.Watermark, reported: survey.Watermark()}
	if last := w.survey.Swap(survey); !always && last.Pipeline.Watermark.Equal(s.published) && last.Watermark().Equal(s.reported) {
		return nil
	}
	if s.sink, err = w.run.sink.contents(); err != nil {
		return err
	}
	w.samples = append(w.samples, s)
	w.run.note("watermark %s, %d writes", clock(s.reported), w.run.sink.writes())
	return nil
}
