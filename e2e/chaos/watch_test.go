package chaos_test

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const (
	// sampleInterval is well under the second in which watermarks are published.
	sampleInterval = 200 * time.Millisecond
	// askAgain is the time between two looks at the status during one standstill.
	askAgain = 5 * time.Second
)

// A watch samples a pipeline's watermarks and its sink, past all faults, and asks
// for its status whenever it stands still.
type watch struct {
	run    *run
	survey atomic.Pointer[metadata.Survey]
	// stop takes a last sample.
	stop func() error

	mu          sync.Mutex
	samples     []sample
	standstills []standstill
	rewound     bool // since the last sample
	// moved is when the watermark last changed, and asked when the status was last read.
	moved, asked time.Time
}

func startWatch(r *run) *watch {
	w := &watch{run: r, moved: time.Now()}
	require.NoError(r.T, w.sample(true))
	quit, result := make(chan struct{}), make(chan error, 1)
	go func() { result <- w.sampleUntil(quit) }()
	w.stop = sync.OnceValue(func() error {
		close(quit)
		return <-result
	})
	r.T.Cleanup(func() { _ = w.stop() }) // a run that gets as far as its verdict has seen the error
	return w
}

func (w *watch) latest() *metadata.Survey { return w.survey.Load() }

func (w *watch) standstillCount() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.standstills)
}

// rewinding takes no sample while the watermark is moved back on purpose.
func (w *watch) rewinding(rewind func() error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.rewound = true
	return rewind()
}

func (w *watch) sampleUntil(quit <-chan struct{}) error {
	for {
		select {
		case <-quit:
			return w.sample(true)
		case <-time.After(sampleInterval):
		}
		err := w.sample(false)
		if err == nil && time.Since(w.moved) >= namedWithin && time.Since(w.asked) >= askAgain && !w.latest().Done() {
			err = w.askWhy()
		}
		if err != nil {
			w.run.note("the watch has failed: %v", err)
			return err
		}
	}
}

// askWhy keeps the status only if the pipeline stood still until after it was given.
func (w *watch) askWhy() error {
	var s standstill
	moved, unanswered := w.moved, w.run.ask(&s, "status", w.run.Name)
	w.asked = time.Now()
	w.run.note("still since %s; status: %+v %v", clock(moved), s, unanswered)
	if err := w.sample(false); err != nil {
		return err
	}
	// A status that fails, in an outage of its own servers, does not call the pipeline healthy.
	if unanswered == nil && w.moved.Equal(moved) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.standstills = append(w.standstills, s)
	}
	return nil
}

// sample reads the sink second, so that it holds whatever a true watermark covers.
func (w *watch) sample(always bool) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	survey, err := w.run.Store().Survey(context.Background(), w.run.Name)
	if err != nil {
		return err
	}
	s := sample{published: survey.Pipeline.Watermark, reported: survey.Watermark(), rewound: w.rewound}
	last := w.survey.Swap(survey)
	if !always && !last.Watermark().Equal(s.reported) {
		w.moved = time.Now()
	} else if !always && last.Pipeline.Watermark.Equal(s.published) {
		return nil
	}
	s.sink, err = w.run.sink.contents()
	if err != nil {
		return err
	}
	w.samples, w.rewound = append(w.samples, s), false
	w.run.note("watermark %s, %d writes", clock(s.reported), w.run.sink.writes())
	return nil
}
